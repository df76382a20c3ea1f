"""`metrics.jsonl`: one line for each training step and each evaluation, however often the run was resumed."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from megatron_lite.utils.files import atomic_path, flush_to_disk

METRICS_FILE = "metrics.jsonl"
ABANDONED_FOLDER = "abandoned"
ABANDONED_FILE = f"{ABANDONED_FOLDER}/steps.jsonl"


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """The lines that are whole. A killed run may leave the last one cut off."""
    with path.open("rb") as file:
        yield from filter(None, map(_parse, file))


def _parse(line: bytes) -> dict[str, Any] | None:
    try:
        record = json.loads(line)
    except ValueError:
        return None
    return record if isinstance(record, dict) and isinstance(record.get("step"), int) else None


def is_training_step(metrics: Mapping[str, Any]) -> bool:
    """Or else an evaluation."""
    return any(name.startswith("train/") for name in metrics)


def json_safe(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


class MetricsFile:
    def __init__(self, folder: Path, step: int, repeats_tasks: bool) -> None:
        """`repeats_tasks` says whether the run scores `eval_tasks` again at the step that it goes on from."""
        self._written_once = ("train/",) if repeats_tasks else ("train/", "eval/")
        self._path, self._abandoned = folder / METRICS_FILE, folder / ABANDONED_FILE
        self._file = self._path.open("a", encoding="utf-8")
        self.rewind(step)

    def rewind(self, step: int) -> None:
        """Move aside what will be written again: all after `step`, and that step's evaluations."""
        self._file.close()
        try:
            with atomic_path(self._path) as scratch, scratch.open("wb") as kept, self._path.open("rb") as lines:
                later: list[bytes] = []
                for line in lines:
                    (kept.write if self._stays(_parse(line), step) else later.append)(line.rstrip() + b"\n")
                if later:
                    self._abandoned.parent.mkdir(exist_ok=True)
                    with self._abandoned.open("ab") as abandoned:
                        abandoned.writelines(later)
                    flush_to_disk(self._abandoned)
        finally:
            self._file = self._path.open("a", encoding="utf-8")

    def _stays(self, record: dict[str, Any] | None, step: int) -> bool:
        if record is None or record["step"] != step:
            return record is not None and record["step"] < step
        return any(name.startswith(self._written_once) for name in record)

    def abandoned_steps(self) -> int:
        """How many steps the run has logged and then given up, over all of its starts."""
        return sum(map(is_training_step, read_metrics(self._abandoned))) if self._abandoned.exists() else 0

    def write(self, step: int, metrics: dict[str, float]) -> None:
        self._file.write(json.dumps({"step": step} | {name: json_safe(each) for name, each in metrics.items()}) + "\n")
        self._file.flush()

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
