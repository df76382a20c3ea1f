"""Masks for one block of queries at a time, so that no length-by-length mask ever exists."""

import torch
from torch import Tensor


def block_mask(
    queries: slice, keys: slice, like: Tensor, window: int | None, alibi_slopes: Tensor | None, documents: Tensor | None
) -> Tensor:
    """SDPA's mask between queries and the keys that they can reach: [batch or 1, heads or 1, queries, keys]."""
    if queries.stop - queries.start == 1 and alibi_slopes is None and documents is not None:
        # Decoding: the keys end at the query, and begin within its window.
        return documents[:, None, queries, None] == documents[:, None, None, keys]
    query_positions = torch.arange(queries.start, queries.stop, device=like.device, dtype=torch.int32)
    key_positions = torch.arange(keys.start, keys.stop, device=like.device, dtype=torch.int32)
    foreign = None if documents is None else documents[:, None, queries, None] != documents[:, None, None, keys]
    return score_bias(query_positions[:, None] - key_positions, foreign, like, window, alibi_slopes)


def score_bias(
    distance: Tensor, foreign: Tensor | None, like: Tensor, window: int | None, alibi_slopes: Tensor | None
) -> Tensor:
    """What to add to the scores. distance: [queries, keys]. foreign: [batch, 1, queries, keys], across documents."""
    distance = distance[None, None]
    hidden = distance < 0
    if window is not None:
        hidden = hidden | (distance > window)
    if foreign is not None:
        hidden = hidden | foreign
    bias = like.new_zeros(()) if alibi_slopes is None else (-alibi_slopes[:, None, None] * distance).to(like.dtype)
    return torch.where(hidden, -torch.inf, bias)


def first_visible_key(query: int, window: int | None) -> int:
    return 0 if window is None else max(0, query - window)
