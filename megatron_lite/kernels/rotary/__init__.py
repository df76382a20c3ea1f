"""Rotary position embedding."""

from typing import Any

from megatron_lite.kernels.backend import Example, Operation, late, numba_backend, triton_backend, unless_decoding
from megatron_lite.kernels.rotary import reference


def _example(draw: Example) -> dict[str, Any]:
    head_size = draw.need("head_size", 32)
    angles = draw.constant(draw.length, draw.need("rotated_size", head_size // 2) // 2)
    return {
        "x": draw.normal(draw.batch, draw.length, 3, 2 * head_size)[..., :head_size],
        "cos": angles.cos(),
        "sin": angles.sin(),
        "adjacent": draw.need("adjacent", False),
    }


OPERATION = Operation(
    "rotary",
    reference.rotary,
    (
        triton_backend(late("rotary.fused", "rotary", backend="triton")),
        numba_backend(unless_decoding(late("rotary.fused", "rotary", backend="numba"), reference.rotary)),
    ),
    _example,
)
