"""Read what a run has left in its log folder. The run may still be going."""

import json
import math
import os
import shlex
from collections import defaultdict
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from megatron_lite.config.stored import storable_config
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.monitoring.record_format import RECORD_FILE, Record
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import redact_data

Series = dict[int, float]
"""Finite values by step."""

_KEPT_METRICS = ("train/", "validation/", "test/", "runtime/tokens_per_sec", "runtime/peak_memory_bytes")


class Run(NamedTuple):
    name: str
    record: Record | None
    metrics: dict[str, Series]


def read_runs(folders: list[str]) -> list[Run]:
    paths = list(dict.fromkeys(Path(os.path.abspath(folder)) for folder in folders))
    shared = Path(os.path.commonpath([path.parent for path in paths]))  # left out of the names
    runs = []
    for path in paths:
        if not (path / METRICS_FILE).is_file():
            inner = [str(each.parent) for each in sorted(path.glob(f"*/{METRICS_FILE}"))]
            hint = f"Did you mean {shlex.join(inner[:3])}?" if inner else "Give the log_dir of a run."
            raise UserError(f"{path} holds no {METRICS_FILE}. {hint}")
        try:
            runs.append(Run(str(path.relative_to(shared)), _record(path / RECORD_FILE), _metrics(path / METRICS_FILE)))
        except OSError as error:
            raise UserError(f"{error.filename} cannot be read ({error.strerror}).") from None
    return runs


def _record(path: Path) -> Record | None:
    if not path.exists():
        notice(f"{path} is missing, so that run has only its curves")
        return None
    try:
        record = Record.model_validate(json.loads(path.read_bytes()))
        # Earlier releases stored the config as it was given, and the page is made to be passed on.
        return Record.model_validate(redact_data(record.model_dump()) | {"config": storable_config(record.config)})
    except ValidationError as error:
        field = ".".join(map(str, error.errors()[0]["loc"])) or "its form"
        problem = "it is from a newer release" if field == "version" else f"{field}: {error.errors()[0]['msg']}"
    except (ValueError, RecursionError) as error:
        problem = f"it is not JSON: {error}"
    raise UserError(f"{path} cannot be read ({problem}). Move it away to get the curves alone.")


def _metrics(path: Path) -> dict[str, Series]:
    metrics: dict[str, Series] = defaultdict(dict)
    with path.open("rb") as file:
        unread = sum(bool(line.strip()) for line in file)
    for line in read_metrics(path):
        shown = {name: value for name, value in line.items() if name.startswith(_KEPT_METRICS) and value is not None}
        if all(map(_is_number, [line["step"], *shown.values()])):
            unread -= 1
            for name, value in shown.items():
                metrics[name][line["step"]] = value
    if unread > 0 and not metrics:
        raise UserError(f"{path} holds no metrics. It should have a JSON object with a `step` on each line, in UTF-8.")
    if unread > 0:
        notice(f"{path}: {unread:,} damaged line{'s are' if unread > 1 else ' is'} left out")
    return {name: dict(sorted(series.items())) for name, series in metrics.items()}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e300 and math.isfinite(value)
