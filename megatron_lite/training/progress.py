"""Convert between steps, samples and tokens in a run whose batch size or sequence length has changed on the way."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

from megatron_lite.config.schedule import Amount, BatchSizes, Unit, parse_period


class StepSize(NamedTuple):
    """What each step trains on, once `after` steps are done."""

    after: int
    samples: int
    tokens: int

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
        ends = [size.after for size in self.sizes[1:]] + [math.inf]
        return sum(
            max(0, min(steps, end) - size.after) * size.of(unit) for size, end in zip(self.sizes, ends, strict=True)
        )

    def steps_for(self, amount: Amount, start: float = 0) -> float:
        """The steps after `start` that train on `amount`. For a negative amount, minus the steps before `start`."""
        value, unit = amount
        if self.is_constant or unit == "steps":
            return value / self.sizes[0].of(unit)
        target = self.amount(start, unit) + value
        size = next((size for size in reversed(self.sizes) if self.amount(size.after, unit) <= target), self.sizes[0])
        steps = size.after + (target - self.amount(size.after, unit)) / size.of(unit) - start
        return round(steps, 9)  # so that a whole number stays one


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

    It is due at the multiples of the whole steps that fit into `every`. Once the batch has changed, an amount of
    samples or tokens is due at the steps that reach its multiples.
    """

    every: Amount
    batches: BatchHistory

    def is_due(self, step: int) -> bool:
        return step > 0 and self.count(step) > self.count(step - 1)

    def count(self, steps: int) -> int:
        """How often it is due within the first `steps` steps."""
        (value, unit), sizes = self.every, self.batches.sizes
        sizes = sizes[:1] if unit == "steps" else sizes
        ends = [min(steps, size.after) for size in sizes[1:]] + [steps]
        count = ends[0] // max(1, int(value // sizes[0].of(unit)))
        for size, end in zip(sizes[1:], ends[1:], strict=True):
            if end > size.after:
                first, last = (self.batches.amount(step, unit) // max(1, value) for step in (size.after, end))
                count += min(end - size.after, int(last - first))
        return count

    def samples_before(self, step: int) -> int:
        """One global batch for each time that it was due before `step`."""
        sizes, last = self.batches.sizes, max(0, step - 1)
        counts = [self.count(min(size.after, last)) for size in sizes] + [self.count(last)]
        return sum((counts[index + 1] - counts[index]) * size.samples for index, size in enumerate(sizes))
