"""A Mamba mixer from its input projection's result to its output, as one operation."""

from typing import Any

from megatron_lite.kernels.backend import (
    Example,
    Operation,
    installed,
    late,
    no_documents,
    not_compiled,
    numba_backend,
    triton_backend,
    vendor_backend,
    within,
    without,
)
from megatron_lite.kernels.mamba_inner import reference


def _example(draw: Example) -> dict[str, Any]:
    channels, state_size, rank, hidden = draw.need("example_channels", 32), draw.need("state_size", 16), 8, 16
    return {
        "xz": draw.normal(draw.batch, draw.length, 2 * channels),
        "conv_weight": draw.normal(channels, draw.need("width", 4), std=0.5),
        "conv_bias": draw.normal(channels, std=0.5) if draw.need("bias", True) else None,
        "x_proj_weight": draw.normal(rank + 2 * state_size, channels, std=channels**-0.5),
        "dt_proj_weight": draw.normal(channels, rank, std=rank**-0.5),
        "out_proj_weight": draw.normal(hidden, channels, std=channels**-0.5),
        "A": draw.decay_rates(channels, state_size),
        "D": draw.normal(channels, fp32=True),
        "delta_bias": draw.normal(channels, mean=-3.0, fp32=True),
        "documents": draw.documents(),
        "reduce": None,
    }


OPERATION = Operation(
    "mamba_inner",
    reference.mamba_inner,
    (
        vendor_backend(
            "mamba_ssm",
            "mamba_ssm",
            "mamba-ssm",
            late("mamba_inner.vendor", "mamba_inner"),
            installed("causal_conv1d", "causal-conv1d"),
            no_documents,
            not_compiled,
            without("reduce", "tensor parallelism"),
            within("state_size", 1, 256, "state size"),
            within("width", 2, 4, "convolution width"),
        ),
        triton_backend(late("mamba_inner.fused", "mamba_inner", backend="triton")),
        numba_backend(late("mamba_inner.fused", "mamba_inner", backend="numba")),
    ),
    _example,
)
