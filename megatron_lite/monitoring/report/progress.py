"""How far a run had come at a step, in steps, tokens, FLOPs or hours. A branch counts on from its parent."""

import numpy as np

from megatron_lite.monitoring.report.runs import Run, Series

X_AXES = {"steps": "step", "tokens": "tokens", "flops": "training FLOPs", "hours": "hours of training"}


def progress_at(run: Run, axis: str, steps: np.ndarray) -> np.ndarray | None:
    """None if the logs do not say."""
    if axis == "steps":
        return steps
    totals = {"hours": _hours, "flops": _flops, "tokens": _tokens}[axis](run)
    if totals is None:
        return None if steps.any() else steps
    return np.interp(steps, *totals)


def total(run: Run, axis: str) -> float | None:
    at_end = progress_at(run, axis, np.array([run.step])) if run.metrics else None
    return None if at_end is None else float(at_end[0])


def flops_per_token(run: Run) -> float | None:
    """Of the forward and the backward pass. Older records lack it, and their logged rate includes recomputation."""
    if run.record is None or not run.record.stages:
        return None
    *_, stage = run.record.stages.values()
    if isinstance(recorded := stage.model.get("flops_per_token"), int | float):
        return recorded
    rate, speed = run.final("runtime/flops_per_sec_per_gpu"), run.final("runtime/tokens_per_sec")
    return round(rate / speed * stage.hardware.get("ranks", 1)) if rate and speed else None


def _tokens(run: Run) -> Series | None:
    if logged := run.metrics.get("train/tokens"):
        steps, totals = logged
    elif (speed := run.metrics.get("runtime/tokens_per_sec")) and (time := run.metrics.get("runtime/iteration_time")):
        steps, per_step = speed.steps, np.round(speed.values * np.interp(speed.steps, *time))
        totals = per_step[0] * (steps[0] - 1) + np.nancumsum(per_step)
    else:
        return None
    before = _at_fork(run, "tokens") or totals[0] * (1 - 1 / max(1, steps[0]))
    return Series(np.r_[steps[0] - 1, steps], np.r_[before, totals])


def _flops(run: Run) -> Series | None:
    """Under a curriculum each step logs its own FLOPs per token."""
    if (tokens := _tokens(run)) is None or (usual := flops_per_token(run)) is None:
        return None
    logged = run.metrics.get("runtime/flops_per_token")
    own = dict(zip(*logged, strict=True)) if logged else {}
    added = np.diff(tokens.values) * [own.get(step, usual) for step in tokens.steps[1:]]
    return Series(tokens.steps, (_at_fork(run, "flops") or usual * tokens.values[0]) + np.r_[0, np.cumsum(added)])


def _hours(run: Run) -> Series | None:
    if (time := run.metrics.get("runtime/iteration_time")) is None:
        return None
    hours = _at_fork(run, "hours") + np.nancumsum(np.r_[0, time.values]) / 3600
    return Series(np.r_[time.steps[0] - 1, time.steps], hours)


def _at_fork(run: Run, axis: str) -> float:
    at_fork = progress_at(run.parent, axis, np.array([run.fork_step])) if run.parent else None
    return 0.0 if at_fork is None else float(at_fork[0])
