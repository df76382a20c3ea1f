"""Mamba-2's scan (state space duality)."""

from typing import Any

from megatron_lite.kernels.backend import (
    Backend,
    Example,
    Operation,
    Request,
    late,
    not_compiled,
    numba_backend,
    triton_backend,
    vendor_backend,
)
from megatron_lite.kernels.ssd import reference


def _example(draw: Example) -> dict[str, Any]:
    groups, state_size = draw.need("groups", 1), draw.need("state_size", 16)
    heads, tokens = 4 * groups, (draw.batch, draw.length)
    B, C = draw.normal(*tokens, 2 * groups, state_size, std=0.5).chunk(2, dim=2)
    return {
        "x": draw.normal(*tokens, heads, draw.need("head_size", 16)),
        "dt": draw.normal(*tokens, heads),
        "A": draw.decay_rates(heads),
        "B": B,
        "C": C,
        "D": draw.normal(heads, fp32=True),
        "dt_bias": draw.normal(heads, mean=-3.0, fp32=True),
        "chunk_size": draw.need("chunk_size", 32),
        "documents": draw.documents(),
    }


def _allows_its_chunks(request: Request) -> str | None:
    return "works in chunks of 64 tokens" if request.need("chunk_size", 64) < 64 else None


OPERATION = Operation(
    "ssd",
    reference.ssd,
    (
        vendor_backend("mamba_ssm", "mamba_ssm", "mamba-ssm", late("ssd.vendor", "ssd"), not_compiled),
        triton_backend(late("ssd.fused", "ssd")),
        numba_backend(late("ssd.tiled", "ssd"), _allows_its_chunks),
        Backend("chunked", late("ssd.chunked", "ssd"), plain=True),
    ),
    _example,
)
