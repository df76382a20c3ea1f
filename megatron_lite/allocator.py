"""Which freed tensors the C library keeps for reuse, and which it hands back to the system.

Fresh memory costs a page fault for each page. Reused memory lies in a heap, which fragmentation can double in size.
"""

import ctypes
import os
import platform
import sys
from pathlib import Path

from megatron_lite.config import NeoXArgs

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_HUGE_PAGE_SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
HUGE_PAGE_VARIABLE = "THP_MEM_ALLOC_ENABLE"
HUGE_PAGE_BYTES = 2 << 20
LARGEST_REUSED_BYTES = 64 << 20  # beyond this, fragmentation would cost gigabytes
_WIDE = 512


def offers_huge_pages() -> bool:
    return _HUGE_PAGE_SETTING.exists() and "[never]" not in _HUGE_PAGE_SETTING.read_text()


def huge_page_variables(args: NeoXArgs) -> dict[str, str]:
    """Attention and activation checkpointing fragment the heap most. In a wide model, huge pages cost little time."""
    model = args.model
    is_wide_transformer = model.hidden_size >= _WIDE and any(layer.ffn for layer in model.layer_kinds)
    is_allowed = os.environ.get(HUGE_PAGE_VARIABLE, "1") == "1"
    tokens = (args.batch.train_micro_batch_size_per_gpu or 1) * (args.batch.seq_length or 1)
    outgrows_the_heap = tokens * 4 * model.hidden_size * 4 > LARGEST_REUSED_BYTES  # a layer's widest fp32 tensor
    is_wanted = is_wide_transformer or outgrows_the_heap or args.layout.checkpoint_activations
    return {HUGE_PAGE_VARIABLE: "1"} if is_wanted and is_allowed and offers_huge_pages() else {}


def ask_for_huge_pages(args: NeoXArgs) -> None:
    """torch reads the variable once, as it loads. A plugin loads it early, so the launcher sets the variable too."""
    is_in_time = "torch" not in sys.modules or HUGE_PAGE_VARIABLE in os.environ
    if is_in_time and (variables := huge_page_variables(args)):
        os.environ.update(variables)
        reuse_below(HUGE_PAGE_BYTES)  # at once, or building the model would fragment the heap


def largest_reused_bytes(args: NeoXArgs) -> int:
    return HUGE_PAGE_BYTES if huge_page_variables(args) else LARGEST_REUSED_BYTES


def reuse_freed_memory(args: NeoXArgs) -> None:
    reuse_below(largest_reused_bytes(args) if HUGE_PAGE_VARIABLE in os.environ else LARGEST_REUSED_BYTES)


def reuse_below(size: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, size)
        libc.mallopt(_M_TRIM_THRESHOLD, 2**31 - 1)
