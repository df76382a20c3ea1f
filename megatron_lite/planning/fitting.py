"""The keys that lower a run's memory and leave the model and the global batch as they are."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from megatron_lite.config.layers.shared import SAME_FUNCTION
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.tracing import UNFUSED_BACKENDS
from megatron_lite.planning.workload import Workload
from megatron_lite.utils.errors import ConfigError

WORTH_NAMING = 0.05
"""The share of the peak that a key must save."""

_FULL_CHECKPOINTING = {"checkpoint_activations": True, "checkpoint_selectively": False}


class Saving(NamedTuple):
    keys: dict[str, Any]
    work: Workload
    peak_memory_bytes: int


def memory_savings(work: Workload) -> list[Saving]:
    """Each change by itself, the largest saving first."""
    return _savings(work, [*_kernel_keys(work), *_layout_keys(work)])


def keys_that_fit(work: Workload, available: int) -> dict[str, Any] | None:
    """Better kernels, then the largest micro-batch that fits, and activation checkpointing only if none does."""
    kernels: dict[str, Any] = {}
    while savings := _savings(work, list(_kernel_keys(work))):
        kernels, work = kernels | savings[0].keys, savings[0].work
    for checkpointing in ({}, _full_checkpointing(work)):
        for batch in _micro_batches(work):
            if peak_memory(work.with_keys(batch | checkpointing)).total <= available:
                return kernels | batch | checkpointing
    return None


def _savings(work: Workload, changes: list[dict[str, Any]]) -> list[Saving]:
    found = []
    for keys in filter(None, changes):
        with suppress(ConfigError):  # it does not go with the run's other keys
            changed = work.with_keys(keys)
            changed.args.check_layout(work.world_size)
            found.append(Saving(keys, changed, peak_memory(changed).total))
    enough = (1 - WORTH_NAMING) * peak_memory(work).total
    return sorted((each for each in found if each.peak_memory_bytes <= enough), key=lambda each: each.peak_memory_bytes)


def _kernel_keys(work: Workload) -> Iterator[dict[str, Any]]:
    """The switches that are off, and that a layer type declares not to change its function."""
    switches = {
        key: None
        for sublayer in work.args.model.sublayers
        for key, field in type(sublayer.config).model_fields.items()
        if SAME_FUNCTION in field.metadata and getattr(sublayer.config, key) is False
    }
    yield from ({key: True} for key in switches)
    forced = work.args.kernels.kernel_backends
    if (fused := {name: each for name, each in forced.items() if each not in UNFUSED_BACKENDS}) != forced:
        yield {"kernel_backends": fused}


def _layout_keys(work: Workload) -> Iterator[dict[str, Any]]:
    layout, zero = work.layout, work.zero["stage"]
    yield _full_checkpointing(work)
    yield from list(_micro_batches(work))[1:2]
    if layout.tensor_size > 1 and not layout.sequence_parallel:
        yield {"sequence_parallel": True}
    if work.sizes.micro == 1 and work.sizes.dp_size % 2 == 0:  # a smaller micro-batch would do the same for less
        batch = {"train_micro_batch_size_per_gpu": 1, "gradient_accumulation_steps": 2 * work.sizes.accumulation}
        yield {"context_parallel_size": 2 * layout.context_size, **batch}
    if work.zero_ranks > 1:
        yield from ({"zero_optimization.stage": stage} for stage in range(zero + 1, 4))
    if work.statistics.device.type == "cuda" and zero and not layout.zero_optimization.offloads:
        yield {"zero_optimization.cpu_offload": True}


def _full_checkpointing(work: Workload) -> dict[str, Any]:
    return {key: value for key, value in _FULL_CHECKPOINTING.items() if getattr(work.layout, key) != value}


def _micro_batches(work: Workload) -> Iterator[dict[str, Any]]:
    """From the run's own down to 1."""
    sizes = work.args.batch_sizes(work.world_size)
    local_batch = sizes.micro * sizes.accumulation
    for micro in (size for size in work.args.batch.micro_batch_sizes(sizes) if size <= sizes.micro):
        yield {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": local_batch // micro}
