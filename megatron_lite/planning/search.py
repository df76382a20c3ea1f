"""Rank the layouts that fit a GPU. The global batch stays as it is, so all of them train the same run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.layout_check import working_layouts
from megatron_lite.config.schedule import BatchConfig, BatchSizes
from megatron_lite.planning.hardware import GPUS_PER_NODE
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.timing import TimeModel
from megatron_lite.planning.workload import ModelStatistics, Workload, with_keys

ENOUGH_TOKENS = 1 << 15
"""A larger micro-batch would be no faster."""

_CHECKPOINTING_MODES = [(False, False), (True, True), (True, False)]


class Candidate(NamedTuple):
    keys: dict[str, Any]
    """What to set in the config."""
    work: Workload
    peak_memory_bytes: int
    step_seconds: float


def rank_layouts(statistics: ModelStatistics, samples: int, world_size: int, times: TimeModel) -> list[Candidate]:
    """Fastest first. Each division of the ranks appears once, with its best micro-batch and checkpointing."""
    keys = statistics.args.batch.model_dump(include={"batch_size_schedule", "curriculum_learning"})
    batch = BatchConfig(
        seq_length=statistics.seq_length, train_batch_size=samples, train_micro_batch_size_per_gpu=1, **keys
    )
    found, settled = [], set()
    has_experts = statistics.args.model.expert_counts or statistics.args.layout.expert_size > 1
    for layout in working_layouts(LayoutConfig(), statistics.args.model, batch, world_size):
        if layout.tensor_size > GPUS_PER_NODE:
            continue
        dp_size, context = layout.data_size(world_size), layout.context_size
        highest = 1 if layout.pipe_size > 1 or dp_size * context == 1 else 2 if layout.expert_size > 1 else 3
        for zero in range(1, highest + 1):
            if (others := (layout.tensor_size, layout.pipe_size, layout.expert_size, zero)) in settled:
                continue
            division = {
                "model_parallel_size": layout.tensor_size,
                "pipe_parallel_size": layout.pipe_size,
                **({"context_parallel_size": context} if max(context, statistics.args.layout.context_size) > 1 else {}),
                **({"expert_parallel_size": layout.expert_size} if has_experts else {}),
                "sequence_parallel": layout.tensor_size > 1
                and all(length // context % layout.tensor_size == 0 for length in batch.lengths),
                "zero_optimization.stage": zero,
            }
            fitting = list(_fitting(statistics, division, batch.sizes(dp_size), world_size, times))
            found += sorted(fitting, key=_seconds)[:1]
            if not _wants_more_context_ranks(statistics, division, fitting, samples // dp_size, world_size, times):
                settled.add(others)
    return sorted(found, key=_seconds)


def _wants_more_context_ranks(
    statistics: ModelStatistics,
    division: dict[str, Any],
    fitting: list[Candidate],
    local_batch: int,
    world_size: int,
    times: TimeModel,
) -> bool:
    """They add traffic and divide only the activations, so they help only where those of one row are too large."""
    if fitting:
        return all(each.work.layout.checkpoint_activations for each in fitting)
    keys = _keys(division, _CHECKPOINTING_MODES[-1], 1, local_batch)
    kinds = peak_memory(Workload.of(statistics, with_keys(statistics.args, keys), world_size)).kinds
    return kinds["weights"] + kinds["optimizer"] + kinds["gradients"] < times.gpu.usable_bytes


def _fitting(
    statistics: ModelStatistics, division: dict[str, Any], sizes: BatchSizes, world_size: int, times: TimeModel
) -> Iterator[Candidate]:
    """For each mode of activation checkpointing the largest micro-batch that fits, while a larger one is to be had."""
    # A pipeline's bubble grows with its micro-batches.
    largest = max(1, ENOUGH_TOKENS // statistics.seq_length) if division["pipe_parallel_size"] == 1 else 1
    local_batch = sizes.micro * sizes.accumulation
    untried = [size for size in statistics.args.batch.micro_batch_sizes(sizes) if size <= largest]
    for mode in _CHECKPOINTING_MODES:
        for index, micro in enumerate(untried):
            keys = _keys(division, mode, micro, local_batch)
            work = Workload.of(statistics, with_keys(statistics.args, keys), world_size)
            if (memory := peak_memory(work).total) <= times.gpu.usable_bytes:
                yield Candidate(keys, work, memory, sum(times.step_time(work)))
                untried = untried[:index]
                break


def _keys(division: dict[str, Any], checkpointing: tuple[bool, bool], micro: int, local_batch: int) -> dict[str, Any]:
    return division | {
        "checkpoint_activations": checkpointing[0],
        "checkpoint_selectively": checkpointing[1],
        "train_micro_batch_size_per_gpu": micro,
        "gradient_accumulation_steps": local_batch // micro,
    }


def _seconds(candidate: Candidate) -> float:
    return candidate.step_seconds
