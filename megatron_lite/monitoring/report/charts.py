"""The curves of each logged metric, as plain data for `drawing` to plot."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, Literal, NamedTuple

import numpy as np

from megatron_lite.monitoring.record_format import Event
from megatron_lite.monitoring.report.groups import RunGroup, as_text
from megatron_lite.monitoring.report.progress import X_AXES, progress_at
from megatron_lite.monitoring.report.runs import Run, Series
from megatron_lite.monitoring.report.styles import Style
from megatron_lite.utils.errors import UserError

FEW_GROUPS = 4
TITLES = {
    "train/lm_loss": "Training loss",
    "validation/lm_loss": "Validation loss",
    "validation_ema/lm_loss": "Validation loss of the running average",
    "train/learning_rate": "Learning rate",
    "train/grad_norm": "Gradient norm",
    "runtime/tokens_per_sec": "Tokens per second",
    "runtime/peak_memory_bytes": "Peak memory, bytes",
}
_ROUTINE_EVENTS = ("started", "finished", "schedule_phase", "checkpoint_")
_LAYER_NUMBER = re.compile(r"(?<=blocks\.)\d+(?=\.)")


class Line(NamedTuple):
    label: str
    style: Style
    x: np.ndarray
    y: np.ndarray
    low: np.ndarray
    high: np.ndarray
    kind: Literal["curve", "points", "joined points", "fit"] = "curve"
    is_branch: bool = False


class Mark(NamedTuple):
    x: float
    text: str
    colour: str


@dataclass
class Chart:
    name: str
    """Its metric, or what stands for that in file names."""
    title: str
    x_label: str
    lines: list[Line]
    log_x: bool = False
    x_ticks: dict[float, str] = field(default_factory=dict)
    marks: list[Mark] = field(default_factory=list)
    caption: str = ""
    log_y: bool = False

    @property
    def is_curves(self) -> bool:
        return self.lines[0].kind == "curve"

    def rows(self) -> list[dict[str, Any]]:
        return [
            {"series": line.label, "x": self.x_ticks.get(x, x), "y": y, "low": low, "high": high}
            for line in self.lines
            for x, y, low, high in zip(*(each.tolist() for each in line[2:6]), strict=True)
        ]


def metric_charts(groups: list[RunGroup], metrics: list[str], axis: str) -> list[Chart]:
    """One for each metric, except that the same parameter of every layer shares one."""
    by_pattern: dict[str, list[str]] = defaultdict(list)
    for metric in metrics:
        by_pattern[_LAYER_NUMBER.sub("N", metric)].append(metric)
    most_points = 400 if len(groups) <= FEW_GROUPS else 100
    charts = []
    for pattern, names in by_pattern.items():
        lines = [
            line if len(names) == 1 else line._replace(label=f"{line.label}: {name}")
            for group in groups
            for name in names
            if (line := _curve(group, name, axis, most_points))
        ]
        marks = _marks(groups, axis) if pattern in ("train/lm_loss", "train/loss") else []
        name = pattern if len(names) > 1 else names[0]
        charts += [Chart(name, TITLES.get(name, name), X_AXES[axis], lines, marks=marks)] if lines else []
    return charts


def particulars(event: Event) -> str:
    return ", ".join(f"{key}: {as_text(each)}" for key, each in (event.model_extra or {}).items() if each is not None)


def _curve(group: RunGroup, metric: str, axis: str, most_points: int) -> Line | None:
    """Long runs become means over equal spans of steps.

    The band holds the seeds. For a single run it holds each span's steps, so that no spike is lost.
    """
    runs = [run for run in group.runs if metric in run.metrics]
    series = [_from_fork(run, metric) for run in runs]
    steps = reduce(np.intersect1d, [each.steps[np.isfinite(each.values)] for each in series] or [np.empty(0)])
    if not len(steps):
        return None
    values = np.array([each.values[np.searchsorted(each.steps, steps)] for each in series])  # [seeds, steps]
    x = np.mean([_x(run, axis, steps) for run in runs], axis=0)
    is_branch = bool(steps[0] == runs[0].fork_step)
    starts = np.unique(
        np.r_[0, np.arange(is_branch, len(steps), -(-len(steps) // most_points))]
    )  # the fork stays exact
    counts = np.diff(starts, append=len(steps))
    means = np.add.reduceat(values, starts, axis=1) / counts
    if len(runs) > 1:
        low, high = means.min(axis=0), means.max(axis=0)
    else:
        low, high = np.minimum.reduceat(values[0], starts), np.maximum.reduceat(values[0], starts)
    x = np.add.reduceat(x, starts) / counts
    return Line(group.label, group.style, x, means.mean(axis=0), low, high, is_branch=is_branch)


def _from_fork(run: Run, metric: str) -> Series:
    """A branch begins with its parent's value at the fork."""
    own, before = run.metrics[metric], run.parent and run.parent.metrics.get(metric)
    if not before:
        return own
    at_fork = (before.steps == run.fork_step) & (before.steps < own.steps[0])
    return Series(np.r_[before.steps[at_fork], own.steps], np.r_[before.values[at_fork], own.values])


def _x(run: Run, axis: str, steps: np.ndarray) -> np.ndarray:
    if (x := progress_at(run, axis, steps)) is None:
        raise UserError(f"--x {axis}: the logs of {run.name} do not give that. Leave it out, or use --x steps.")
    return x


def _marks(groups: list[RunGroup], axis: str) -> list[Mark]:
    hidden = _ROUTINE_EVENTS if len(groups) > FEW_GROUPS else ()
    marks = []
    for group in groups:
        for run in group.runs:
            events = run.record.events if run.record else []
            events = [each for each in events if 0 < (each.step or 0) <= run.step and not each.event.startswith(hidden)]
            for x, event in zip(_x(run, axis, np.array([each.step for each in events])), events, strict=True):
                text = f"{run.name}, step {event.step:,}: {event.event} {particulars(event)}"
                marks.append(Mark(float(x), text, group.style.colour))
    return sorted(marks)
