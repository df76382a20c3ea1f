"""Attention through PyTorch's `scaled_dot_product_attention`, on any device."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from megatron_lite.kernels.attention.masks import block_mask, first_visible_key, score_bias
from megatron_lite.kernels.attention.packing import PackedSequences

QUERY_BLOCK = 512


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
    queries, keys, value_size = q.shape[1], k.shape[1], v.shape[3]
    if window is not None and window >= keys - 1:
        window = None
    q, k, v = (each.transpose(1, 2) for each in equal_head_sizes(q, k, v))
    only_causal = window is None and alibi_slopes is None and documents is None and queries in (1, keys)
    if q.is_cuda and not (only_causal and _flash_serves(q)):
        # The kernel that takes masks and fp32 has no grouped heads; PyTorch would build all the scores instead.
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], dim=1) for each in (k, v))
    attend = functools.partial(_sdpa, dropout_p=dropout, scale=scale, enable_gqa=q.shape[1] != k.shape[1])
    # On a CPU, dropout makes PyTorch build all the scores, so it goes by blocks as well.
    if only_causal and (q.is_cuda or not dropout):
        return attend(q, k, v, is_causal=queries > 1).transpose(1, 2)[..., :value_size]

    def attend_block(q_block: Tensor, k: Tensor, v: Tensor, first: int) -> Tensor:
        rows = slice(first, first + q_block.shape[2])
        columns = slice(first_visible_key(first, window), rows.stop)
        mask = block_mask(rows, columns, q_block, window, alibi_slopes, documents)
        return attend(q_block, k[:, :, columns], v[:, :, columns], attn_mask=mask).transpose(1, 2)

    # Autograd would keep every block's mask, and together they are the square mask. Recompute them instead.
    recompute = queries > QUERY_BLOCK and torch.is_grad_enabled()
    blocks = []
    for index, q_block in enumerate(q.split(QUERY_BLOCK, dim=2)):
        arguments = (q_block, k, v, keys - queries + index * QUERY_BLOCK)
        blocks.append(
            checkpoint(attend_block, *arguments, use_reentrant=False) if recompute else attend_block(*arguments)
        )
    return torch.cat(blocks, dim=1)[..., :value_size]


def static_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    position: Tensor,
    scale: float,
    window: int | None,
    alibi_slopes: Tensor | None,
    documents: Tensor | None,
) -> Tensor:
    """One query, at `position`, against whole buffers of keys and values. No launch depends on the position."""
    (batch, _, heads, _), (capacity, kv_heads) = q.shape, k.shape[1:3]
    distance = position[:, None] - torch.arange(capacity, device=q.device)
    foreign = None if documents is None else (documents != documents.index_select(1, position))[:, None, None]
    bias = score_bias(distance, foreign, q, window, alibi_slopes).expand(-1, heads, -1, -1)
    # The heads that share keys become the queries of one head, so the cache is read once and never repeated.
    q, bias = q.reshape(batch, kv_heads, heads // kv_heads, -1), bias.reshape(len(bias), kv_heads, -1, capacity)
    return _sdpa(q, k.transpose(1, 2), v.transpose(1, 2), attn_mask=bias, scale=scale).reshape(batch, 1, heads, -1)


def _sdpa(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """cuDNN, which PyTorch prefers on Hopper and later, builds a plan for each shape. That pays only in training."""
    if q.is_cpu or torch.compiler.is_compiling() or (torch.is_grad_enabled() and q.shape[2] > 1):
        return F.scaled_dot_product_attention(q, k, v, **options)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return F.scaled_dot_product_attention(q, k, v, **options)


def equal_head_sizes(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Pad with zeros, which change no score, to the one head size that fused kernels need."""
    size = max(q.shape[-1], v.shape[-1])
    if q.is_cuda:
        size += -size % 8
    q, k, v = (each if each.shape[-1] == size else F.pad(each, (0, size - each.shape[-1])) for each in (q, k, v))
    return q, k, v


def _flash_serves(q: Tensor) -> bool:
    return q.dtype != torch.float32 and q.shape[-1] <= 128 and torch.cuda.get_device_capability(q.device)[0] >= 8
