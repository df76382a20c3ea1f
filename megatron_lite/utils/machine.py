"""How much memory this process can have, and what to say when it has run out."""

import resource
from contextlib import suppress
from pathlib import Path

import psutil

from megatron_lite.utils.units import format_bytes

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_TORCH_PHRASES = ("can't allocate memory", "CUDA out of memory", "HIP out of memory", "std::bad_alloc")


def host_memory(processes: int = 1, address_space: bool = True) -> int:
    """The bytes that each of so many processes can have at most, swap included. What needs more is sure to fail.

    Without `address_space`, this process's own `ulimit -v` does not count.
    """
    total = psutil.virtual_memory().total
    with suppress(OSError, ValueError):  # no cgroup, or a limit of "max"
        total = min(total, int(_CONTAINER_LIMIT.read_text()))
    share = (total + psutil.swap_memory().total) // processes
    own_limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return min(share, own_limit) if address_space and own_limit != resource.RLIM_INFINITY else share


def out_of_memory_message(error: BaseException) -> str | None:
    """What to tell the user, if `error` is a failed allocation. PyTorch raises those as `RuntimeError`."""
    text = str(error).partition("\n")[0]
    if not isinstance(error, MemoryError) and not any(phrase in text for phrase in _TORCH_PHRASES):
        return None
    limit = "" if "out of memory" in text else f" A process can have {format_bytes(host_memory())} here."
    return (
        f"out of memory ({text or type(error).__name__}).{limit} "
        "Lower the sizes in the config or on the command line; `megatron-lite plan` shows what a model and batch need"
    )
