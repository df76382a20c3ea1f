"""Liger's SwiGLU. It copies the two halves apart first, which is why our own kernel is preferred."""

from liger_kernel.ops.swiglu import LigerSiLUMulFunction
from torch import Tensor


def swiglu(x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return LigerSiLUMulFunction.apply(gate, value)
