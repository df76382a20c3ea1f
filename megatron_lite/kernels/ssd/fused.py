"""Mamba-2's scan on our Triton kernels, as custom operations. The backward pass gets the state before each chunk."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.ssd.inputs import check_inputs
from megatron_lite.kernels.tensors import (
    blocks,
    check_decoding_state,
    document_numbers,
    fp32_parameter,
    with_dense_rows,
    with_dense_tokens,
)


def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    chunk_size: int,
    documents: Tensor | None,
    state: Tensor | None = None,
) -> Tensor:
    inputs = (x, dt, A, B.to(x.dtype), C.to(x.dtype), D, dt_bias, documents)
    largest = 32 if x.dtype == torch.float32 else 64  # that stays in registers
    chunk_size = min(largest, 1 << max(4, chunk_size.bit_length() - 1))
    if state is None:
        return _forward(*inputs, chunk_size)[0]
    check_decoding_state(state, len(x), *x.shape[2:], B.shape[3])
    return _continue(*inputs, chunk_size, state)


def _launchers() -> Any:
    """Imported late, so that these operations can be traced where Triton is not installed."""
    from megatron_lite.kernels.ssd import triton_launch

    return triton_launch


def _for_kernel(
    x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, D: Tensor, dt_bias: Tensor | None, documents: Tensor | None
) -> Any:
    check_inputs(x, dt, A, B, C, D, dt_bias, documents)
    A, D, dt_bias = fp32_parameter(A), fp32_parameter(D), None if dt_bias is None else fp32_parameter(dt_bias)
    x, B, C = map(with_dense_tokens, (x, B, C))
    return _launchers().Inputs(x, with_dense_rows(dt), A, B, C, D, dt_bias, document_numbers(documents, x))


def _outputs(x: Tensor, B: Tensor, chunk_size: int) -> tuple[Tensor, Tensor]:
    batch, length, heads, head_size = x.shape
    return x.new_empty(x.shape), x.new_empty(batch, blocks(length, chunk_size), heads, head_size, B.shape[3])


@torch.library.custom_op("megatron_lite::triton_ssd", mutates_args=())
def _forward(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    documents: Tensor | None,
    chunk_size: int,
) -> tuple[Tensor, Tensor]:
    y, states = _outputs(x, B, chunk_size)
    _launchers().forward(_for_kernel(x, dt, A, B, C, D, dt_bias, documents), chunk_size, y, states)
    return y, states


@torch.library.custom_op("megatron_lite::triton_ssd_continue", mutates_args=("state",))
def _continue(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    documents: Tensor | None,
    chunk_size: int,
    state: Tensor,
) -> Tensor:
    inputs, last = _for_kernel(x, dt, A, B, C, D, dt_bias, documents), state.float().contiguous()
    y, states = _outputs(x, B, chunk_size)
    if x.shape[1] == 1:
        _launchers().step(inputs, y, last)
    else:
        _launchers().forward(inputs, chunk_size, y, states, first_state=last.clone(), last_state=last)
    if last is not state:
        state.copy_(last)
    return y


@torch.library.custom_op("megatron_lite::triton_ssd_backward", mutates_args=())
def _backward(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor | None,
    documents: Tensor | None,
    states: Tensor,
    grad_y: Tensor,
    chunk_size: int,
) -> list[Tensor]:
    grad_x, grad_dt, grad_B, grad_C = gradients = [like.new_empty(like.shape) for like in (x, dt, B, C)]
    inputs = _for_kernel(x, dt, A, B, C, D, dt_bias, documents)
    others = _launchers().backward(inputs, chunk_size, states, with_dense_tokens(grad_y), *gradients)
    likes = (A, D) if dt_bias is None else (A, D, dt_bias)
    grad_A, grad_D, *grad_bias = (each.to(like, copy=True) for each, like in zip(others, likes, strict=False))
    return [grad_x, grad_dt, grad_A, grad_B, grad_C, grad_D, *grad_bias]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.chunk_size = inputs
    ctx.save_for_backward(*tensors, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_forward.register_fake(lambda x, dt, A, B, *others: _outputs(x, B, others[-1]))
_continue.register_fake(lambda x, *others: x.new_empty(x.shape))
_backward.register_fake(lambda *inputs: [each.new_empty(each.shape) for each in inputs[:7] if each is not None])
_forward.register_autograd(
    lambda ctx, grad_y, _: (*_backward(*ctx.saved_tensors, grad_y, ctx.chunk_size), None, None, None)[:9],
    setup_context=_save,
)
