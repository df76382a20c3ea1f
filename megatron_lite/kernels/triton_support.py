"""What the Triton kernels share."""

import triton
import triton.language as tl
from torch import Tensor


def launch(kernel: triton.JITFunction, programs: int, *arguments: object, warps: int = 4) -> None:
    """Run on a grid of one axis, because the other two hold only 65,535 programs."""
    kernel[(programs,)](*arguments, num_warps=warps, enable_fp_fusion=True)


def rows(tensor: Tensor) -> tuple[Tensor, int, int]:
    """A [batch, length, ...] tensor with any strides but a last of 1, as an argument for `load` and `store`."""
    return tensor, tensor.stride(0), tensor.stride(1)


@triton.jit
def load(tensor, b, t, c, inside):
    """fp32 values, and 0 where not `inside`. Callers make b and t 64-bit, and with them the offsets."""
    return tl.load(tensor[0] + b * tensor[1] + t * tensor[2] + c, inside, 0.0).to(tl.float32)


@triton.jit
def store(tensor, b, t, c, inside, value):
    tl.store(tensor[0] + b * tensor[1] + t * tensor[2] + c, value, inside)
