"""Run jobs in processes of their own, each with a time limit. A failed job does not stop the others."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import psutil

ROOT = Path(__file__).resolve().parents[2]

Status = Literal["waiting", "passed", "failed", "timed out", "skipped"]
Variables = Callable[[Path], dict[str, str]]
"""More environment variables for a job, given its scratch folder."""


@dataclass(eq=False)
class Job:
    stage: str
    function: str
    arguments: dict[str, Any]
    subject: str = ""
    """A model or an operation."""
    variant: str = ""
    required: bool = True
    """Whether the command passes only if this job does."""
    status: Status = "waiting"
    reason: str | None = None
    seconds: float = 0.0
    result: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return ", ".join(filter(None, (self.stage, self.subject, self.variant)))


class Recorder(Protocol):
    def log(self, job: Job, output: str) -> None: ...
    def write(self, jobs: list[Job], seconds: float) -> None: ...


class Runner:
    def __init__(self, scratch: Path, recorder: Recorder) -> None:
        self._scratch, self._recorder, self._began = scratch, recorder, time.monotonic()
        self._jobs: list[Job] = []
        self._processes: dict[Job, tuple[subprocess.Popen[bytes], Path]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for job in self._jobs:
            if job.status == "waiting":
                self._end(job, "skipped", "the command was interrupted")

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self._began

    def add(self, jobs: list[Job]) -> list[Job]:
        """Returns those that are still to run."""
        self._jobs += jobs
        self._recorder.write(self._jobs, self.elapsed)
        return [job for job in jobs if job.status == "waiting"]

    def side_by_side(self, jobs: list[Job], slots: int, until: float, variables: Variables | None = None) -> None:
        waiting = list(jobs)
        running: dict[Job, float] = {}
        while (waiting or running) and self.elapsed < until:
            while waiting and len(running) < slots:
                self._start(job := waiting.pop(0), variables)
                running[job] = self._release(job)
            time.sleep(0.1)
            running = {job: began for job, began in running.items() if not self._has_ended(job, began, until)}
        for job, began in running.items():
            self._has_ended(job, began, until)
        for job in waiting:
            self._end(job, "skipped", "no time was left")

    def alone(self, jobs: list[Job], seconds_for: Callable[[Job], float]) -> None:
        """One at a time. Meanwhile the next one imports its libraries, which is often half of its time."""
        for index, job in enumerate(jobs):
            if (limit := seconds_for(job)) <= 0:
                self._end(job, "skipped", "no time was left")
                continue
            for each in jobs[index : index + 2]:
                if each not in self._processes:
                    self._start(each)
            began = self._release(job)
            while not self._has_ended(job, began, began + limit):
                time.sleep(0.1)

    def _start(self, job: Job, variables: Variables | None = None) -> None:
        folder = Path(tempfile.mkdtemp(dir=self._scratch))
        arguments = [job.function, json.dumps(job.arguments), folder / "result.json"]
        own = {"PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", "TMPDIR": str(self._scratch)}
        own |= variables(folder) if variables else {}
        with (folder / "log.txt").open("wb") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks.gpu.job", *map(str, arguments)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=subprocess.STDOUT,
                cwd=ROOT,
                env=os.environ | own,
            )
        self._processes[job] = process, folder

    def _release(self, job: Job) -> float:
        stdin = self._processes[job][0].stdin
        assert stdin is not None
        stdin.close()
        return self.elapsed

    def _has_ended(self, job: Job, began: float, until: float) -> bool:
        process, folder = self._processes[job]
        code, job.seconds = process.poll(), self.elapsed - began
        if code is None and self.elapsed < until:
            return False
        with suppress(OSError, ValueError):
            job.result = json.loads((folder / "result.json").read_text())
        problem = job.result.pop("problem", None)
        if code is None:
            self._end(job, "timed out", f"after {job.seconds:.0f} s")
        elif problem or code or not job.result:
            self._end(job, "failed", problem or f"its process ended with code {code} and {len(job.result)} results")
        else:
            self._end(job, "passed")
        return True

    def _end(self, job: Job, status: Status, reason: str | None = None) -> None:
        job.status, job.reason, output = status, reason, ""
        if job in self._processes:
            process, folder = self._processes.pop(job)
            _kill_with_descendants(process)
            output = (folder / "log.txt").read_text(errors="replace")
        self._recorder.log(job, output)
        self._recorder.write(self._jobs, self.elapsed)


def _kill_with_descendants(process: subprocess.Popen[bytes]) -> None:
    """Ranks have process groups of their own. They must have given the GPU back before the next job begins."""
    if process.poll() is None:
        descendants = psutil.Process(process.pid).children(recursive=True)
        process.kill()
        for each in descendants:
            with suppress(psutil.NoSuchProcess):
                each.kill()
        process.wait()
        psutil.wait_procs(descendants, timeout=2)
