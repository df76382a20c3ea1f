"""The SwiGLU gate as custom operations that keep only their input. `backend` is "numba" or "triton"."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.tensors import as_rows


def swiglu(x: Tensor, *, backend: str) -> Tensor:
    if x.shape[-1] % 2:
        raise ValueError(f"`x` must hold two equal halves, but its width is {x.shape[-1]}")
    return _forward(x, backend)


def _output(x: Tensor, backend: str) -> Tensor:
    return x.new_empty(*x.shape[:-1], x.shape[-1] // 2)


@torch.library.custom_op("megatron_lite::swiglu", mutates_args=())
def _forward(x: Tensor, backend: str) -> Tensor:
    y = _output(x, backend)
    kernels_of(__package__, backend).forward(as_rows(x), as_rows(y))
    return y


@torch.library.custom_op("megatron_lite::swiglu_backward", mutates_args=())
def _backward(x: Tensor, grad_y: Tensor, backend: str) -> Tensor:
    grad_x = x.new_empty(x.shape)
    kernels_of(__package__, backend).backward(as_rows(x), as_rows(grad_y), as_rows(grad_x))
    return grad_x


def _save(ctx: Any, inputs: tuple[Tensor, str], output: Tensor) -> None:
    x, ctx.backend = inputs
    ctx.save_for_backward(x)


_forward.register_fake(_output)
_backward.register_fake(lambda x, *others: x.new_empty(x.shape))
_forward.register_autograd(
    lambda ctx, grad_y: (_backward(*ctx.saved_tensors, grad_y, ctx.backend), None), setup_context=_save
)
