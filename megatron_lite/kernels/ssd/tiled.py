"""Mamba-2's scan on our Numba kernels, as custom operations. What a group's heads share is left to PyTorch."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.simd.functions import LOG2_E
from megatron_lite.kernels.simd.launch import Scratch
from megatron_lite.kernels.simd.vectors import LANES
from megatron_lite.kernels.ssd import chunked, numba_kernels
from megatron_lite.kernels.ssd.inputs import check_inputs
from megatron_lite.kernels.ssd.numba_kernels import CHUNK, VECTORS
from megatron_lite.kernels.ssd.reference import discretize
from megatron_lite.kernels.tensors import blocks, document_numbers, document_starts, with_dense_rows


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
    if state is not None:  # the kernels start from an empty state
        return chunked.ssd(x, dt, A, B, C, D, dt_bias, chunk_size, documents, state)
    # Always in fp32, since the kernels take seconds to compile for each type.
    inputs = (each.float() for each in (x, *discretize(dt, A, dt_bias), B, C, D))
    return _forward(*inputs, documents)[0].to(x.dtype)


def _by_chunks(values: Tensor) -> Tensor:
    """[batch, length, groups, n] as [batch groups chunks, CHUNK, n], with zeros to fill chunks and vectors."""
    values = F.pad(values.transpose(1, 2), (0, -values.shape[3] % LANES, 0, -values.shape[1] % CHUNK))
    return values.contiguous().view(-1, CHUNK, values.shape[3])


def _by_tokens(rows: Tensor, like: Tensor) -> Tensor:
    batch, length, groups, size = like.shape
    by_group = rows.reshape(batch, groups, -1, rows.shape[2])[:, :, :length, :size]
    return like.new_empty(like.shape).copy_(by_group.transpose(1, 2))


def _inputs(x: Tensor, steps: Tensor, log_decay: Tensor, D: Tensor, documents: Tensor | None) -> list[Tensor]:
    """The kernels' first five arguments."""
    padding = (0, -x.shape[1] % CHUNK)
    elapsed = F.pad(log_decay.mT * LOG2_E, padding).reshape(-1, CHUNK).cumsum(1)
    starts = F.pad(document_starts(document_numbers(documents, x)), padding).reshape(-1, CHUNK)
    own = torch.arange(CHUNK, dtype=torch.float32, device=x.device).expand(starts.shape)
    visible = torch.stack([torch.where(starts, own, -1).cummax(1).values, own], dim=1)
    return [with_dense_rows(each) for each in (x, steps, D, elapsed, visible)]


def _outputs(x: Tensor, steps: Tensor, log_decay: Tensor, B: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, head_size = x.shape
    state = [blocks(size, LANES) * LANES for size in (B.shape[3], head_size)]
    return x.new_empty(x.shape), x.new_empty(batch * heads * blocks(length, CHUNK), *state)


@torch.library.custom_op("megatron_lite::tiled_ssd", mutates_args=())
def _forward(
    x: Tensor, steps: Tensor, log_decay: Tensor, B: Tensor, C: Tensor, D: Tensor, documents: Tensor | None
) -> tuple[Tensor, Tensor]:
    check_inputs(x, steps, log_decay, B, C, D, None, documents)
    (batch, _, heads, head_size), groups = x.shape, B.shape[2]
    y, states = _outputs(x, steps, log_decay, B)
    B_columns, C_rows = _by_chunks(B).mT.contiguous(), _by_chunks(C)
    with torch.autocast("cpu", enabled=False):
        scores = C_rows @ B_columns
    scratch = Scratch(3, CHUNK, blocks(head_size, LANES)), Scratch(1, CHUNK, VECTORS), Scratch(2, VECTORS)
    inputs = _inputs(x, steps, log_decay, D, documents)
    numba_kernels.forward(batch * heads, *inputs, B_columns, C_rows, scores, groups, y, states, *scratch)
    return y, states


@torch.library.custom_op("megatron_lite::tiled_ssd_backward", mutates_args=())
def _backward(
    x: Tensor,
    steps: Tensor,
    log_decay: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    documents: Tensor | None,
    states: Tensor,
    grad_y: Tensor,
) -> list[Tensor]:
    (batch, length, heads, _), groups, (_, n, p) = x.shape, B.shape[2], states.shape
    chunks, sharers = blocks(length, CHUNK), math.gcd(heads // groups, 4)
    tasks, B_rows, C_rows = batch * heads // sharers, _by_chunks(B), _by_chunks(C)
    B_columns, C_columns = B_rows.mT.contiguous(), C_rows.mT.contiguous()
    per_token = [each.new_empty(each.shape) for each in (x, steps, log_decay)]
    grad_D, by_task = states.new_empty(len(states)), [states.new_zeros(tasks * chunks, m, CHUNK) for m in (n, n, CHUNK)]
    tiles = [(4, CHUNK, p), (2, p, CHUNK), (2, CHUNK, CHUNK), (1, n, CHUNK), (1, n, p), (4, CHUNK)]
    with torch.autocast("cpu", enabled=False):
        numba_kernels.backward(
            tasks,
            *_inputs(x, steps, log_decay, D, documents),
            *(B_rows, B_columns, C_columns, B_rows @ C_columns, groups, sharers, states, with_dense_rows(grad_y)),
            *(*per_token, grad_D, *by_task),
            *(Scratch(*shape, floats // LANES) for *shape, floats in tiles),
        )
        for_B, for_C, for_scores = (
            each.unflatten(0, (batch * groups, -1, chunks)).sum(1).flatten(0, 1) for each in by_task
        )
        grad_B, grad_C = for_B.mT + for_scores @ C_rows, for_C.mT + for_scores.mT @ B_rows
    return [*per_token, _by_tokens(grad_B, B), _by_tokens(grad_C, C), grad_D.view(batch, heads, chunks).sum((0, 2))]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs, output[1])
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_forward.register_fake(_outputs)
_backward.register_fake(lambda *inputs: [each.new_empty(each.shape) for each in inputs[:6]])
_forward.register_autograd(lambda ctx, grad_y, _: (*_backward(*ctx.saved_tensors, grad_y), None), setup_context=_save)
