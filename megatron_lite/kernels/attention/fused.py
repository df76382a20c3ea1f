"""Our Triton attention as custom operations. It finds the boundaries on the device, and never waits for it."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.attention import sdpa, triton_kernels
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.kernels.tensors import check_shapes, document_numbers, document_starts, with_dense_rows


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
    if dropout or q.shape[1] != k.shape[1] or (window is None and alibi_slopes is None and documents is None):
        return sdpa.attention(
            q, k, v, scale=scale, window=window, alibi_slopes=alibi_slopes, dropout=dropout, documents=documents
        )
    return _forward(*sdpa.equal_head_sizes(q, k, v), alibi_slopes, documents, scale, window)[0][..., : v.shape[3]]


def _for_kernel(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, documents: Tensor | None, scale: float, window: int | None
) -> tuple[Any, ...]:
    (batch, length, heads, size), kv_heads = q.shape, k.shape[2]
    check_shapes(
        q=(q, (batch, length, heads - heads % kv_heads, size)),
        k=(k, (batch, length, kv_heads, size)),
        v=(v, k.shape),
        alibi_slopes=(slopes, (heads,)),
        documents=(documents, (batch, length)),
    )
    positions = torch.arange(length, dtype=torch.int32, device=q.device)
    first = (positions * document_starts(document_numbers(documents, q))).cummax(1).values
    if window is not None:
        first = first.maximum(positions - window)
    slopes = q.new_zeros(heads, dtype=torch.float32) if slopes is None else slopes.float().contiguous()
    return *map(with_dense_rows, (q, k, v)), slopes, first.contiguous(), scale


def _outputs(q: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    batch, length, heads, _size = q.shape
    return q.new_empty(q.shape), q.new_empty(batch, heads, length, dtype=torch.float32)


def _gradients(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> list[Tensor]:
    return [like.new_empty(like.shape) for like in (q, k, v)]


@torch.library.custom_op("megatron_lite::triton_attention", mutates_args=())
def _forward(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, documents: Tensor | None, scale: float, window: int | None
) -> tuple[Tensor, Tensor]:
    results = _outputs(q)
    triton_kernels.forward(*_for_kernel(q, k, v, slopes, documents, scale, window), *results)
    return results


@torch.library.custom_op("megatron_lite::triton_attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    documents: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    grad_output: Tensor,
    scale: float,
    window: int | None,
) -> list[Tensor]:
    inputs, gradients = _for_kernel(q, k, v, slopes, documents, scale, window), _gradients(q, k, v)
    triton_kernels.backward(*inputs, output, logsumexp, with_dense_rows(grad_output), *gradients)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.window = inputs
    ctx.save_for_backward(*tensors, *output)
    ctx.mark_non_differentiable(output[1])
    ctx.set_materialize_grads(False)


_forward.register_fake(_outputs)
_backward.register_fake(_gradients)
_forward.register_autograd(
    lambda ctx, grad_output, _: (*_backward(*ctx.saved_tensors, grad_output, ctx.scale, ctx.window), *[None] * 4),
    setup_context=_save,
)
