"""Train a sweep's runs as the tasks of SLURM job arrays."""

import os
import shlex
import subprocess
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.launch.start.slurm import accounting_options
from megatron_lite.sweep.results import describe_ending
from megatron_lite.sweep.state import RunFolders, State
from megatron_lite.sweep.tasks import Task, worker_command, worker_input, worker_variables
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice, say

LONGEST_PAUSE_SECONDS = 60


def submit(folder: Path, state: State, tasks: Sequence[Task], jobs: int | None, options: Sequence[str]) -> None:
    """One array for each size of run, since its tasks get the same resources. A run that is queued stays as it is."""
    arrays: dict[tuple[str, ...], list[Task]] = defaultdict(list)
    queue = _queue()
    for task in tasks:
        if state.runs[task.folders.name].slurm_task not in queue and task.folders.status != "finished":
            arrays[_resources(task)].append(task)
            task.folders.reset_status()
    for resources, members in arrays.items():
        sbatch = [
            *("sbatch", "--parsable", f"--job-name={folder.resolve().name}"),
            f"--array=0-{len(members) - 1}{f'%{jobs}' if jobs else ''}",
            f"--output={str(folder.resolve()).replace('%', '%%')}/slurm.log",
            *("--open-mode=append", "--requeue", "--signal=B:USR1@300"),  # save and requeue before the time limit
            *resources,
            *options,
        ]
        command = shlex.join(worker_command())
        script = f"#!/bin/sh\nexec {command} \"$SLURM_ARRAY_TASK_ID\" <<'END'\n{worker_input(members)}END\n"
        advice = "Give your cluster's options with --sbatch, and --set device=cpu if it has no GPUs"
        job = _call(sbatch, advice, script).split()[-1].partition(";")[0]
        for index, task in enumerate(members):
            state.runs[task.folders.name].slurm_task = f"{job}_{index}"
        state.write(folder)
        say(f"submitted {len(members)} run(s) as SLURM array {job}")


def wait(folder: Path, state: State) -> None:
    queue = _queue()
    waiting = {task: name for name in state.grid if (task := state.runs[name].slurm_task) and task in queue}
    count, began = len(waiting), time.monotonic()
    if waiting:
        arrays = " ".join(dict.fromkeys(task.partition("_")[0] for task in waiting))
        say(f"waiting for {count} run(s). Ctrl-C leaves them in the queue, and `scancel {arrays}` stops them")
    while waiting:
        time.sleep(min(LONGEST_PAUSE_SECONDS, 1 + (time.monotonic() - began) / 20))
        try:
            queue = _queue()
        except UserError as error:  # the controller may be restarting
            notice(f"{error} Still waiting")
        for task in [task for task in waiting if task not in queue]:
            ending = describe_ending(RunFolders(folder, waiting.pop(task)))
            say(f"[{count - len(waiting)}/{count}] {ending}")


def _resources(task: Task) -> tuple[str, ...]:
    launch, ranks = task.args.launch, task.world_size // task.nodes
    gpus = [] if launch.device == "cpu" else [f"--gpus-per-node={ranks}"]
    return (
        f"--nodes={task.nodes}",
        "--ntasks-per-node=1",
        f"--cpus-per-task={ranks}",
        *gpus,
        *accounting_options(launch),
    )


def _queue() -> set[str]:
    """This user's waiting and running array tasks."""
    return set(_call(["squeue", "--me", "--all", "--array", "--noheader", "--format=%i"], "Try again later").split())


def _call(command: list[str], advice: str, script: str = "") -> str:
    # A user's SQUEUE_STATES and the like would hide tasks.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    try:
        result = subprocess.run(
            command, input=script, env=environment | worker_variables(), capture_output=True, text=True, check=False
        )
    except FileNotFoundError:
        raise UserError(f"--slurm needs {command[0]}, which is not on PATH. Without it the runs train here.") from None
    if result.returncode:
        raise UserError(f"{command[0]} failed: {result.stderr.strip().rstrip('.')}. {advice}.")
    return result.stdout
