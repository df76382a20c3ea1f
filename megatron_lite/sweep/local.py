"""Train a sweep's runs on this machine, each on GPUs of its own."""

import os
import shutil
import signal
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from megatron_lite.launch.start import slurm
from megatron_lite.launch.start.local import count_gpus
from megatron_lite.launch.supervise.signals import STOP_SIGNALS, handling
from megatron_lite.sweep.grid import Point
from megatron_lite.sweep.results import describe_ending
from megatron_lite.sweep.state import ENDED
from megatron_lite.sweep.tasks import Task, worker_command, worker_input, worker_variables
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import say

_VISIBLE = "CUDA_VISIBLE_DEVICES"


class _Worker(NamedTuple):
    task: Task
    process: subprocess.Popen[bytes]
    gpus: list[str]


def local_gpus(points: Sequence[Point]) -> list[str]:
    """The GPUs to share out, by their names in CUDA_VISIBLE_DEVICES. Refuses a run that cannot start here."""
    on_gpus = [point for point in points if point.args.launch.device != "cpu"]
    gpus = []
    if on_gpus and (count := count_gpus(launch := on_gpus[0].args.launch)):
        visible = (os.environ | launch.env).get(_VISIBLE)
        gpus = visible.split(",")[:count] if visible else [str(index) for index in range(count)]
    for point in points:
        launch = point.args.launch
        if (launch.num_nodes or 1) > 1:
            raise UserError(f"the run {point.name} has num_nodes: {launch.num_nodes}. Add --slurm, or remove that key.")
        if launch.chosen_launcher == "slurm" and slurm.job_id() is None and shutil.which("sbatch"):
            raise UserError("the config asks for SLURM. Add --slurm, or to train here, --set launcher=null.")
        if (launch.device == "cuda" or (gpus and launch.device == "auto")) and point.world_size > len(gpus):
            raise UserError(
                f"the run {point.name} needs {point.world_size} GPU(s), and this machine has {len(gpus)}. "
                "Lower its world size, or add --slurm."
            )
    return gpus


def run_locally(tasks: Sequence[Task], gpus: list[str], jobs: int | None) -> signal.Signals | None:
    """A run starts as soon as enough GPUs are free. Returns the signal that stopped the sweep, if one did."""
    waiting, free = list(tasks), list(gpus)
    running: list[_Worker] = []
    received: list[signal.Signals] = []
    at_once = min(len(tasks), jobs or len(gpus) or 1)

    def pass_on(name: str) -> None:
        if not received:  # not through `say`, which this handler may have interrupted
            os.write(2, b"\nStopping: the runs save after this step. Press Ctrl-C again to leave without saving.\n")
        received.append(signal.Signals[name])
        for worker in running:
            worker.process.send_signal(received[-1])

    with handling(STOP_SIGNALS, pass_on):
        while running or (waiting and not received):
            for task in list(waiting):
                needed = task.world_size if gpus and task.args.launch.device != "cpu" else 0
                if len(running) < at_once and needed <= len(free) and not received:
                    waiting.remove(task)
                    running.append(_start(task, free[:needed], at_once))
                    del free[:needed]
                    if received:  # while it was starting
                        running[-1].process.send_signal(received[-1])
            time.sleep(0.1)
            for worker in [each for each in running if each.process.poll() is not None]:
                running.remove(worker)
                free = sorted(free + worker.gpus, key=gpus.index)
                _conclude(worker, was_stopped=bool(received))
                say(f"[{len(tasks) - len(waiting) - len(running)}/{len(tasks)}] {describe_ending(worker.task.folders)}")
    return received[0] if received else None


def _start(task: Task, gpus: list[str], at_once: int) -> _Worker:
    variables = worker_variables() | ({_VISIBLE: ",".join(gpus)} if gpus else {})
    if gpus and _VISIBLE in task.args.launch.env:
        task = task._replace(args=task.args.with_keys(env=task.args.launch.env | {_VISIBLE: variables[_VISIBLE]}))
    threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // (at_once * task.world_size)))}
    task.folders.reset_status()
    say(
        f"starting {task.folders.name}{' on GPU ' * bool(gpus)}{','.join(gpus)}; its output is in {task.folders.output}"
    )
    # In its own process group, so that Ctrl-C reaches it once, through us.
    environment = (threads if at_once > 1 else {}) | os.environ | variables
    process = subprocess.Popen(worker_command(), stdin=subprocess.PIPE, env=environment, process_group=0)
    assert process.stdin is not None
    with suppress(BrokenPipeError):
        process.stdin.write(worker_input([task]).encode())
        process.stdin.flush()
    return _Worker(task, process, gpus)


def _conclude(worker: _Worker, was_stopped: bool) -> None:
    assert worker.process.stdin is not None
    with suppress(BrokenPipeError):
        worker.process.stdin.close()
    folders = worker.task.folders
    if folders.status not in ENDED and not was_stopped:
        with folders.output.open("a") as output:
            print(f"error: the run's launcher ended with code {worker.process.returncode}", file=output)
        folders.set_status("failed")
