"""Which of PyTorch's two libraries multiplies fp32 matrices on a CPU."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from pathlib import Path

import torch

_PROCESSOR = Path("/proc/cpuinfo")


def fastest_cpu_products() -> AbstractContextManager[None]:
    """On AMD's processors with AVX-512, oneDNN is a third faster than MKL.

    It is slower for a single row, and within PyTorch's own attention, so decoding takes it product by product.
    """
    return _with_onednn() if suits_onednn() else nullcontext()


@contextmanager
def _with_onednn() -> Iterator[None]:
    """PyTorch turns to oneDNN only when it may round to bf16, which oneDNN does only on processors with AMX."""
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def suits_onednn() -> bool:
    words = set(_PROCESSOR.read_text().split()) if _PROCESSOR.exists() else set()
    return {"AuthenticAMD", "avx512f"} <= words and "amx_bf16" not in words and _onednn_keeps_fp32()


def _onednn_keeps_fp32() -> bool:
    values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    with _with_onednn():
        return torch.equal(values @ torch.eye(256, dtype=torch.float32, device="cpu"), values)
