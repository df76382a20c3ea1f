"""Which dataset serves each sample of a stream whose weights change in stages."""

from bisect import bisect_right
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from megatron_lite.data.blend import Blend
from megatron_lite.data.cache import Cache
from megatron_lite.data.plan import Plan


class Mix:
    """Each stage is a blend of its own, in which every dataset goes on from where the stage before left it."""

    def __init__(self, plan: Plan, samples: int, cache: Cache) -> None:
        self._starts = [plan.start, *plan.stage_starts]
        weights = np.array([[member.weight, *member.stage_weights] for member in plan.members]).T
        self._datasets = [np.flatnonzero(each) for each in weights]  # a blend could give a sample to a weight of 0
        spans = pairwise([*self._starts, samples])
        self._blends = [
            Blend(each[own].tolist(), max(0, min(end, samples) - first), cache)
            for each, own, (first, end) in zip(weights, self._datasets, spans, strict=True)
        ]
        self._before = {0: np.array([member.served for member in plan.members])}

    def locate(self, sample: int) -> tuple[int, int]:
        """The dataset that serves a sample, and how many it has served before."""
        stage = bisect_right(self._starts, sample) - 1
        index, position = self._blends[stage].locate(sample - self._starts[stage])
        dataset = int(self._datasets[stage][index])
        return dataset, int(self._served_before(stage)[dataset]) + position

    def datasets(self, first: int, count: int) -> np.ndarray:
        """Those that serve `count` samples from `first` on."""
        parts = [
            own[blend.choices(begin - start, end - begin)]
            for own, blend, (start, stop) in zip(
                self._datasets, self._blends, pairwise([*self._starts, first + count]), strict=True
            )
            if (begin := max(start, first)) < (end := min(stop, first + count))
        ]
        return np.concatenate(parts)

    def served(self, sample: int) -> list[int]:
        """How many samples each dataset has served before this one."""
        stage = bisect_right(self._starts, sample) - 1
        return (self._served_before(stage) + self._in_stage(stage, sample, Blend.served)).tolist()

    def roughly_served(self, sample: int) -> list[int]:
        """The same within a few samples, and at once however far ahead it is."""
        ends = [min(end, sample) for end in (*self._starts[1:], sample)]
        stages = (self._in_stage(stage, end, Blend.roughly_served) for stage, end in enumerate(ends))
        return sum(stages, self._before[0]).tolist()

    def _served_before(self, stage: int) -> np.ndarray:
        if stage not in self._before:
            last = self._in_stage(stage - 1, self._starts[stage], Blend.served)
            self._before[stage] = self._served_before(stage - 1) + last
        return self._before[stage]

    def _in_stage(self, stage: int, end: int, served: Callable[[Blend, int], list[int]]) -> np.ndarray:
        counts = np.zeros_like(self._before[0])
        counts[self._datasets[stage]] = served(self._blends[stage], max(0, end - self._starts[stage]))
        return counts
