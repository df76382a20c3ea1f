"""Rotary position embedding as a custom operation. `backend` is "numba" or "triton"."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.tensors import check_shapes, fp32_parameter, with_dense_rows


def rotary(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool, *, backend: str) -> Tensor:
    return _rotate(x, cos, sin, adjacent, backend)


@torch.library.custom_op("megatron_lite::rotate", mutates_args=())
def _rotate(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool, backend: str) -> Tensor:
    table_shape = (x.shape[1], min(cos.shape[1], x.shape[3] // 2))
    check_shapes(cos=(cos, table_shape), sin=(sin, table_shape))
    y = x.new_empty(x.shape)
    kernels_of(__package__, backend).rotate(with_dense_rows(x), fp32_parameter(cos), fp32_parameter(sin), adjacent, y)
    return y


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, cos, sin, ctx.adjacent, ctx.backend = inputs
    ctx.save_for_backward(cos, sin)


def _rotate_back(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
    cos, sin = ctx.saved_tensors
    return _rotate(grad_y, cos, -sin, ctx.adjacent, ctx.backend), None, None, None, None


_rotate.register_fake(lambda x, *others: x.new_empty(x.shape))
_rotate.register_autograd(_rotate_back, setup_context=_save)
