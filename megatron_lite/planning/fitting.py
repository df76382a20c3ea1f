"""The smallest change that makes a run fit its memory, and leaves the global batch and the layout as they are."""

from typing import Any

from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.workload import Workload

_FULL_CHECKPOINTING = {"checkpoint_activations": True, "checkpoint_selectively": False}


def keys_that_fit(work: Workload, world_size: int, available: int) -> dict[str, Any] | None:
    """The largest micro-batch that fits, with recomputation only if none does without. None if that fails too."""
    args, share = work.args, work.sizes.micro * work.sizes.accumulation
    recomputing = {key: value for key, value in _FULL_CHECKPOINTING.items() if getattr(args.layout, key) != value}
    for more in ({}, recomputing):
        for micro in (size for size in range(work.sizes.micro, 0, -1) if share % size == 0):
            keys = {"train_micro_batch_size_per_gpu": micro, "gradient_accumulation_steps": share // micro} | more
            if peak_memory(Workload.of(work.statistics, args.with_keys(**keys), world_size)).total <= available:
                return keys
    return None
