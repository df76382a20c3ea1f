"""Root-mean-square normalisation."""

from typing import Any

from megatron_lite.kernels.backend import Example, Operation, late, numba_backend
from megatron_lite.kernels.rms_norm import reference


def _example(draw: Example) -> dict[str, Any]:
    width = draw.need("example_channels", 64)
    return {"x": draw.normal(draw.batch, draw.length, width), "weight": draw.normal(width), "eps": 1e-2}


OPERATION = Operation("rms_norm", reference.rms_norm, (numba_backend(late("rms_norm.fused", "rms_norm")),), _example)
