"""Line charts as inline SVG."""

import math
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean
from typing import NamedTuple

from megatron_lite.monitoring.report.logs import Series
from megatron_lite.monitoring.report.markup import Markup, tag

WIDTH, HEIGHT = 440, 240
LEFT, RIGHT, TOP, BOTTOM = 52, 424, 14, 206
MOST_POINTS = 400
MOST_DOTS = 30


class Curve(NamedTuple):
    series: Series
    colour: str


class Mark(NamedTuple):
    step: int
    label: str
    colour: str


class Axis(NamedTuple):
    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def place(self, value: float) -> float:
        low, high, value = (math.log(each) if self.logarithmic else each for each in (self.low, self.high, value))
        return round(self.start + (value - low) / (high - low) * (self.end - self.start), 1)

    def ticks(self, finest: float = 0.0) -> list[float]:
        """About five round values."""
        if self.logarithmic:
            powers = range(math.ceil(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            return [10.0**power for power in powers[:: 1 + len(powers) // 6]]
        rough = max(finest, (self.high - self.low) / 6)
        power = 10.0 ** math.floor(math.log10(rough))
        gap = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
        return [gap * index for index in range(math.ceil(self.low / gap), math.floor(self.high / gap) + 1)]


def chart(title: str, curves: list[Curve], marks: list[Mark], last_step: int, from_zero: bool) -> Markup:
    values = [value for curve in curves for value in curve.series.values()]
    x, y = Axis(0, max(1, last_step), LEFT, RIGHT), _value_axis(min(values), max(values), from_zero)
    parts = [*_grid(x, y), *_marks(marks, x), *(part for curve in curves for part in _curve(curve, x, y))]
    picture = tag("svg", *parts, viewBox=f"0 0 {WIDTH} {HEIGHT}", role="img", aria_label=title)
    return tag("figure", tag("figcaption", title, " (log scale)" * y.logarithmic), picture)


def _value_axis(low: float, high: float, from_zero: bool) -> Axis:
    if not from_zero and 0 < low < high / 100:  # one spike would flatten all the rest
        return Axis(low / 1.2, high * 1.2, BOTTOM, TOP, logarithmic=True)
    margin = max(0.05 * (high - low * (not from_zero)), 1e-3 * abs(high)) or 1.0
    return Axis(min(0, low) if from_zero else low - margin, high + margin, BOTTOM, TOP)


def _grid(x: Axis, y: Axis) -> Iterator[Markup]:
    for value in y.ticks():
        yield tag("line", x1=LEFT, x2=RIGHT, y1=y.place(value), y2=y.place(value), class_="grid")
        yield tag("text", _short(value), x=LEFT - 6, y=y.place(value) + 4, text_anchor="end")
    for step in x.ticks(finest=1):
        yield tag("text", _short(step), x=x.place(step), y=BOTTOM + 16, text_anchor="middle")
    yield tag("line", x1=LEFT, x2=RIGHT, y1=BOTTOM, y2=BOTTOM, class_="axis")
    yield tag("text", "step", x=(LEFT + RIGHT) / 2, y=HEIGHT - 3, text_anchor="middle")


def _marks(marks: list[Mark], x: Axis) -> Iterator[Markup]:
    """Marks that would cover each other are drawn as one."""
    for _, near in groupby(sorted(marks), key=lambda mark: x.place(mark.step) // 4):
        first, *others = near
        labels = [mark.label for mark in [first, *others][:8]] + [f"and {len(others) - 7} more"] * (len(others) > 7)
        at = x.place(first.step)
        line = tag("line", x1=at, x2=at, y1=TOP, y2=BOTTOM, stroke=first.colour)
        handle = tag("path", d=f"M{at} {TOP}l-4 -8h8z", fill=first.colour)
        yield tag("g", tag("title", "\n".join(labels)), line, handle, class_="event")


def _curve(curve: Curve, x: Axis, y: Axis) -> Iterator[Markup]:
    """A long series is drawn as the means of runs of steps, over a band of their extremes, so no spike is lost."""
    steps, values = list(curve.series), list(curve.series.values())
    size = math.ceil(len(steps) / MOST_POINTS) or 1
    runs = [(x.place(fmean(steps[at : at + size])), values[at : at + size]) for at in range(0, len(steps), size)]
    if size > 1:
        outline = [(at, max(run)) for at, run in runs] + [(at, min(run)) for at, run in reversed(runs)]
        points = " ".join(f"{at},{y.place(value)}" for at, value in outline)
        yield tag("polygon", points=points, fill=curve.colour, stroke=curve.colour, class_="band")
    yield tag("polyline", points=" ".join(f"{at},{y.place(fmean(run))}" for at, run in runs), stroke=curve.colour)
    for step, value in curve.series.items() if len(steps) <= MOST_DOTS else ():
        label = tag("title", f"step {step:,}: {value:.5g}")
        yield tag("circle", label, cx=x.place(step), cy=y.place(value), r=2.5, fill=curve.colour)


def _short(value: float) -> str:
    for suffix, size in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if size <= abs(value) < 1e12:
            return f"{value / size:.5g}{suffix}"
    return f"{value:.5g}".replace("e-0", "e-")
