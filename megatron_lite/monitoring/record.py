"""`run.json`: what a run is and what has happened to it, kept current and carried over every resume."""

import json
import os
import platform
import time
from importlib.metadata import version
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite import __version__
from megatron_lite.files import write_text_atomically
from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.monitoring.metrics_file import METRICS_FILE, json_safe
from megatron_lite.notices import notice, notices_so_far

RECORD_FILE = "run.json"
RECORD_VERSION = 1


class RunRecord:
    def __init__(self, folder: Path, facts: RunFacts, device: torch.device) -> None:
        self._path = folder / RECORD_FILE
        earlier = _read(self._path)
        if earlier.get("run_id") != facts.run_id:
            _set_aside(folder, keep_metrics=facts.step > 0 and not earlier)
            earlier = {}
        self._earlier_notes = earlier.get("notes", [])
        self._data: dict[str, Any] = {
            "version": RECORD_VERSION,
            "run_id": facts.run_id,
            "status": "running",
            "step": facts.step,
            "total_steps": facts.total_steps,
            "resume_count": earlier.get("resume_count", -1) + 1,
            "parameters": facts.parameters,
            "summary": facts.summary,
            "hardware": {
                "device": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
                "ranks": dist.get_world_size(),
            },
            "versions": {"megatron-lite": __version__, "python": platform.python_version()}
            | {package: version(package) for package in ("torch", "deepspeed")},
            "dataset": facts.dataset,
            "config": facts.args.resolved(),
            "events": earlier.get("events", []),
        }
        self.add_event("resumed" if facts.step else "started", step=facts.step)

    def add_event(self, event: str, **details: Any) -> None:
        entry = {"event": event, "time": time.time()} | {key: json_safe(value) for key, value in details.items()}
        self._data["events"].append(entry)

    def write(self, **changes: Any) -> None:
        self._data |= changes | {"notes": list(dict.fromkeys([*self._earlier_notes, *notices_so_far()]))}
        write_text_atomically(self._path, json.dumps(self._data, indent=1) + "\n")


def _read(path: Path) -> dict[str, Any]:
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return record if isinstance(record, dict) else {}


def _set_aside(folder: Path, keep_metrics: bool) -> None:
    """Move another run's files out of the way. Nothing is overwritten."""
    names = [RECORD_FILE] if keep_metrics else [METRICS_FILE, RECORD_FILE]
    if present := [name for name in names if (folder / name).exists()]:
        shelf = next(place for number in count(1) if not (place := folder / f"earlier-{number}").exists())
        shelf.mkdir()
        for name in present:
            os.replace(folder / name, shelf / name)
        notice(f"{folder} held the logs of another run, which are now in {shelf}")
