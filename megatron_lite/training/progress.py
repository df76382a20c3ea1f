"""Convert between steps, samples and tokens in a run whose batch size or sequence length changes on the way."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import NamedTuple, Self

from megatron_lite.config.limits import STEPS
from megatron_lite.config.periods import Amount, Position, Unit, parse_period
from megatron_lite.config.schedule import BatchConfig, BatchSizes

_UNITS: tuple[Unit, ...] = ("steps", "samples", "tokens")


class StepSize(NamedTuple):
    """What each step trains on, once `after` steps are done."""

    after: int
    samples: int
    tokens: int
    dropped: int = 0
    """The tokens that a curriculum cuts from those samples."""

    @property
    def seq_length(self) -> int:
        return self.tokens // self.samples

    def of(self, unit: Unit) -> int:
        return {"steps": 1, "samples": self.samples, "tokens": self.tokens}[unit]


@dataclass(frozen=True)
class BatchHistory:
    """The size of every step, past and future. The first size extends to the left, and the last to the right."""

    sizes: tuple[StepSize, ...]

    @classmethod
    def constant(cls, sizes: BatchSizes) -> Self:
        return cls((StepSize(0, sizes.samples, sizes.tokens),))

    @property
    def is_constant(self) -> bool:
        return len(self.sizes) == 1

    def since(self, step: int) -> "BatchHistory":
        """As if the run had begun after `step`."""
        first = max(index for index, size in enumerate(self.sizes) if size.after <= step)
        return BatchHistory(tuple(size._replace(after=max(0, size.after - step)) for size in self.sizes[first:]))

    def amount(self, steps: float, unit: Unit) -> float:
        """How much the first `steps` steps train on."""
        index = max(0, bisect_right(self._totals["steps"], steps) - 1)
        return self._totals[unit][index] + max(0, steps - self.sizes[index].after) * self.sizes[index].of(unit)

    def between(self, done: int, last: int) -> list[tuple[int, StepSize]]:
        """The sizes of the steps after `done`, up to `last`, each with the number of its steps."""
        ends = [size.after for size in self.sizes[1:]] + [last]
        spans = ((min(end, last), max(size.after, done), size) for size, end in zip(self.sizes, ends, strict=True))
        return [(end - first, size._replace(after=first)) for end, first, size in spans if end > first]

    def as_read(self) -> "BatchHistory":
        """With the tokens that a curriculum drops counted too."""
        return BatchHistory(tuple(StepSize(*size[:2], size.tokens + size.dropped) for size in self.sizes))

    def steps_for(self, amount: Amount, start: float = 0) -> float:
        """The steps after `start` that train on `amount`. For a negative amount, minus the steps before `start`."""
        value, unit = amount
        if self.is_constant or unit == "steps":
            return value / self.sizes[0].of(unit)
        target = self.amount(start, unit) + value
        size = self.sizes[max(0, bisect_right(self._totals[unit], target) - 1)]
        steps = size.after + (target - self.amount(size.after, unit)) / size.of(unit) - start
        return round(steps, 9)  # so that a whole number stays one

    @cached_property
    def _totals(self) -> dict[Unit, list[int]]:
        """What is trained on before each size begins. A curriculum may have thousands."""
        spans = [(later.after - size.after, size) for size, later in pairwise(self.sizes)]
        return {unit: [0, *accumulate(steps * size.of(unit) for steps, size in spans)] for unit in _UNITS}


def scheduled_sizes(config: BatchConfig, sizes: BatchSizes, position: Position) -> Iterator[tuple[int, BatchSizes]]:
    """The number and the sizes of the step at `position`, and of each later one at which a schedule moves on."""

    def ahead(position: Position, size: StepSize, steps: int) -> Position:
        return {unit: position[unit] + steps * size.of(unit) for unit in _UNITS}

    while True:
        now, phase = config.scheduled(sizes, position), config.phase(position)
        yield position["steps"], now
        after = partial(ahead, position, StepSize(0, now.samples, now.tokens))
        steps = bisect_left(range(STEPS.most), True, key=lambda steps: config.phase(after(steps)) > phase)
        if steps == STEPS.most:
            return
        position = after(steps)


class Budget(NamedTuple):
    """The length of a run: its steps, and the unit in which the config gives it."""

    steps: int
    unit: Unit
    batches: BatchHistory

    def share(self, of_total: Callable[[float], float]) -> Amount:
        if self.batches.is_constant:
            return Amount(math.floor(of_total(self.steps)) * self.batches.sizes[0].of(self.unit), self.unit)
        return Amount(of_total(self.batches.amount(self.steps, self.unit)), self.unit)

    def resolve(self, period: int | str) -> Amount:
        value, unit = parse_period(period)
        return self.share(lambda total: value * total / 100) if unit == "%" else Amount(value, unit)


class Interval(NamedTuple):
    """Something that recurs, such as a validation.

    It is due at the multiples of the whole steps that fit into `every`. Once the batch has changed, or if it is
    scheduled to, an amount of samples or tokens is due at the steps that reach its multiples.
    """

    every: Amount
    batches: BatchHistory
    is_scheduled: bool = False

    def is_due(self, step: int) -> bool:
        if step <= self._last_regular_step:
            return step > 0 and step % self._regular_steps == 0
        return self._multiples(step) > self._multiples(step - 1)

    def count(self, steps: int) -> int:
        """How often it is due within the first `steps` steps."""
        regular = int(min(steps, self._last_regular_step))
        return regular // self._regular_steps + sum(
            min(count, self._multiples(size.after + count) - self._multiples(size.after))
            for count, size in self.batches.between(regular, steps)
        )

    def samples_before(self, step: int) -> int:
        """One global batch for each time that it was due before `step`."""
        spans = self.batches.between(0, step - 1)
        return sum((self.count(size.after + count) - self.count(size.after)) * size.samples for count, size in spans)

    @property
    def _regular_steps(self) -> int:
        return max(1, int(self.every.value // self.batches.sizes[0].of(self.every.unit)))

    @property
    def _last_regular_step(self) -> float:
        if self.every.unit == "steps":
            return math.inf
        if self.is_scheduled:
            return 0
        return math.inf if self.batches.is_constant else self.batches.sizes[1].after

    def _multiples(self, steps: int) -> int:
        return int(self.batches.amount(steps, self.every.unit) // max(1, self.every.value))
