"""Ranks on the hosts of a hostfile, through DeepSpeed's pdsh and Open MPI runners."""

import base64
import json
import logging
import os
import shlex
import shutil
import subprocess
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from typing import Any

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network
from megatron_lite.launch.start.hostfile import Slots
from megatron_lite.launch.start.placement import RANK_MODULE, Command, Placement
from megatron_lite.utils.errors import UserError


def place_on_hosts(config: LaunchConfig, slots: Slots) -> Placement:
    use_mpi = config.chosen_launcher == "openmpi"
    program, package = ("mpirun", "openmpi-bin") if use_mpi else ("pdsh", "pdsh")
    if shutil.which(program) is None:
        raise UserError(f"the hostfile needs {program}, which is not on PATH. Install it (on Debian: {package})")
    first_host = next(iter(slots))
    if not use_mpi and not config.no_ssh_check:
        _check_ssh(first_host)
    meeting = network.meeting_point(config, first_host, network.DEFAULT_PORT)
    build = _mpirun if use_mpi else _pdsh
    return Placement(
        sum(map(len, slots.values())),
        network.address_seen_from([*slots, meeting["MASTER_ADDR"]]),
        lambda variables: build(config, slots, variables | meeting),
        starter="openmpi" if use_mpi else "pdsh",
        inherits_environment=False,
        is_cluster_job=len(slots) > 1,
    )


def _pdsh(config: LaunchConfig, slots: Slots, variables: dict[str, str]) -> list[Command]:
    """One pdsh for each host: a single one would not tell us that a host has failed until all had ended."""

    def as_text(value: str) -> str:  # pdsh expands %, and hands its arguments to the remote shell as one line
        return shlex.quote(value).replace("%", "%%")

    arguments = _runner_arguments(
        ["-N", *config.launcher_args],  # no host name before each line
        master_addr=as_text(variables["MASTER_ADDR"]),
        master_port=variables["MASTER_PORT"],
    )
    runner = _runners().PDSHRunner(arguments, base64.urlsafe_b64encode(json.dumps(slots).encode()).decode())
    if config.device == "cpu":  # or DeepSpeed's program on each host warns that it finds no GPU
        variables = variables | {"DS_ACCELERATOR": "cpu"}
    runner.exports = {name: as_text(value) for name, value in variables.items()}  # add_export leaves $(...) live
    commands = []
    for index, host in enumerate(slots):
        words, _, environment = runner.get_cmd({}, {host: slots[host]})
        mended = {
            f"cd {os.getcwd()};": f"cd {as_text(os.getcwd())} &&",  # the runner quotes neither path
            sys.executable: as_text(sys.executable),
            "--node_rank=%n": f"--node_rank={index} --quiet",
        }
        commands.append(Command(f"pdsh to {host}", [mended.get(word, word) for word in words], environment))
    return commands


def _mpirun(config: LaunchConfig, slots: Slots, variables: dict[str, str]) -> list[Command]:
    if partial := [host for host, numbers in slots.items() if numbers != list(range(len(numbers)))]:
        raise UserError(f"openmpi cannot skip slots, as include or exclude asks on {partial[0]}. Use launcher: pdsh")
    # mpirun would tie each rank to one core, and its threads with it.
    binding = [] if any(argument.endswith("-bind-to") for argument in config.launcher_args) else ["--bind-to", "none"]
    counts = {host: len(numbers) for host, numbers in slots.items()}
    runner = _runners().OpenMPIRunner(_runner_arguments([*binding, *config.launcher_args]), None, counts)
    runner.exports = variables
    command = runner.get_cmd({}, slots)
    # The selected hosts, since mpirun would use the whole file and reads fewer spellings of it.
    at = command.index("-hostfile")
    command[at : at + 2] = ["--host", ",".join(f"{host}:{count}" for host, count in counts.items())]
    return [Command("mpirun", command)]


def _runner_arguments(launcher_args: list[str], **more: str) -> Namespace:
    """What DeepSpeed's own command line would have given the runner. Hosts and slots are already selected."""
    program = {"user_script": RANK_MODULE, "user_args": [], "module": True, "no_python": False, "no_local_rank": True}
    selection = {"hostfile": "", "include": "", "exclude": "", "num_nodes": -1, "num_gpus": -1}
    unused = dict.fromkeys(("ssh_port", "venv_script", "save_pid", "enable_each_rank_log"))
    return Namespace(launcher_args=shlex.join(launcher_args), **program, **selection, **unused, **more)


def _runners() -> Any:
    logging.disable(logging.WARNING)  # importing DeepSpeed logs its guess at this machine's accelerator
    try:
        with redirect_stdout(sys.stderr):
            from deepspeed.launcher import multinode_runner
    finally:
        logging.disable(logging.NOTSET)
    multinode_runner.logger.setLevel(logging.WARNING)
    return multinode_runner


def _check_ssh(host: str) -> None:
    """Through pdsh, so that its own ssh options apply."""
    options = f"{os.environ.get('PDSH_SSH_ARGS_APPEND', '')} -o BatchMode=yes -o ConnectTimeout=20".strip()
    result = subprocess.run(
        ["pdsh", "-S", "-R", "ssh", "-w", host, "true"],
        env=os.environ | {"PDSH_SSH_ARGS_APPEND": options},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if result.returncode:
        raise UserError(
            f"ssh cannot reach {host} without a password. Set up a key, or skip this test with no_ssh_check: true\n"
            + result.stderr.strip()
        )
