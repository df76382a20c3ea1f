"""FlashAttention: versions 2 and 4, and the copy inside PyTorch. Documents go in as sequences of variable length."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from megatron_lite.kernels.attention import sdpa
from megatron_lite.kernels.backend import Kernel
from megatron_lite.kernels.tensors import document_starts

_known_boundaries = WeakTensorKeyDictionary()


def _boundaries(documents: Tensor) -> tuple[Tensor, int]:
    """Where each document starts and the last ends, in the flattened batch; and the longest one's length.

    Finding them makes the host wait for the GPU, so the layers share one answer.
    """
    if documents not in _known_boundaries:
        starts = document_starts(documents)
        starts[:, 0] = True
        offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero().flatten().int()
        _known_boundaries[documents] = (offsets, int(offsets.diff().max()))
    return _known_boundaries[documents]


def _attention(
    call: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float,
    window: int | None = None,
    alibi_slopes: Tensor | None = None,
    dropout: float = 0.0,
    documents: Tensor | None = None,
) -> Tensor:
    options: dict[str, Any] = {"scale": scale, "window": window, "alibi_slopes": alibi_slopes, "dropout": dropout}
    if q.shape[1] != k.shape[1]:  # decoding, for which these are not tuned
        return sdpa.attention(q, k, v, documents=documents, **options)
    padded = sdpa.equal_head_sizes(q, k, v)
    if documents is None:
        output = call(*padded, None, **options)
    else:
        output = call(*(each.flatten(0, 1) for each in padded), _boundaries(documents), **options)
    return output.reshape(padded[0].shape)[..., : v.shape[3]]


Packing = tuple[Tensor, int] | None


def _version_2(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    packing: Packing,
    scale: float,
    window: int | None,
    alibi_slopes: Tensor | None,
    dropout: float,
) -> Tensor:
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    options = {
        "dropout_p": dropout,
        "softmax_scale": scale,
        "causal": True,
        "window_size": (-1, -1) if window is None else (window, 0),
        "alibi_slopes": None if alibi_slopes is None else alibi_slopes.float().contiguous(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if packing is None:
        return flash_attn_func(q, k, v, **options)
    offsets, longest = packing
    return flash_attn_varlen_func(q, k, v, offsets, offsets, longest, longest, **options)


def _version_4(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, window: int | None, **_: Any) -> Tensor:
    from flash_attn.cute import flash_attn_func, flash_attn_varlen_func

    options = {
        "softmax_scale": scale,
        "causal": True,
        "window_size": (None, None) if window is None else (window, 0),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if packing is None:
        return flash_attn_func(q, k, v, **options)[0]
    offsets, longest = packing
    lengths = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return flash_attn_varlen_func(q, k, v, **lengths, **options)[0]


def _in_torch(q: Tensor, k: Tensor, v: Tensor, packing: Packing, scale: float, window: int | None, **_: Any) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    if packing is None:
        batch, length = q.shape[:2]
        packing = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * length, length
        q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    offsets, longest = packing
    options: dict[str, Any] = {"scale": scale, "window_size": (-1 if window is None else window, 0)}
    if q.shape[1] != k.shape[1]:
        options["enable_gqa"] = True
    output = varlen_attn(q, k, v, offsets, offsets, longest, longest, **options)
    assert isinstance(output, Tensor)
    return output


flash_attn_2 = functools.partial(_attention, _version_2)
flash_attn_4 = functools.partial(_attention, _version_4)
torch_varlen = functools.partial(_attention, _in_torch)
