"""Which freed tensors the C library keeps for reuse, and which it hands back to the system.

Fresh memory costs a page fault for each page. Reused memory lies in a heap, whose holes can double its size.
"""

import ctypes
import os
import platform
from pathlib import Path

from megatron_lite.config.blocks import ATTENTION_TYPES
from megatron_lite.config.model import ModelConfig

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HUGE_PAGE_BYTES = 2 << 20
_LARGEST_REUSED_BYTES = 64 << 20  # beyond this, the holes would cost gigabytes
_WIDE = 512


def largest_reused_bytes(model: ModelConfig) -> int:
    """Attention's many passing tensors leave the most holes. Beside a wide model's products, huge pages cost little."""
    is_wide_transformer = model.hidden_size >= _WIDE and not ATTENTION_TYPES.isdisjoint(model.attention_config)
    return _HUGE_PAGE_BYTES if is_wide_transformer and _has_huge_pages() else _LARGEST_REUSED_BYTES


def reuse_freed_memory(model: ModelConfig) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, largest_reused_bytes(model))
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)


def _has_huge_pages() -> bool:
    is_offered = _HUGE_PAGE_SETTING.exists() and "[never]" not in _HUGE_PAGE_SETTING.read_text()
    return is_offered and os.environ.get("THP_MEM_ALLOC_ENABLE") != "0"  # a rank sets it to 1 before it loads torch
