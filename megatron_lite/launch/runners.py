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
from pathlib import Path
from typing import Any

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.errors import UserError
from megatron_lite.launch import network
from megatron_lite.launch.hostfile import Slots
from megatron_lite.launch.placement import RANK_MODULE, Command, Placement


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
        network.address_seen_from(list(slots)),
        lambda variables: [build(config, slots, variables | meeting)],
        inherits_environment=False,
        is_cluster_job=len(slots) > 1,
    )


def _pdsh(config: LaunchConfig, slots: Slots, variables: dict[str, str]) -> Command:
    """pdsh joins its arguments into a line for the remote shell, after expanding % in them."""

    def as_text(value: str) -> str:
        return shlex.quote(value).replace("%", "%%")

    arguments = _runner_arguments(
        ["-N", "-k", *config.launcher_args],  # no host name before each line; give up when one host fails
        master_addr=as_text(variables["MASTER_ADDR"]),
        master_port=variables["MASTER_PORT"],
    )
    runner = _runners().PDSHRunner(arguments, base64.urlsafe_b64encode(json.dumps(slots).encode()).decode())
    runner.exports = {name: as_text(value) for name, value in variables.items()}  # add_export leaves $(...) live
    command, _, environment = runner.get_cmd({}, slots)
    mended = {  # the runner quotes neither path
        f"cd {os.getcwd()};": [f"cd {as_text(os.getcwd())} &&"],
        sys.executable: [as_text(sys.executable)],
        "--module": ["--module", "--quiet"],
    }
    return Command("pdsh", [word for item in command for word in mended.get(item, [item])], environment)


def _mpirun(config: LaunchConfig, slots: Slots, variables: dict[str, str]) -> Command:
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
    return Command("mpirun", command)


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


def read_deepspeed_env() -> dict[str, str]:
    """The NAME=VALUE lines of `.deepspeed_env`, from the home folder and then the working folder."""
    variables = {}
    for path in (Path.home() / ".deepspeed_env", Path(".deepspeed_env")):
        lines = path.read_text(encoding="utf-8-sig", errors="replace").splitlines() if path.is_file() else []
        for number, line in enumerate(lines, start=1):
            if not line.strip() or line.lstrip().startswith("#"):
                continue
            name, equals, value = (part.strip() for part in line.strip().removeprefix("export ").partition("="))
            if not equals or not (name.isascii() and name.isidentifier()) or "\0" in value:
                raise UserError(f"{path}, line {number}: write NAME=VALUE")
            is_quoted = len(value) > 1 and value[0] == value[-1] and value[0] in "'\""
            variables[name] = value[1:-1] if is_quoted else value
    return variables
