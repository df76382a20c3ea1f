"""Prefill and decode steps for a batch of prompts, with a growing cache or a static one.

`start` and `advance` give the logits of each row's next token, [rows, vocabulary]. `keep` ends all but some rows.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_lite.inference.graphs import CudaGraphs, Step
from megatron_lite.inference.predictor import Predictor, padded
from megatron_lite.model import DecodingCache, StaticCache

Rows = Sequence[Sequence[int]]

_MASK_ALIGNMENT = 16  # SDPA would copy a mask of any other width


class GrowingSteps:
    """Each step has the shapes that it needs and no larger ones, which suits a CPU."""

    def __init__(self, predictor: Predictor, rows: Rows, recompute: bool) -> None:
        self._predictor, self._cache = predictor, None if recompute else DecodingCache()
        self._tokens, self._padding = _left_padded(rows, predictor.device)

    def start(self) -> Tensor:
        predictor, cache = self._predictor, self._cache
        new = self._tokens if cache is None else self._tokens[:, cache.length :]
        stream = predictor.transform(new, _documents(self._padding, self._tokens.shape[1]), cache)
        return predictor.logits(stream[:, -1])

    def advance(self, chosen: Tensor) -> Tensor:
        self._tokens = torch.cat([self._tokens, chosen[:, None]], dim=1)
        return self.start()

    def keep(self, rows: list[int]) -> None:
        self._tokens, self._padding = self._tokens[rows], None if self._padding is None else self._padding[rows]
        for state in self._cache.states.values() if self._cache else ():
            state.update({name: values[rows] for name, values in state.items()})


class StaticSteps:
    """Every step has the same shapes and the same memory, so one CUDA graph serves them all.

    Rows that have ended stay in the batch, and nothing reads their logits.
    """

    def __init__(self, predictor: Predictor, graphs: CudaGraphs, rows: Rows, max_tokens: int) -> None:
        self._predictor, self._graphs = predictor, graphs
        self._prompts, padding = _left_padded(rows, predictor.device)
        capacity = self._prompts.shape[1] + max_tokens - 1
        self._cache = StaticCache(capacity=capacity + -capacity % _MASK_ALIGNMENT)
        self._documents = _documents(padding, self._cache.capacity)
        self._newest = self._prompts.new_zeros(len(rows), 1)
        self._active = torch.arange(len(rows), device=predictor.device)
        self._is_warm = False
        self._replay: Step | None = None

    def start(self) -> Tensor:
        self._logits = self._next_logits(self._prompts)
        return self._logits

    def advance(self, chosen: Tensor) -> Tensor:
        self._newest.index_copy_(0, self._active, chosen[:, None])
        if self._is_warm:
            self._replay = self._replay or self._graphs.captured(self._step)
            self._replay()
        else:
            self._graphs.warm_up(self._step)
            self._is_warm = True
        return self._logits.index_select(0, self._active)

    def keep(self, rows: list[int]) -> None:
        self._active = self._active[rows]

    def _step(self) -> None:
        self._logits.copy_(self._next_logits(self._newest))

    def _next_logits(self, tokens: Tensor) -> Tensor:
        return self._predictor.logits(self._predictor.transform(tokens, self._documents, self._cache)[:, -1])


def _left_padded(rows: Rows, device: torch.device) -> tuple[Tensor, Tensor | None]:
    """The tokens, and how many of each row are padding, if any are."""
    tokens = padded(rows, device, left=True)
    padding = [tokens.shape[1] - len(row) for row in rows]
    return tokens, torch.tensor(padding, device=device)[:, None] if any(padding) else None


def _documents(padding: Tensor | None, length: int) -> Tensor | None:
    """Padding is a document of its own, which keeps it out of attention, convolutions and scans."""
    return None if padding is None else (torch.arange(length, device=padding.device) >= padding).int()
