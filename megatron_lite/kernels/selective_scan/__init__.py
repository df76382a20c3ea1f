"""Mamba's selective scan, with its softplus, skip connection and gate."""

from typing import Any

from megatron_lite.kernels.backend import (
    Example,
    Operation,
    late,
    no_documents,
    not_compiled,
    numba_backend,
    triton_backend,
    vendor_backend,
    within,
)
from megatron_lite.kernels.selective_scan import reference

TRITON_CHUNK = 16
"""Tokens between two saved states. It is here so that a GPU's memory can be planned without Triton."""


def _example(draw: Example) -> dict[str, Any]:
    channels, state_size = draw.need("example_channels", 32), draw.need("state_size", 16)
    tokens = (draw.batch, draw.length)
    B, C = draw.normal(*tokens, 2 * state_size).chunk(2, dim=-1)
    return {
        "u": draw.normal(*tokens, channels),
        "delta": draw.normal(*tokens, channels),
        "A": draw.decay_rates(channels, state_size),
        "B": B,
        "C": C,
        "D": draw.normal(channels, fp32=True),
        "z": draw.normal(*tokens, 2 * channels)[..., channels:],
        "delta_bias": draw.normal(channels, mean=-3.0, fp32=True),
        "documents": draw.documents(),
    }


OPERATION = Operation(
    "selective_scan",
    reference.selective_scan,
    (
        vendor_backend(
            "mamba_ssm",
            "mamba_ssm",
            "mamba-ssm",
            late("selective_scan.vendor", "selective_scan"),
            no_documents,
            not_compiled,
            within("state_size", 1, 256, "state size"),
        ),
        triton_backend(late("selective_scan.fused", "selective_scan", backend="triton")),
        numba_backend(late("selective_scan.fused", "selective_scan", backend="numba")),
    ),
    _example,
)
