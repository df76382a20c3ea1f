"""Evaluate each saved checkpoint in a process or a SLURM job of its own, while training goes on.

A checkpoint that waits is held by hard links in `save/.evaluation`, so pruning cannot take it away. Each job leaves
its results in `log_dir/evaluation`, where the first rank finds them.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.folder import step_name, step_named, steps_in
from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.config import NeoXArgs
from megatron_lite.config.section import KeyProblem
from megatron_lite.inference.evaluate_checkpoint import write_order
from megatron_lite.inference.tasks import Results
from megatron_lite.monitoring.log_folder import EVALUATION_FOLDER
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.plugins.loading import for_other_processes, without_plugin
from megatron_lite.utils.notices import notice

_OF_THIS_RANK = ("RANK", "LOCAL_", "WORLD_SIZE", "MASTER_", "SLURM_", "CUDA_VISIBLE_DEVICES")
_SBATCH_SECONDS = 120
HELD_FOLDER = ".evaluation"


def results_file(args: NeoXArgs, step: int) -> Path:
    return Path(args.logging.log_dir, EVALUATION_FOLDER, f"{step_name(step)}.json")


def check_launcher(args: NeoXArgs) -> None:
    launcher = args.evaluation.eval_launcher
    with args.explaining():
        if launcher != "inline" and args.checkpoint.save is None:
            raise KeyProblem("it evaluates saved checkpoints; set save", "eval_launcher")
        if launcher != "inline" and (local := args.model.registered_types & {each.name for each in without_plugin()}):
            raise KeyProblem(
                f"the type '{min(local)}' is registered in this process alone; load it with load_plugin, or use inline",
                "eval_launcher",
            )
        if launcher == "slurm" and shutil.which("sbatch") is None:
            raise KeyProblem("sbatch is not on PATH; add it, or use process", "eval_launcher")


class TaskJobs:
    def __init__(self, args: NeoXArgs, first_step: int) -> None:
        self._args, self._save = args, Path(args.checkpoint.save or "")
        self._held = self._save / HELD_FOLDER
        self._being_saved: dict[int, int | None] = {}
        self._queue: list[int] = []
        self._running: tuple[int, subprocess.Popen[bytes]] | None = None
        self._awaited: set[int] = set()
        self._take_over(first_step)

    def expect(self, step: int) -> None:
        """`step` is about to be saved, perhaps in the background, and perhaps over an earlier one."""
        self._being_saved[step] = self._version(step)

    def poll(self) -> Iterator[tuple[int, Results]]:
        for step in [step for step, before in self._being_saved.items() if self._version(step) not in (before, None)]:
            del self._being_saved[step]
            with _surviving(step):
                self._hold(step)
                self._queue = [each for each in self._queue if each != step] + [step]
        if self._running is not None and (code := self._running[1].poll()) is not None:
            step, self._running = self._running[0], None
            if code:
                notice(f"the evaluation of step {step:,} failed; see {self._log(step)}. Training goes on")
        while self._queue and self._running is None:
            with _surviving(step := self._queue.pop(0)):
                self._start(step)
        for step in sorted(self._awaited):
            if (file := results_file(self._args, step)).exists():
                self._awaited.remove(step)
                with _surviving(step):
                    yield step, json.loads(file.read_bytes())

    def go_back_to(self, step: int) -> None:
        """The later checkpoints are abandoned, so their results must not count as those of the steps to come."""
        if self._running is not None and self._running[0] > step:
            self.close()
            self._running = None
        self._being_saved = {each: version for each, version in self._being_saved.items() if each <= step}
        self._queue = [each for each in self._queue if each <= step]
        self._awaited = {each for each in self._awaited if each <= step}
        for later, path in steps_in(self._held).items():
            if later > step:
                shutil.rmtree(path, ignore_errors=True)

    def wait(self, seconds: float) -> bool:
        """False if no process is left to wait for."""
        if self._running is not None:
            with suppress(subprocess.TimeoutExpired):
                self._running[1].wait(seconds)
        return self._running is not None

    def close(self) -> None:
        """What is cut short here stays held, and a resumed run takes it up."""
        if self._running is not None:
            self._running[1].kill()
            self._running[1].wait()

    def _take_over(self, first_step: int) -> None:
        """Pick up what an earlier attempt left unevaluated or unrecorded."""
        self.go_back_to(first_step)
        held = [step for step in steps_in(self._held) if step <= first_step]
        if self._args.evaluation.eval_launcher == "process":
            self._queue = list(held)
        if first_step:
            lines = read_metrics(Path(self._args.logging.log_dir, METRICS_FILE))
            recorded = {line["step"] for line in lines if any(name.startswith("eval/") for name in line)}
            done = results_file(self._args, 0).parent.glob("*.json")
            steps = {*held, *(step_named(file.stem) for file in done)} - recorded
            self._awaited = {step for step in steps if step is not None and step <= first_step}

    def _hold(self, step: int) -> None:
        results_file(self._args, step).parent.mkdir(parents=True, exist_ok=True)
        results_file(self._args, step).unlink(missing_ok=True)
        shutil.rmtree(self._held / step_name(step), ignore_errors=True)
        shutil.copytree(self._save / step_name(step), self._held / step_name(step), copy_function=_link_or_copy)

    def _start(self, step: int) -> None:
        config, folder = self._args.evaluation, (self._held / step_name(step)).resolve()
        write_order(folder, self._args, results_file(self._args, step))
        command = [sys.executable, "-P", "-m", "megatron_lite.inference.evaluate_checkpoint", str(folder)]
        command.append(json.dumps(for_other_processes()))  # not in the checkpoint's folder, which must name no code
        variables = {name: value for name, value in os.environ.items() if not name.startswith(_OF_THIS_RANK)}
        variables |= {name: value for name, value in os.environ.items() if name == "SLURM_CONF"}
        with self._log(step).open("wb") as log:
            streams: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log, "env": variables}
            if config.eval_launcher == "process":
                self._running = step, subprocess.Popen(command, **streams)
            else:
                output = str(self._log(step).resolve()).replace("%", "%%")
                options = [f"--job-name=eval-step{step}", f"--output={output}", *config.eval_sbatch_options]
                submit = ["sbatch", "--quiet", *options, f"--wrap={shlex.join(command)}"]
                if subprocess.run(submit, timeout=_SBATCH_SECONDS, **streams).returncode:
                    shutil.rmtree(folder, ignore_errors=True)
                    raise OSError(self._log(step).read_text(errors="replace").strip())
        self._awaited.add(step)

    def _version(self, step: int) -> int | None:
        try:
            return (self._save / step_name(step) / MANIFEST).stat().st_mtime_ns
        except OSError:
            return None

    def _log(self, step: int) -> Path:
        return results_file(self._args, step).with_suffix(".log")


@contextmanager
def _surviving(step: int) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, subprocess.TimeoutExpired) as error:
        notice(f"step {step:,} could not be evaluated ({error}). Training goes on")


def _link_or_copy(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # some cluster file systems have no hard links
        shutil.copy2(source, target)
