"""The gated delta rule on our Triton kernels, as custom operations."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.gated_delta_rule.inputs import checked_inputs
from megatron_lite.kernels.tensors import blocks, check_decoding_state, with_dense_tokens

FACTORS = 10
"""The numbers that the kernels keep for each token and head."""


def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    documents: Tensor | None,
    state: Tensor | None = None,
) -> Tensor:
    inputs = (q.to(v.dtype), k.to(v.dtype), v, log_decay.float(), beta.float(), documents)
    if state is None:
        return _forward(*inputs)[0]
    check_decoding_state(state, len(v), *v.shape[2:], k.shape[3])
    return _continue(*inputs, state)


def _launchers() -> Any:
    """Imported late, so that these operations can be traced where Triton is not installed."""
    from megatron_lite.kernels.gated_delta_rule import triton_launch

    return triton_launch


def _by_chunk(v: Tensor) -> tuple[Tensor, Tensor]:
    """For each chunk of the batch and each head: its tokens' factors, and its mixing and its inverse in two parts."""
    batch, length, heads, _ = v.shape
    size = 32 if v.dtype == torch.float32 else 64  # that stays in registers
    chunks = batch * blocks(length, size)
    return v.new_empty(chunks, heads, FACTORS, size, dtype=torch.float32), v.new_empty(chunks, heads, 3, size, size)


def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """y, those two, the errors, and the state before each chunk."""
    factors, squares = _by_chunk(v)
    states = v.new_empty(len(factors), *v.shape[2:], k.shape[3])
    return v.new_empty(v.shape), factors, squares, v.new_empty(v.shape), states


@torch.library.custom_op("megatron_lite::triton_delta_rule", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    outputs = _outputs(q, k, v)
    _launchers().forward(checked_inputs(q, k, v, log_decay, beta, documents), *outputs)
    return outputs


@torch.library.custom_op("megatron_lite::triton_delta_rule_continue", mutates_args=("state",))
def _continue(
    q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, documents: Tensor | None, state: Tensor
) -> Tensor:
    inputs, y, last = (
        checked_inputs(q, k, v, log_decay, beta, documents),
        v.new_empty(v.shape),
        state.float().contiguous(),
    )
    if v.shape[1] == 1:
        _launchers().step(inputs, y, last)
    else:
        _launchers().forward(inputs, y, *_by_chunk(v), state=last)
    if last is not state:
        state.copy_(last)
    return y


def _gradients(q: Tensor, k: Tensor, factors: Tensor, squares: Tensor, errors: Tensor, *_: Tensor) -> list[Tensor]:
    by_head = errors.shape[:3]
    vectors = [q.new_empty(*by_head, q.shape[3]), k.new_empty(*by_head, k.shape[3]), errors.new_empty(errors.shape)]
    return [*vectors, factors.new_empty(by_head), factors.new_empty(by_head)]


@torch.library.custom_op("megatron_lite::triton_delta_rule_backward", mutates_args=())
def _backward(
    q: Tensor, k: Tensor, factors: Tensor, squares: Tensor, errors: Tensor, states: Tensor, grad_y: Tensor
) -> list[Tensor]:
    gradients = _gradients(q, k, factors, squares, errors)
    q, k, grad_y = map(with_dense_tokens, (q, k, grad_y))
    _launchers().backward(q, k, factors, squares, errors, states, grad_y, gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:2], *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad_y: Tensor, *_: None) -> tuple[Tensor | None, ...]:
    q, *_ = saved = ctx.saved_tensors
    grad_q, grad_k, *others = _backward(*saved, grad_y)
    if grad_q.shape != q.shape:
        grad_q, grad_k = (each.unflatten(2, (q.shape[2], -1)).sum(3) for each in (grad_q, grad_k))
    return grad_q, grad_k, *others, None


_forward.register_fake(_outputs)
_continue.register_fake(lambda q, k, v, *others: v.new_empty(v.shape))
_backward.register_fake(_gradients)
_forward.register_autograd(_differentiate, setup_context=_save)
