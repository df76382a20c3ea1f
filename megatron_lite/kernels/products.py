"""Which of PyTorch's two libraries multiplies fp32 matrices on a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch

_PROCESSOR = Path("/proc/cpuinfo")


@contextmanager
def fastest_cpu_products() -> Iterator[None]:
    """On AMD's processors with AVX-512, oneDNN is a third faster than MKL.

    PyTorch turns to oneDNN only when it may round to bf16. oneDNN takes that leave only with AMX, which these lack.
    It does not suit decoding, where it slows a single row's products and PyTorch's own attention.
    """
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    try:
        if _suits_onednn():
            settings.fp32_precision = "bf16"
            if not _keeps_fp32():
                settings.fp32_precision = before
        yield
    finally:
        settings.fp32_precision = before


@cache
def _suits_onednn() -> bool:
    words = set(_PROCESSOR.read_text().split()) if _PROCESSOR.exists() else set()
    return {"AuthenticAMD", "avx512f"} <= words and "amx_bf16" not in words


def _keeps_fp32() -> bool:
    values = torch.full((256, 256), 1 + 2**-20, dtype=torch.float32, device="cpu")
    return torch.equal(values @ torch.eye(256, dtype=torch.float32, device="cpu"), values)
