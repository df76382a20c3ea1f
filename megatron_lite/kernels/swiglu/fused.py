"""The SwiGLU gate as custom operations that keep only their input for the backward pass."""

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.tensors import as_rows


def _halves(x: Tensor) -> tuple[Tensor, ...]:
    if x.shape[-1] % 2:
        raise ValueError(f"`x` must hold two equal halves, but its width is {x.shape[-1]}")
    return as_rows(x).chunk(2, dim=1)


def _output(x: Tensor) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


@torch.library.custom_op("megatron_lite::swiglu", mutates_args=())
def swiglu(x: Tensor) -> Tensor:
    y = _output(x)
    kernels_of(__package__, "numba").forward(y.shape[:-1].numel(), *_halves(x), as_rows(y))
    return y


@torch.library.custom_op("megatron_lite::swiglu_backward", mutates_args=())
def _backward(x: Tensor, grad_y: Tensor) -> Tensor:
    grad_x = x.new_empty(x.shape)
    kernels_of(__package__, "numba").backward(x.shape[:-1].numel(), *_halves(x), as_rows(grad_y), *_halves(grad_x))
    return grad_x


swiglu.register_fake(_output)
_backward.register_fake(lambda x, grad_y: x.new_empty(x.shape))
swiglu.register_autograd(
    lambda ctx, grad_y: _backward(*ctx.saved_tensors, grad_y),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)
