"""Our own attention for CPUs, as custom operations. Tiles that a window or a document hides cost nothing."""

import math
from collections.abc import Iterator
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.attention import numba_kernels, sdpa
from megatron_lite.kernels.attention.numba_kernels import TILE, VECTORS
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.kernels.simd.functions import LOG2_E
from megatron_lite.kernels.simd.launch import Scratch
from megatron_lite.kernels.simd.vectors import LANES
from megatron_lite.kernels.tensors import blocks, check_shapes, document_numbers, document_starts

SLICE_ELEMENTS = 1 << 18
"""The kernels need a dozen rearranged copies. For a few heads at a time, those are reused and stay in the cache."""


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: int | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    documents: Tensor | None = None,
    packing: PackedSequences | None = None,
) -> Tensor:
    if dropout or q.shape[1] != k.shape[1]:
        return sdpa.attention(
            q, k, v, scale=scale, window=window, alibi_slopes=alibi_slopes, dropout=dropout, documents=documents
        )
    v = v.contiguous()  # as a view of a fused projection, it would keep the unrotated q and k until the backward pass
    return _forward(q, k, v, alibi_slopes, documents, scale, window)[0]


def _by_rows(x: Tensor) -> Tensor:
    """[batch, length, heads, d] as fp32 [batch heads tiles, TILE, d], with zeros to fill whole tiles and vectors."""
    padding = (0, -x.shape[3] % LANES, 0, -x.shape[1] % TILE)
    x = F.pad(x.transpose(1, 2), padding) if any(padding) else x.transpose(1, 2)
    return x.float().contiguous().view(-1, TILE, x.shape[3])


def _columns(rows: Tensor) -> Tensor:
    return rows.mT.contiguous()


def _write_by_tokens(out: Tensor, rows: Tensor, factor: float = 1.0) -> None:
    """Undoes `_by_rows`. Where `rows` has more heads than `out`, each group of them is summed."""
    batch, length, heads, head_size = out.shape
    grouped = rows.reshape(batch, heads, -1, blocks(length, TILE) * TILE, rows.shape[2])[..., :length, :head_size]
    total = grouped.sum(2) if grouped.shape[2] > 1 else grouped[:, :, 0]
    torch.mul(total.transpose(1, 2), factor, out=out)


Index = tuple[slice, slice, slice]


def _slices(
    q: Tensor, k: Tensor, slopes: Tensor | None, documents: Tensor | None, window: int | None
) -> Iterator[tuple[Index, Index, tuple[Any, ...]]]:
    """Indices into q and into k, with the kernels' arguments `visible`, `slopes`, `tiles` and `group`."""
    (batch, length, heads, head_size), kv_heads = q.shape, k.shape[2]
    starts = F.pad(document_starts(document_numbers(documents, q)), (0, -length % TILE), value=True)
    last = torch.arange(starts.shape[1], dtype=torch.float32, device=q.device).expand(batch, -1)
    first = (last * starts).cummax(1).values
    if window is not None:
        first = first.maximum(last - window)
    visible = torch.stack([first.reshape(batch, -1, TILE), last.reshape(batch, -1, TILE)], dim=2)
    slopes = visible.new_zeros(heads) if slopes is None else slopes.float() * LOG2_E

    # The backward pass has a task for each head, so a slice has a multiple of the threads.
    group = heads // kv_heads
    least = math.lcm(group, torch.get_num_threads())
    groups = least // group * max(1, SLICE_ELEMENTS // (least * length * head_size))
    rows = max(1, groups // kv_heads)
    for row, kv_head in product(range(0, batch, rows), range(0, kv_heads, groups)):
        own_rows, own_heads = slice(row, row + rows), slice(kv_head * group, (kv_head + groups) * group)
        layout = visible[own_rows].flatten(0, 1), slopes[own_heads], blocks(length, TILE), group
        yield (own_rows, slice(None), own_heads), (own_rows, slice(None), slice(kv_head, kv_head + groups)), layout


def _outputs(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _size = q.shape
    log_normalizer = q.new_empty(batch, blocks(length, TILE) * TILE, heads, dtype=torch.float32)
    return q.new_empty(batch, length, heads, v.shape[3]), log_normalizer


@torch.library.custom_op("megatron_lite::tiled_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, documents: Tensor | None, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    (batch, length, heads, head_size), kv_heads = q.shape, k.shape[2]
    check_shapes(
        q=(q, (batch, length, heads - heads % kv_heads, head_size)),
        k=(k, (batch, length, kv_heads, head_size)),
        v=(v, (batch, length, kv_heads, v.shape[3])),
        alibi_slopes=(slopes, (heads,)),
        documents=(documents, (batch, length)),
    )
    y, log_normalizer = _outputs(q, k, v)
    for of_q, of_k, layout in _slices(q, k, slopes, documents, window):
        q_columns, v_columns = _columns(_by_rows(q[of_q].float() * (scale * LOG2_E))), _columns(_by_rows(v[of_k]))
        tiles = len(q_columns)
        output, softmax = q_columns.new_zeros(tiles, *v_columns.shape[1:]), q_columns.new_empty(tiles, 2, TILE)
        scores = Scratch(1, TILE, VECTORS)
        numba_kernels.forward(tiles, q_columns, _by_rows(k[of_k]), v_columns, *layout, output, softmax, scores)
        _write_by_tokens(y[of_q], output.mT)
        by_head = log_normalizer[of_q].mT
        by_head.copy_((softmax[:, 0] + softmax[:, 1].log2()).view(by_head.shape))
    return y, log_normalizer


@torch.library.custom_op("megatron_lite::tiled_attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    documents: Tensor | None,
    output: Tensor,
    log_normalizer: Tensor,
    grad_output: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = (like.new_empty(like.shape) for like in (q, k, v))
    for of_q, of_k, layout in _slices(q, k, slopes, documents, window):
        incoming = grad_output[of_q]
        q_rows, k_rows, v_rows = map(_by_rows, (q[of_q].float() * (scale * LOG2_E), k[of_k], v[of_k]))
        grad_rows = _by_rows(incoming)
        along_output = F.pad(torch.linalg.vecdot(output[of_q].float(), incoming.float()).mT, (0, -q.shape[1] % TILE))
        softmax = torch.stack([each.reshape(-1, TILE) for each in (log_normalizer[of_q].mT, along_output)], dim=1)
        for_q, for_k, for_v = (q_rows.new_zeros(like.shape) for like in (q_rows.mT, q_rows, grad_rows))
        numba_kernels.backward(
            len(incoming) * incoming.shape[2],
            *(q_rows, _columns(q_rows), k_rows, _columns(k_rows), v_rows, grad_rows, _columns(grad_rows), softmax),
            *layout,
            *(for_q, for_k, for_v, Scratch(2, TILE, VECTORS)),
        )
        _write_by_tokens(grad_q[of_q], for_q.mT, scale)
        _write_by_tokens(grad_k[of_k], for_k, 1 / LOG2_E)
        _write_by_tokens(grad_v[of_k], for_v)
    return grad_q, grad_k, grad_v


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


_forward.register_fake(_outputs)
_backward.register_fake(lambda q, k, v, *others: tuple(like.new_empty(like.shape) for like in (q, k, v)))
_forward.register_autograd(
    lambda ctx, grad_output, _: (*_backward(*ctx.saved_tensors, grad_output, ctx.scale, ctx.window), *[None] * 4),
    setup_context=_save,
)
