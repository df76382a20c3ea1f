"""Mamba's short depthwise convolution, with its SiLU."""

from typing import Any

from megatron_lite.kernels.backend import (
    Example,
    Operation,
    late,
    not_compiled,
    numba_backend,
    triton_backend,
    vendor_backend,
    within,
)
from megatron_lite.kernels.causal_conv import reference


def _example(draw: Example) -> dict[str, Any]:
    channels = draw.need("example_channels", 32)
    return {
        "x": draw.normal(draw.batch, draw.length, 2 * channels)[..., :channels],
        "weight": draw.normal(channels, draw.need("width", 4), std=0.5),
        "bias": draw.normal(channels) if draw.need("bias", True) else None,
        "documents": draw.documents(),
    }


OPERATION = Operation(
    "causal_conv",
    reference.causal_conv,
    (
        vendor_backend(
            "causal_conv1d",
            "causal_conv1d",
            "causal-conv1d",
            late("causal_conv.vendor", "causal_conv"),
            not_compiled,  # its operator writes to a transposed `out`, which Dynamo refuses
            within("width", 2, 4, "width"),
        ),
        triton_backend(late("causal_conv.fused", "causal_conv", backend="triton")),
        numba_backend(late("causal_conv.fused", "causal_conv", backend="numba")),
    ),
    _example,
)
