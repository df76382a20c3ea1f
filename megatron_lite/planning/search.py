"""Rank the layouts that fit a GPU. The global batch stays as it is, so all of them train the same run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.layout_check import working_layouts
from megatron_lite.config.schedule import BatchConfig
from megatron_lite.planning.hardware import GPUS_PER_NODE, Gpu
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.timing import step_time
from megatron_lite.planning.workload import ModelStatistics, Workload

ENOUGH_TOKENS = 1 << 15
"""A larger micro-batch would be no faster."""

_CHECKPOINTING_MODES = [(False, False), (True, True), (True, False)]


class Candidate(NamedTuple):
    keys: dict[str, Any]
    """What to set in the config."""
    work: Workload
    peak_memory_bytes: int
    step_seconds: float


def rank_layouts(statistics: ModelStatistics, samples: int, world_size: int, gpu: Gpu) -> list[Candidate]:
    """Fastest first. Each division of the ranks appears once, with the least recomputation that fits."""
    args = statistics.args
    batch = BatchConfig(seq_length=statistics.seq_length, train_batch_size=samples, train_micro_batch_size_per_gpu=1)
    found = []
    for layout in working_layouts(LayoutConfig(), args.model, batch, world_size):
        if layout.tensor_size > GPUS_PER_NODE:
            continue
        dp_size = world_size // (layout.tensor_size * layout.pipe_size)
        for stage in (1, 2, 3) if layout.pipe_size == 1 and dp_size > 1 else (1,):
            for keys in _variants(statistics, layout, stage, samples, dp_size):
                zero = args.layout.zero_optimization.model_dump(exclude_defaults=True)
                work = Workload.of(statistics, args.with_keys(**_nested(keys, zero)), world_size)
                if (memory := peak_memory(work).total) <= gpu.usable_bytes:
                    found.append(Candidate(keys, work, memory, sum(step_time(work, gpu))))
                    break
    return sorted(found, key=lambda candidate: candidate.step_seconds)


def _variants(
    statistics: ModelStatistics, layout: LayoutConfig, stage: int, samples: int, dp_size: int
) -> Iterator[dict[str, Any]]:
    """From the fastest to the smallest."""
    own = samples // dp_size
    # A pipeline's bubble grows with its micro-batches.
    largest = max(1, ENOUGH_TOKENS // statistics.seq_length) if layout.pipe_size == 1 else 1
    for recompute, selectively in _CHECKPOINTING_MODES:
        for micro in (size for size in range(min(own, largest), 0, -1) if own % size == 0):
            yield {
                "model_parallel_size": layout.tensor_size,
                "pipe_parallel_size": layout.pipe_size,
                "sequence_parallel": layout.tensor_size > 1 and statistics.seq_length % layout.tensor_size == 0,
                "zero_optimization.stage": stage,
                "checkpoint_activations": recompute,
                "checkpoint_selectively": selectively,
                "train_micro_batch_size_per_gpu": micro,
                "gradient_accumulation_steps": own // micro,
            }


def _nested(keys: dict[str, Any], zero: dict[str, Any]) -> dict[str, Any]:
    flat = {key: value for key, value in keys.items() if "." not in key}
    return flat | {"zero_optimization": zero | {"stage": keys["zero_optimization.stage"]}}
