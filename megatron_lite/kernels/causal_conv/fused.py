"""The causal convolution as custom operations. `backend` is "numba" or "triton"."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.tensors import check_shapes, document_numbers, with_dense_rows


def _for_kernel(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None) -> tuple[Tensor, ...]:
    """x, taps and documents. taps is fp32 [width + 1, channels]: row k meets the token k back; the last is the bias."""
    batch, length, channels = x.shape
    width = weight.shape[1]
    check_shapes(weight=(weight, (channels, width)), bias=(bias, (channels,)), documents=(documents, (batch, length)))
    taps = x.new_empty(width + 1, channels, dtype=torch.float32)
    taps[:width], taps[width] = weight.T.flip(0), 0 if bias is None else bias
    return with_dense_rows(x), taps, document_numbers(documents, x)


@torch.library.custom_op("megatron_lite::conv_forward", mutates_args=())
def conv_forward(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None, backend: str) -> Tensor:
    y = x.new_empty(x.shape)
    kernels_of(__package__, backend).forward(*_for_kernel(x, weight, bias, documents), y)
    return y


conv_forward.register_fake(lambda x, *others: x.new_empty(x.shape))


@torch.library.custom_op("megatron_lite::conv_backward", mutates_args=("grad_x",))
def conv_backward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    documents: Tensor | None,
    grad_y: Tensor,
    grad_x: Tensor,
    backend: str,
) -> tuple[Tensor, Tensor]:
    """Fills grad_x. Returns the fp32 gradients of the weight and the bias."""
    check_shapes(grad_y=(grad_y, x.shape), grad_x=(grad_x, x.shape))
    inputs = _for_kernel(x, weight, bias, documents)
    grad_taps = kernels_of(__package__, backend).backward(*inputs, with_dense_rows(grad_y), grad_x)
    return grad_taps.new_empty(weight.shape).copy_(grad_taps[:-1].flip(0).T), grad_taps[-1].clone()


@conv_backward.register_fake
def _(x: Tensor, weight: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty(weight.shape, dtype=torch.float32), x.new_empty(len(weight), dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *tensors, ctx.backend = inputs
    ctx.save_for_backward(*tensors)


def _gradients(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, documents = ctx.saved_tensors
    grad_x = x.new_empty(x.shape)
    grad_weight, grad_bias = conv_backward(x, weight, bias, documents, grad_y, grad_x, ctx.backend)
    return grad_x, grad_weight.to(weight.dtype), None if bias is None else grad_bias.to(bias.dtype), None, None


conv_forward.register_autograd(_gradients, setup_context=_save)


def causal_conv(x: Tensor, weight: Tensor, bias: Tensor | None, documents: Tensor | None, *, backend: str) -> Tensor:
    return conv_forward(x, weight, bias, documents, backend)
