"""A sweep's folder: `sweep.json` says which config each run has, and `logs/NAME/sweep-status` how it last ended.

A name is never given to a second config, so a changed grid or config cannot resume another run's checkpoints.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field, ValidationError

from megatron_lite.checkpoint.lock import ProcessLock
from megatron_lite.config.stored import storable_config
from megatron_lite.monitoring.record_format import RECORD_FILE
from megatron_lite.monitoring.report.groups import differing_keys, dotted
from megatron_lite.sweep.grid import Point
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import redact_data

STATE_FILE, RESULTS_FILE, REPORT_FILE = "sweep.json", "results.csv", "report.html"
_STATUS_FILE = "sweep-status"
ENDED = ("finished", "stopped", "failed")


class RunFolders(NamedTuple):
    sweep: Path
    name: str

    @property
    def save(self) -> Path:
        return self.sweep / "checkpoints" / self.name

    @property
    def log_dir(self) -> Path:
        return self.sweep / "logs" / self.name

    @property
    def output(self) -> Path:
        return self.log_dir / "output.log"

    @property
    def status(self) -> str:
        """One of ENDED; `unfinished` while it runs and after a kill; `pending` before its first start."""
        try:
            return (self.log_dir / _STATUS_FILE).read_text().strip()
        except FileNotFoundError:
            return "unfinished" if (self.log_dir / RECORD_FILE).exists() else "pending"

    def set_status(self, status: str) -> None:
        write_text_atomically(self.log_dir / _STATUS_FILE, f"{status}\n")

    def reset_status(self) -> None:
        """Before a start. The worker of a killed sweep may just have finished the run, and that stands."""
        self.log_dir.mkdir(parents=True, exist_ok=True)
        if self.status != "finished":
            (self.log_dir / _STATUS_FILE).unlink(missing_ok=True)


class Entry(BaseModel):
    fingerprint: str
    config: dict[str, Any]
    """What the fingerprint was taken of, to say what has changed."""
    slurm_task: str | None = None
    """The latest that was submitted, as `JOB_INDEX`."""


class State(BaseModel):
    version: Literal[1]
    runs: dict[str, Entry] = Field(default_factory=dict)
    """Every run that the folder has had, by name."""
    grid: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """The runs of the latest command, by name, each with its variant and values."""

    def write(self, folder: Path) -> None:
        write_text_atomically(folder / STATE_FILE, self.model_dump_json(indent=1) + "\n")

    def adopt(self, folder: Path, points: list[Point]) -> dict[str, Point]:
        """Make `points` the grid. Each keeps the name that its config has had, or gets an unused one."""
        known = {entry.fingerprint: name for name, entry in self.runs.items()}
        named = {}
        for point in points:
            if (name := known.get(point.fingerprint)) is None:
                name = self._unused_name(folder, point.name)
                self.runs[name] = Entry(fingerprint=point.fingerprint, config=storable_config(point.trained_config))
                self._point_out_change(name, point)
            named[name] = point
        if dropped := [name for name in self.grid if name not in named]:
            kept = len(self.runs) - len(named)
            notice(f"{kept} earlier run(s), such as {dropped[0]}, are kept but are not in these results")
        self.grid = {name: redact_data(point.settings) for name, point in named.items()}
        return named

    def _unused_name(self, folder: Path, wanted: str) -> str:
        taken = {name.lower() for name in self.runs}  # some file systems ignore case
        runs = (RunFolders(folder, wanted if number == 1 else f"{wanted}_v{number}") for number in count(1))
        return next(r.name for r in runs if r.name.lower() not in taken and not (r.save.exists() or r.log_dir.exists()))

    def _point_out_change(self, name: str, point: Point) -> None:
        earlier = next((other for other, settings in self.grid.items() if settings == point.settings), point.name)
        if earlier != name and earlier in self.runs:
            keys = differing_keys([dict(dotted(self.runs[each].config)) for each in (earlier, name)])
            notice(
                f"the config has changed in {', '.join(keys) or 'a hidden value'}, so new runs start, under new names"
            )


def is_sweep(folder: Path) -> bool:
    return os.path.isfile(folder / STATE_FILE)


def read_state(folder: Path) -> State:
    path = folder / STATE_FILE
    try:
        return State.model_validate_json(path.read_bytes())
    except OSError as error:
        raise UserError(f"{path} cannot be read ({error.strerror}).") from None
    except ValidationError as error:
        is_newer = error.errors()[0]["loc"] == ("version",) and error.errors()[0]["type"] != "missing"
        problem = "is from a newer release. Upgrade" if is_newer else "is damaged. Restore it"
        raise UserError(f"{path} {problem}, or give the sweep another folder.") from None


@contextmanager
def locked_state(folder: Path) -> Iterator[State]:
    """Only one command at a time starts a sweep's runs."""
    if not is_sweep(folder) and (foreign := [n for n in (RESULTS_FILE, REPORT_FILE) if os.path.exists(folder / n)]):
        raise UserError(f"--output {folder} is not a sweep's, and its {foreign[0]} would be lost. Choose another.")
    lock = ProcessLock(folder / ".lock")
    with ExitStack() as stack:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            if not lock.acquire():
                raise UserError(f"another sweep ({lock.holder()}) is using {folder}. Wait for it, or end it.")
        except OSError as error:
            raise UserError(f"--output {folder} cannot be written ({error.strerror}). Choose another.") from None
        stack.callback(lock.release)
        yield read_state(folder) if is_sweep(folder) else State(version=1)
