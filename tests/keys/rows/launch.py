"""Where ranks run, and what ends or restarts them. All of it happens in a made-up SLURM job of one task."""

import json
import os
import re
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist

from megatron_lite.launch import launch
from megatron_lite.launch.identity import Identity
from megatron_lite.launch.process_group import join_group
from megatron_lite.launch.start.children import Children
from megatron_lite.launch.start.placement import Command
from megatron_lite.launch.supervise.channel import ADDRESS_VARIABLE
from megatron_lite.utils.errors import UserError
from tests.keys.table import Observation, row, rows
from tests.keys.workspace import config
from tests.launch.stand_in import reporting_visible_gpus

PROGRAM = "tests.launch.stand_in:train"
JOB = {
    "SLURM_JOB_ID": "7",
    "SLURM_JOB_NODELIST": "127.0.0.1",
    "SLURM_JOB_CPUS_PER_NODE": "2",
    "SLURM_TASKS_PER_NODE": "1",
}
_LOGGING_SCRIPT = """#!/bin/sh
echo "${0##*/} $*" >> calls
case ${0##*/} in scontrol) echo JobState=RUNNING BatchFlag=1;; esac
"""


@contextmanager
def cluster_programs():
    """They only note how they were called, in the file `calls`."""
    Path("bin").mkdir()
    Path("calls").touch()
    for name in ("srun", "scontrol", "sbatch", "pdsh", "mpirun"):
        Path("bin", name).write_text(_LOGGING_SCRIPT)
        Path("bin", name).chmod(0o755)
    outer = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "MASTER_", "DLTS_"))}
    with patch.dict(os.environ, outer | JOB | {"PATH": f"{Path('bin').resolve()}:{os.environ['PATH']}"}, clear=True):
        yield Path("calls").resolve()


def commands(keys):
    """What the launcher runs. Each command that would start ranks fails instead."""
    seen, start = [], Children.start

    def note(children, command):
        variables = {name: value for name, value in command.variables.items() if name != ADDRESS_VARIABLE}
        seen.append(re.sub(rf"{ADDRESS_VARIABLE}=\S+", "", f"{' '.join(command.arguments)} {variables}"))
        start(children, Command(command.name, [shutil.which("false")]))

    with cluster_programs() as calls, patch.object(Children, "start", note):
        try:
            assert launch(lambda: config({"device": "cpu", "master_port": 29400} | keys), None, PROGRAM) == 1
        except UserError as error:
            assert "global_num_gpus" in str(error)
    return [each.replace(os.getcwd(), "") for each in seen] + calls.read_text().splitlines()


class Ended(NamedTuple):
    exit_code: int
    calls: str
    stopped_by: str | None


def ended(keys):
    """A real rank, which takes its time at the end."""
    keys = {"device": "cpu", "train_iters": 50, "save": "saved", "env": {"SAVE_SECONDS": "3"}} | keys
    with cluster_programs() as calls:
        exit_code = launch(lambda: config(keys), 1, PROGRAM)
    reason = None
    with suppress(FileNotFoundError):
        reason = json.loads(Path("logs/run/outcome0.json").read_text())[1]
    return Ended(exit_code, calls.read_text(), reason)


def joined_beside_gpus(keys):
    """The rank's device, and the backend that its process group is made with."""
    with (
        reporting_visible_gpus(),
        patch.object(torch.cuda, "set_device"),
        patch.object(dist, "init_process_group") as init,
    ):
        device = join_group(config(keys).launch, Identity(0, 1, 0, 1), dist.HashStore())
    return device.type, init.call_args.args[0]


COMMANDS = Observation(commands)
JOINED = Observation(joined_beside_gpus)
HOSTS = {"hostfile": "../two-hosts", "save": "saved"}
TIMED = {"exit_duration_in_mins": 0.001}

ROWS = [
    *rows(
        COMMANDS,
        {
            "hostfile": "../one-host",
            "launcher": "openmpi",
            "launcher_args": "-f8",
            "deepspeed_slurm": True,
            "deepspeed_mpi": True,
            "include": "127.0.0.1@127.0.0.2:1",
            "exclude": "127.0.0.2:0",
            "num_nodes": 1,
            "num_gpus": 1,
            "global_num_gpus": 8,
            "no_ssh_check": True,
            "master_addr": "127.0.0.3",
            "master_port": 29401,
            "env": {"PYTHONHASHSEED": "1"},
            "max_restarts": 1,
        },
        HOSTS | {"train_batch_size": 12},
    ),
    row("force_multi", True, COMMANDS, {"hostfile": "../one-host"}),
    *rows(COMMANDS, {"account": "lab", "comment": "trial"}, {"launcher": "slurm"}),
    row("device", "cpu", JOINED, becomes=("cpu", "gloo")),
    row("distributed_backend", "gloo", JOINED, becomes=("cuda", "gloo")),
    row("exit_duration_in_mins", 0.001, Observation(ended, lambda run: run.stopped_by), wide=True),
    row("requeue", False, Observation(ended, lambda run: "scontrol requeue" in run.calls), TIMED, wide=True),
    row("watchdog_timeout", 1, Observation(ended, lambda run: run.exit_code), becomes=1, wide=True),
]
