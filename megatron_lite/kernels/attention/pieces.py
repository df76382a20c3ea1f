"""Windows, ALiBi and documents on a CPU: PyTorch's flash kernel, on only the pieces of the scores that are visible.

Tensors here are [batch, heads, length, d].
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.attention.masks import block_mask, first_visible_key
from megatron_lite.kernels.tensors import document_starts, widened, with_dense_rows

QUERY_BLOCK = 256

Index = tuple[slice, slice, slice]


def by_pieces(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    window: int | None,
    alibi_slopes: Tensor | None,
    documents: Tensor | None,
) -> Tensor:
    return _forward(*map(with_dense_rows, (q, k, v)), alibi_slopes, documents, scale, window)[0]


def _spans(documents: Tensor | None, keys: int) -> Iterator[tuple[slice, int, int]]:
    """Rows of the batch, and the start and end of a document in them."""
    if documents is None:
        yield slice(None), 0, keys
        return
    for row, starts in enumerate(document_starts(documents)):
        for start, end in itertools.pairwise([0, *starts.nonzero().flatten().tolist(), keys]):
            yield slice(row, row + 1), start, end


def _pieces(
    q: Tensor, keys: int, alibi_slopes: Tensor | None, documents: Tensor | None, window: int | None
) -> Iterator[tuple[Index, Index, dict[str, Any]]]:
    """Some queries, the keys that they see, and the kernel's masking arguments. Each query comes once."""
    cached, heads = keys - q.shape[2], slice(None)
    for batch, start, end in _spans(documents, keys):
        causal = alibi_slopes is None and start >= cached and (window is None or window >= end - start - 1)
        block = end - start if causal else QUERY_BLOCK
        for first in range(max(start, cached), end, block):
            rows = slice(first, min(first + block, end))
            columns = slice(max(start, first_visible_key(first, window)), rows.stop)
            mask = None if causal else block_mask(rows, columns, q, window, alibi_slopes, None)
            queries = (batch, heads, slice(first - cached, rows.stop - cached))
            yield queries, (batch, heads, columns), {"dropout_p": 0.0, "is_causal": causal, "attn_mask": mask}


def _token_major(like: Tensor) -> Tensor:
    return like.new_empty(like.transpose(1, 2).shape).transpose(1, 2)


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return _token_major(q), widened(q.new_empty(q.shape[:3]))


@torch.library.custom_op("megatron_lite::attention_by_pieces", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None,
    documents: Tensor | None,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    output, log_normalizer = _outputs(q)
    for queries, keys, masking in _pieces(q, k.shape[2], alibi_slopes, documents, window):
        output[queries], log_normalizer[queries] = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
            q[queries], k[keys], v[keys], scale=scale, **masking
        )
    return output, log_normalizer


@torch.library.custom_op("megatron_lite::attention_by_pieces_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    alibi_slopes: Tensor | None,
    documents: Tensor | None,
    output: Tensor,
    log_normalizer: Tensor,
    grad_output: Tensor,
    scale: float,
    window: int | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_q, grad_k, grad_v = _token_major(q), widened(_token_major(k).zero_()), widened(_token_major(v).zero_())
    for queries, keys, masking in _pieces(q, k.shape[2], alibi_slopes, documents, window):
        grad_q[queries], to_keys, to_values = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *(grad_output[queries], q[queries], k[keys], v[keys], output[queries], log_normalizer[queries]),
            scale=scale,
            **masking,
        )
        grad_k[keys] += to_keys
        grad_v[keys] += to_values
    return grad_q, grad_k.to(k.dtype), grad_v.to(v.dtype)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])


_forward.register_fake(_outputs)
_backward.register_fake(lambda q, k, v, *others: tuple(map(_token_major, (q, k, v))))
_forward.register_autograd(
    lambda ctx, grad_output, _: (*_backward(*ctx.saved_tensors, grad_output, ctx.scale, ctx.window), *[None] * 4),
    setup_context=_save,
)
