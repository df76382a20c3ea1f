"""Which of several weighted datasets serves each position of a stream.

The rule has no randomness: each position goes to the dataset that is furthest behind its share. It depends only on how
much each has served so far, so those counts are kept for every few hundredth position and the rest is replayed.
"""

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np

from megatron_lite.data.cache import Cache

_STRIDE = 256
_WORTH_COMPILING = 100_000  # positions
_MOST_PREPARED = 1 << 24  # positions; a longer run finds the later counts as it reaches them
_FAR = _WORTH_COMPILING // _STRIDE  # blocks
_REMEMBERED = 64  # blocks


class Blend:
    def __init__(self, weights: Sequence[float], positions: int, cache: Cache) -> None:
        """`weights` sum to 1. The first `positions`, within a limit, are prepared now; later ones work too."""
        self._weights = np.array(weights, np.float64)
        self._cache, self._lock = cache, threading.Lock()
        self._block = lru_cache(maxsize=16)(self._replay)
        self._counts = np.zeros((1, len(weights)), np.int64)  # [blocks, datasets]: served before each block
        self._later: dict[int, np.ndarray] = {}  # the same for the blocks after those, as far as recently needed
        if len(weights) > 1 and positions > _WORTH_COMPILING:
            blocks = min(positions, _MOST_PREPARED) // _STRIDE + 1
            (self._counts,) = cache.arrays(
                "blend", [list(weights), blocks], 1, lambda: [self._compiled_counts(blocks)], "Building the blend index"
            )

    def locate(self, position: int) -> tuple[int, int]:
        """The dataset that serves this position, and how many samples it has served before."""
        if len(self._weights) == 1:
            return 0, position
        block, within = divmod(position, _STRIDE)
        dataset = int(self._block(block)[1][within])
        return dataset, self.served(position)[dataset]

    def choices(self, first: int, count: int) -> np.ndarray:
        """The datasets that serve `count` positions from `first` on."""
        if len(self._weights) == 1:
            return np.zeros(count, np.int64)
        blocks = range(first // _STRIDE, (first + count - 1) // _STRIDE + 1)
        return np.concatenate([self._block(block)[1] for block in blocks])[first % _STRIDE :][:count]

    def served(self, position: int) -> list[int]:
        """How many samples each dataset has served before this position."""
        if len(self._weights) == 1:
            return [position]
        block, within = divmod(position, _STRIDE)
        counts, chosen = self._block(block)
        return (counts + np.bincount(chosen[:within], minlength=len(self._weights))).tolist()

    def roughly_served(self, position: int) -> list[int]:
        """`served`, or beyond what is prepared the weights' shares, which are within a few samples of it."""
        if position <= _MOST_PREPARED:
            return self.served(position)
        return [round(weight * position) for weight in self._weights.tolist()]

    def _replay(self, block: int) -> tuple[np.ndarray, np.ndarray]:
        """The counts before a block, and the datasets that serve it."""
        with self._lock:
            counts = self._counts[block] if block < len(self._counts) else self._later_counts(block)
        return counts, _choose(self._weights, counts.copy(), block * _STRIDE)

    def _later_counts(self, block: int) -> np.ndarray:
        known = max((each for each in self._later if each <= block), default=len(self._counts) - 1)
        counts = self._later.get(known, self._counts[-1])
        if block - known > _FAR:
            near = block - block % _FAR  # the same on all ranks, so that one finds it for all
            (counts,) = self._cache.arrays(
                "blend-position",
                [self._weights.tolist(), near],
                1,
                lambda: [self._advanced(counts, known, near, _compiled_choose())],
                "Finding the position in the blend",
            )
            known = near
        found = self._advanced(counts, known, block, _choose)
        self._later[block] = found
        if len(self._later) > _REMEMBERED:
            del self._later[next(iter(self._later))]
        return found

    def _advanced(self, counts: np.ndarray, first: int, end: int, choose: Callable[..., np.ndarray]) -> np.ndarray:
        counts = counts.copy()
        for block in range(first, end):
            choose(self._weights, counts, block * _STRIDE)
        return counts

    def _compiled_counts(self, blocks: int) -> np.ndarray:
        choose = _compiled_choose()
        counts = np.zeros((blocks, len(self._weights)), np.int64)
        for block in range(1, blocks):
            counts[block] = counts[block - 1]
            choose(self._weights, counts[block], (block - 1) * _STRIDE)
        return counts


@lru_cache
def _compiled_choose() -> Callable[..., np.ndarray]:
    import numba

    return numba.njit(_choose)


def _choose(weights: np.ndarray, counts: np.ndarray, first: int) -> np.ndarray:
    """The datasets that serve one block of positions. Advances `counts`."""
    chosen = np.empty(_STRIDE, np.int64)
    for step in range(_STRIDE):
        chosen[step] = (weights * max(first + step, 1) - counts).argmax()
        counts[chosen[step]] += 1
    return chosen
