from torch import Tensor

from megatron_lite.kernels.tensors import widened


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """weight * x / sqrt(mean(x^2) + eps) over the last axis, in fp32. x: [..., width]. weight: [width]."""
    wide = widened(x)
    return (wide * (wide.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(x.dtype)
