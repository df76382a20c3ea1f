"""Which of several weighted datasets serves each position of a stream.

The rule has no randomness: each position goes to the dataset that is furthest behind its share. It depends only on how
much each has served so far, so those counts are kept for every few hundredth position and the rest is replayed.
"""

import threading
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from megatron_lite.data.cache import Cache
from megatron_lite.data.index_size import require_memory

_STRIDE = 256
_WORTH_COMPILING = 100_000  # positions


class Blend:
    def __init__(self, weights: Sequence[float], positions: int, cache: Cache) -> None:
        """`weights` sum to 1. The first `positions` are prepared now; later ones work too."""
        self._weights = np.array(weights, np.float64)
        self._lock = threading.Lock()
        self._block = lru_cache(maxsize=16)(self._replay)
        self._counts = np.zeros((1, len(weights)), np.int64)  # [blocks, datasets]: served before each block
        if len(weights) > 1 and positions > _WORTH_COMPILING:
            blocks = positions // _STRIDE + 1
            (self._counts,) = cache.arrays(
                "blend", [list(weights), blocks], 1, lambda: [self._compiled_counts(blocks)], "Building the blend index"
            )

    def locate(self, position: int) -> tuple[int, int]:
        """The dataset that serves this position, and how many samples it has served before."""
        if len(self._weights) == 1:
            return 0, position
        block, within = divmod(position, _STRIDE)
        dataset = int(self._block(block)[within])
        return dataset, self.served(position)[dataset]

    def served(self, position: int) -> list[int]:
        """How many samples each dataset has served before this position."""
        if len(self._weights) == 1:
            return [position]
        block, within = divmod(position, _STRIDE)
        recent = np.bincount(self._block(block)[:within], minlength=len(self._weights))
        return (self._counts[block] + recent).tolist()

    def _replay(self, block: int) -> np.ndarray:
        with self._lock:
            if block >= (known := len(self._counts)):
                counts, later = self._counts[-1].copy(), []
                for previous in range(known - 1, block):
                    _choose(self._weights, counts, previous * _STRIDE)
                    later.append(counts.copy())
                self._counts = np.concatenate([self._counts, later])
        return _choose(self._weights, self._counts[block].copy(), block * _STRIDE)

    def _compiled_counts(self, blocks: int) -> np.ndarray:
        require_memory(8 * blocks * len(self._weights), f"The blend index of {blocks * _STRIDE:,} samples")

        import numba

        choose = numba.njit(_choose)
        counts = np.zeros((blocks, len(self._weights)), np.int64)
        for block in range(1, blocks):
            counts[block] = counts[block - 1]
            choose(self._weights, counts[block], (block - 1) * _STRIDE)
        return counts


def _choose(weights: np.ndarray, counts: np.ndarray, first: int) -> np.ndarray:
    """The datasets that serve one block of positions. Advances `counts`."""
    chosen = np.empty(_STRIDE, np.int64)
    for step in range(_STRIDE):
        chosen[step] = (weights * max(first + step, 1) - counts).argmax()
        counts[chosen[step]] += 1
    return chosen
