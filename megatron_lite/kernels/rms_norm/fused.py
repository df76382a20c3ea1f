"""RMS normalisation as custom operations that keep only their input for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.tensors import as_rows, check_shapes, fp32_parameter


@torch.library.custom_op("megatron_lite::rms_norm", mutates_args=())
def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    check_shapes(weight=(weight, x.shape[-1:]))
    y = x.new_empty(x.shape)
    kernels_of(__package__, "numba").forward(as_rows(x), fp32_parameter(weight), eps, as_rows(y))
    return y


@torch.library.custom_op("megatron_lite::rms_norm_backward", mutates_args=())
def _backward(x: Tensor, weight: Tensor, eps: float, grad_y: Tensor) -> tuple[Tensor, Tensor]:
    grad_x = x.new_empty(x.shape)
    inputs = (as_rows(x), fp32_parameter(weight), eps)
    return grad_x, kernels_of(__package__, "numba").backward(*inputs, as_rows(grad_y), as_rows(grad_x)).to(weight.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.eps = inputs
    ctx.save_for_backward(*tensors)


rms_norm.register_fake(lambda x, weight, eps: x.new_empty(x.shape))
_backward.register_fake(lambda x, weight, eps, grad_y: (x.new_empty(x.shape), weight.new_empty(weight.shape)))
rms_norm.register_autograd(
    lambda ctx, grad_y: (*_backward(*ctx.saved_tensors, ctx.eps, grad_y), None), setup_context=_save
)
