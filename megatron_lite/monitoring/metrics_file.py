"""`metrics.jsonl`: one line for each training step and each evaluation, however often the run was resumed."""

import json
import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_lite.files import atomic_path

METRICS_FILE = "metrics.jsonl"


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that are whole. A killed run may leave the last one cut off."""
    with path.open("rb") as file:
        for line in file:
            try:
                record = json.loads(line)
            except ValueError:
                continue
            if isinstance(record, dict) and isinstance(record.get("step"), int):
                yield record


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    name = METRICS_FILE

    def __init__(self, folder: Path, step: int) -> None:
        self._path = folder / METRICS_FILE
        self._file = self._path.open("a", encoding="utf-8")
        self.rewind(step)

    def rewind(self, step: int) -> None:
        """Drop what will be written again: all after `step`, and that step's evaluations."""
        self._file.close()
        with atomic_path(self._path) as scratch, scratch.open("w", encoding="utf-8") as kept:
            for record in read_metrics(self._path):
                if record["step"] < step or (record["step"] == step and "train/lm_loss" in record):
                    kept.write(json.dumps(record) + "\n")
        self._file = self._path.open("a", encoding="utf-8")

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step} | {name: json_safe(each) for name, each in metrics.items()}) + "\n")
        self._file.flush()

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
