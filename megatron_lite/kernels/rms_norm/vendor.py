"""Liger's RMS normalisation."""

from liger_kernel.ops.rms_norm import LigerRMSNormFunction
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    # "gemma" is the mode that does everything in fp32. In place, it would overwrite a gradient that a residual shares.
    offset, casting_mode, in_place = 0.0, "gemma", False
    return LigerRMSNormFunction.apply(x, weight, eps, offset, casting_mode, in_place, None)
