"""The gate of a SwiGLU feed-forward layer."""

from typing import Any

from megatron_lite.kernels.backend import (
    Example,
    Operation,
    late,
    not_compiled,
    numba_backend,
    triton_backend,
    unless_decoding,
    vendor_backend,
)
from megatron_lite.kernels.swiglu import reference


def _example(draw: Example) -> dict[str, Any]:
    return {"x": draw.normal(draw.batch, draw.length, 2 * draw.need("example_channels", 64), std=2.0)}


OPERATION = Operation(
    "swiglu",
    reference.swiglu,
    (
        triton_backend(late("swiglu.fused", "swiglu", backend="triton")),
        vendor_backend("liger", "liger_kernel", "liger-kernel", late("swiglu.vendor", "swiglu"), not_compiled),
        numba_backend(unless_decoding(late("swiglu.fused", "swiglu", backend="numba"), reference.swiglu)),
    ),
    _example,
)
