"""Variable-length FlashAttention as custom operations, in which each document is a sequence.

The number of documents and the longest one's length are read inside them, so `torch.compile` never sees either.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.attention import sdpa
from megatron_lite.kernels.attention.flash import LIBRARIES, FlashArguments
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.kernels.tensors import with_dense_rows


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
    library: str,
) -> Tensor:
    if q.shape[1] != k.shape[1]:  # decoding, for which these kernels are not tuned
        return sdpa.attention(
            q, k, v, scale=scale, window=window, alibi_slopes=alibi_slopes, dropout=dropout, documents=documents
        )
    padded = sdpa.equal_head_sizes(q, k, v)
    slopes = None if alibi_slopes is None else alibi_slopes.float().contiguous()
    output = LIBRARIES[library].dense(*padded, scale, window, slopes, dropout) if documents is None else None
    if output is None:
        offsets, extent = (None, None) if documents is None else packing or PackedSequences.of(documents)
        output = _forward(*padded, offsets, extent, slopes, scale, window, dropout, library)[0]
    return output[..., : v.shape[3]]


def _sequences(q: Tensor, offsets: Tensor | None, extent: Tensor | None) -> tuple[Tensor, int]:
    """Without the padding, since an empty sequence still costs thread blocks and workspace. By default, the rows."""
    if offsets is None or extent is None:
        count, longest = q.shape[:2]
        offsets = torch.arange(0, (count + 1) * longest, longest, dtype=torch.int32, device=q.device)
    else:
        count, longest = extent.tolist()
    return offsets[: count + 1], max(2, longest)  # 1 would select a path for decoding, with another layout


def _flat(*tensors: Tensor) -> list[Tensor]:
    return [with_dense_rows(each.flatten(0, 1)) for each in tensors]


@torch.library.custom_op("megatron_lite::varlen_attention", mutates_args=(), tags=[torch.Tag.nondeterministic_seeded])
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    extent: Tensor | None,
    slopes: Tensor | None,
    scale: float,
    window: int | None,
    dropout: float,
    library: str,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the output, each query's logsumexp, and the random state from which dropout drew."""
    call = FlashArguments(*_sequences(q, offsets, extent), scale, window, slopes, dropout)
    output, logsumexp, random_state = LIBRARIES[library].forward(*_flat(q, k, v), call)
    return output.contiguous().view(q.shape), logsumexp, random_state


@_forward.register_fake
def _(q: Tensor, *_: Any) -> tuple[Tensor, Tensor, Tensor]:
    batch, length, heads, _size = q.shape
    logsumexp = q.new_empty(heads, batch * length, dtype=torch.float32)
    return q.new_empty(q.shape), logsumexp, q.new_empty(2, dtype=torch.int64)


@torch.library.custom_op("megatron_lite::varlen_attention_backward", mutates_args=())
def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor | None,
    extent: Tensor | None,
    slopes: Tensor | None,
    output: Tensor,
    logsumexp: Tensor,
    random_state: Tensor,
    grad_output: Tensor,
    scale: float,
    window: int | None,
    dropout: float,
    library: str,
) -> list[Tensor]:
    call = FlashArguments(*_sequences(q, offsets, extent), scale, window, slopes, dropout)
    tensors = _flat(q, k, v, output, grad_output.contiguous())
    gradients = LIBRARIES[library].backward(*tensors, logsumexp, random_state, call)
    return [gradient.contiguous().view(like.shape) for gradient, like in zip(gradients, (q, k, v), strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.options = inputs[6:]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)


_backward.register_fake(lambda q, k, v, *others: [like.new_empty(like.shape) for like in (q, k, v)])
_forward.register_autograd(
    lambda ctx, grad_output, *_: (*_backward(*ctx.saved_tensors, grad_output, *ctx.options), *[None] * 7),
    setup_context=_save,
)
