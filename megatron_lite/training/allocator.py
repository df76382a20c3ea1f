"""Keep the C library from handing each large tensor's memory back to the system."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
LARGEST_REUSED_BYTES = 64 << 20  # beyond this, the holes that freed tensors leave would cost gigabytes


def reuse_freed_memory() -> None:
    """Otherwise every step pays again for the page faults of all its activations."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, LARGEST_REUSED_BYTES)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
