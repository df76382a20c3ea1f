"""The calls into FlashAttention: versions 2 and 4, and the copy of version 2 inside PyTorch.

`dense` takes [batch, length, heads, d] and is differentiable. It gives None if the rows must go in as sequences.
`forward` and `backward` take [tokens, heads, d], with as many key heads as query heads or fewer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_lite.kernels.attention import sdpa


class FlashArguments(NamedTuple):
    offsets: Tensor
    longest: int
    scale: float
    window: int | None
    slopes: Tensor | None
    dropout: float

    @property
    def sequences(self) -> tuple[Tensor, Tensor, int, int]:
        return self.offsets, self.offsets, self.longest, self.longest

    def window_sizes(self, unbounded: int | None) -> dict[str, Any]:
        return {"window_size_left": unbounded if self.window is None else self.window, "window_size_right": 0}


class InTorch:
    """Through the operators under `varlen_attn`. That function has no dropout, and in 2.11 no `enable_gqa`."""

    def dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, slopes: Tensor | None, dropout: float
    ) -> Tensor | None:
        return sdpa.attention(q, k, v, scale=scale, dropout=dropout) if window is None else None

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: FlashArguments) -> Sequence[Tensor]:
        output, logsumexp, random_state, *_ = torch.ops.aten._flash_attention_forward(
            q,
            k,
            v,
            *call.sequences,
            call.dropout,
            call.window is None,
            False,
            scale=call.scale,
            **call.window_sizes(-1),
        )
        return output, logsumexp, random_state.view(torch.int64)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        grad: Tensor,
        logsumexp: Tensor,
        random: Tensor,
        call: FlashArguments,
    ) -> Sequence[Tensor]:
        return torch.ops.aten._flash_attention_backward(
            *(grad, q, k, v, out, logsumexp, *call.sequences),
            *(call.dropout, call.window is None, random.view(torch.uint64), q.new_empty(0)),
            scale=call.scale,
            **call.window_sizes(-1),
        )


class Version2:
    def dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, slopes: Tensor | None, dropout: float
    ) -> Tensor | None:
        from flash_attn import flash_attn_func

        return flash_attn_func(
            *(q, k, v, dropout, scale),
            causal=True,
            window_size=(-1, -1) if window is None else (window, 0),
            alibi_slopes=slopes,
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: FlashArguments) -> Sequence[Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_forward

        output, logsumexp, _, random_state = _flash_attn_varlen_forward(q, k, v, *call.sequences, **self._named(call))
        return output, logsumexp, random_state

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        grad: Tensor,
        logsumexp: Tensor,
        random: Tensor,
        call: FlashArguments,
    ) -> Sequence[Tensor]:
        from flash_attn.flash_attn_interface import _flash_attn_varlen_backward

        gradients = [like.new_empty(like.shape) for like in (q, k, v)]
        _flash_attn_varlen_backward(
            *(grad, q, k, v, out, logsumexp, *gradients, *call.sequences),
            **self._named(call),
            deterministic=torch.are_deterministic_algorithms_enabled(),
            rng_state=random,
        )
        return gradients

    def _named(self, call: FlashArguments) -> dict[str, Any]:
        named = {"dropout_p": call.dropout, "softmax_scale": call.scale, "causal": True, "softcap": 0.0}
        return named | {"alibi_slopes": call.slopes} | call.window_sizes(-1)


class Version4:
    def dense(
        self, q: Tensor, k: Tensor, v: Tensor, scale: float, window: int | None, slopes: Tensor | None, dropout: float
    ) -> Tensor | None:
        if torch.compiler.is_compiling():  # it cannot be traced
            return None
        from flash_attn.cute import flash_attn_func

        return flash_attn_func(
            *(q, k, v),
            softmax_scale=scale,
            causal=True,
            window_size=(None, None) if window is None else (window, 0),
            deterministic=torch.are_deterministic_algorithms_enabled(),
        )[0]

    def forward(self, q: Tensor, k: Tensor, v: Tensor, call: FlashArguments) -> Sequence[Tensor]:
        from flash_attn.cute.interface import _flash_attn_fwd

        output, logsumexp, *_ = _flash_attn_fwd(q, k, v, **self._named(call), return_lse=True)
        return output, logsumexp, q.new_empty(2, dtype=torch.int64)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        grad: Tensor,
        logsumexp: Tensor,
        random: Tensor,
        call: FlashArguments,
    ) -> Sequence[Tensor]:
        from flash_attn.cute.interface import _flash_attn_bwd

        deterministic = torch.are_deterministic_algorithms_enabled()
        return _flash_attn_bwd(q, k, v, out, grad, logsumexp, **self._named(call), deterministic=deterministic)

    def _named(self, call: FlashArguments) -> dict[str, Any]:
        named = dict(zip(("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k"), call.sequences, strict=True))
        return named | {"softmax_scale": call.scale, "causal": True} | call.window_sizes(None)


LIBRARIES: dict[str, Any] = {"torch_varlen": InTorch(), "flash_attn_2": Version2(), "flash_attn_4": Version4()}
