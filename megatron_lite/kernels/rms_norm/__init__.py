"""Root-mean-square normalisation."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.backend import (
    Backend,
    Example,
    Operation,
    late,
    not_compiled,
    numba_backend,
    unless_decoding,
    vendor_backend,
)
from megatron_lite.kernels.rms_norm import reference


def _torch_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)  # fused only where the dtypes agree


def _example(draw: Example) -> dict[str, Any]:
    width = draw.need("example_channels", 64)
    return {"x": draw.normal(draw.batch, draw.length, width), "weight": draw.normal(width), "eps": 1e-2}


OPERATION = Operation(
    "rms_norm",
    reference.rms_norm,
    (
        vendor_backend("liger", "liger_kernel", "liger-kernel", late("rms_norm.vendor", "rms_norm"), not_compiled),
        Backend("torch", lambda: _torch_rms_norm, "cuda", plain=True),
        numba_backend(unless_decoding(late("rms_norm.fused", "rms_norm"), reference.rms_norm)),
    ),
    _example,
)
