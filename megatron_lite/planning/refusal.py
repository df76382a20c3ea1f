"""Runs that are sure not to fit. They are refused before anything is allocated, and not killed without a word."""

import os

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.config.section import KeyProblem
from megatron_lite.planning.memory import Memory
from megatron_lite.planning.text import sizes_in_words
from megatron_lite.utils.machine import host_memory
from megatron_lite.utils.units import format_bytes

BEYOND_DOUBT = 3
"""A plan is an estimate, but it is not wrong by this factor."""

_BYTES_PER_TOKEN = 20  # its id, its target and its document


def capacity_of_a_rank(args: NeoXArgs, device: torch.device) -> int:
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    are_alike = args.layout.pipe_size == 1  # else the fullest rank may take more than its share
    return host_memory(int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if are_alike else 1)


def refusal_for(args: NeoXArgs, memory: Memory, capacity: float) -> str | None:
    lasting = memory.kinds["weights"] + memory.kinds["optimizer"]
    needed = memory.kinds["weights"] if args.run.train_iters == 0 else max(lasting, memory.total / BEYOND_DOUBT)
    if needed <= capacity:
        return None
    return (
        f"this run does not fit: a rank needs {format_bytes(memory.total)} ({sizes_in_words(memory.kinds)}), "
        f"and can have {format_bytes(capacity)}"
    )


def require_room_for_batch(args: NeoXArgs, samples: int) -> None:
    """A rank reads all its samples of a step at once."""
    needed, available = _BYTES_PER_TOKEN * samples * (args.batch.seq_length or 0), host_memory()
    if needed > available:
        with args.explaining():
            raise KeyProblem(
                f"the {samples:,} samples that a process reads for one step take {format_bytes(needed)}, and it can "
                f"have {format_bytes(available)} here; lower the batch size or the length",
                *("seq_length", "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"),
            )
