import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.kernels.tensors import widened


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
    """Causal attention with the whole matrix of scores in memory.

    q: [batch, queries, heads, d]. k: [batch, keys, kv_heads, d]. v: [batch, keys, kv_heads, dv].
    The queries are the last positions of the keys. Position i sees keys i - window to i of its own document.
    alibi_slopes: [heads]. documents: [batch, keys]. Returns [batch, queries, heads, dv].
    packing: `PackedSequences.of(documents)` if the caller has it, for the backends that would have to work it out.
    """
    queries, keys = q.shape[1], k.shape[1]
    k, v = (widened(each).repeat_interleave(q.shape[2] // each.shape[2], dim=2) for each in (k, v))
    scores = torch.einsum("bihd,bjhd->bhij", widened(q), k) * scale

    positions = torch.arange(keys, device=q.device)
    distance = positions[keys - queries :, None] - positions
    visible = distance >= 0
    if window is not None:
        visible = visible & (distance <= window)
    if documents is not None:
        visible = visible & (documents[:, None, keys - queries :, None] == documents[:, None, None, :])
    if alibi_slopes is not None:
        scores = scores - alibi_slopes[:, None, None] * distance
    probabilities = F.dropout(scores.masked_fill(~visible, -torch.inf).softmax(-1), dropout)
    return torch.einsum("bhij,bjhd->bihd", probabilities, v).to(q.dtype)
