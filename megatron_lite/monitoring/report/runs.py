"""Read what a run has left in its log folder. The run may still be going."""

import json
import math
import os
import shlex
from array import array
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ValidationError

from megatron_lite.config.stored import storable_config
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.monitoring.record_format import RECORD_FILE, Record
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import redact_data


class Series(NamedTuple):
    steps: np.ndarray
    values: np.ndarray
    """NaN where the logged value was not finite."""


@dataclass(eq=False)
class Run:
    name: str
    record: Record | None = None
    metrics: dict[str, Series] = field(default_factory=dict)
    status: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    """In a sweep: its variant, and its value of each key of the grid."""
    parent: "Run | None" = None
    """Of a branch, if that run is in the report too."""

    @property
    def step(self) -> int:
        return max((int(series.steps[-1]) for series in self.metrics.values()), default=0)

    @property
    def fork_step(self) -> int | None:
        parent = self.record and self.record.parent
        return parent.step if parent and not parent.finetune else None

    def final(self, metric: str) -> float | None:
        value = float(self.metrics[metric].values[-1]) if metric in self.metrics else math.nan
        return None if math.isnan(value) else value


def read_runs(folders: list[str]) -> list[Run]:
    """Each is named by its path, less the part that all share."""
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    for path in paths:
        if not (path / METRICS_FILE).is_file():
            inner = [str(each.parent) for each in sorted(path.glob(f"*/{METRICS_FILE}"))]
            hint = f"Did you mean {shlex.join(inner[:3])}?" if inner else "Give a run's log_dir or a sweep's folder."
            raise UserError(f"{path} holds no {METRICS_FILE}. {hint}")
    shared = os.path.commonpath([path.parent for path in paths]) if paths else ""
    return [read_run(path, str(path.relative_to(shared))) for path in paths]


def read_run(folder: Path, name: str) -> Run:
    try:
        record = _record(folder / RECORD_FILE)
        return Run(name, record, _metrics(folder / METRICS_FILE), record.status if record else "")
    except OSError as error:
        raise UserError(f"{error.filename} cannot be read ({error.strerror}).") from None


def link_branches(runs: list[Run]) -> None:
    by_id = {run.record.run_id: run for run in runs if run.record}
    for run in runs:
        parent = by_id.get(run.record.parent.run_id or "") if run.record and run.record.parent else None
        if parent and run.fork_step and (parent.fork_step or 0) < run.fork_step:
            run.parent = parent


def _record(path: Path) -> Record | None:
    if not path.exists():
        notice(f"{path} is missing, so that run has only its curves")
        return None
    try:
        record = Record.model_validate(json.loads(path.read_bytes()))
        # Earlier releases stored the config as it was given, and the page is made to be passed on.
        return Record.model_validate(redact_data(record.model_dump()) | {"config": storable_config(record.config)})
    except ValidationError as error:
        name = ".".join(map(str, error.errors()[0]["loc"])) or "its form"
        problem = "it is from a newer release" if name == "version" else f"{name}: {error.errors()[0]['msg']}"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    raise UserError(f"{path} cannot be read ({problem}). Move it away to get the curves alone.")


def _metrics(path: Path) -> dict[str, Series]:
    pairs: dict[str, array[float]] = defaultdict(lambda: array("d"))  # step, value, step, value, ...
    with path.open("rb") as file:
        unread = sum(bool(line.strip()) for line in file)
    for line in read_metrics(path):
        if all(value is None or (type(value) in (int, float) and not abs(value) > 1e300) for value in line.values()):
            unread -= 1
            step = line.pop("step")
            for name, value in line.items():
                pairs[name].extend((step, math.nan if value is None else value))
    if unread > 0 and not pairs:
        raise UserError(f"{path} holds no metrics. It should have a JSON object with a `step` on each line, in UTF-8.")
    if unread > 0:
        notice(f"{path}: {unread:,} damaged line{'s are' if unread > 1 else ' is'} left out")
    metrics = {}
    for name, numbers in pairs.items():
        newest_first = np.frombuffer(numbers).reshape(-1, 2)[::-1]
        steps, newest = np.unique(newest_first[:, 0], return_index=True)
        metrics[name] = Series(steps, newest_first[newest, 1])
    return metrics
