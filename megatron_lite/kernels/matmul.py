"""Plain matmuls: their fp32 precision on a GPU, and a faster form for decoding on a CPU."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def set_tf32(allowed: bool) -> None:
    """For the whole process. PyTorch's newer `fp32_precision` would make `get_float32_matmul_precision()` raise."""
    torch.set_float32_matmul_precision("highest")
    torch.backends.cuda.matmul.allow_tf32 = allowed  # "high" would also let a CPU round


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. For the few rows of a decoding batch, a CPU is faster with the operands swapped."""
    is_eager_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if not (is_eager_inference and x.is_cpu and x.dim() == 2 and 1 <= len(x) <= 16):
        return F.linear(x, weight, bias)
    if len(x) > 1:
        y = (weight @ x.T).T.contiguous()
    else:  # MKL runs a matrix-vector multiply on one thread, but a batch of them on all
        slices = math.gcd(len(weight), torch.get_num_threads())
        y = torch.bmm(weight.unflatten(0, (slices, -1)), x.T.expand(slices, -1, -1)).view(1, -1)
    return y if bias is None else y + bias
