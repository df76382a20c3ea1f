"""The launch keys that have no effect in the way that a job was started."""

import os

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch.environment import READ_AS_PYTHON_STARTS
from megatron_lite.launch.start.placement import Starter

_OF_SRUN = ("account", "comment")
_OF_HOSTFILES = ("hostfile", "force_multi", "no_ssh_check")
_OF_ANY_LAUNCHER = (
    *("launcher", "deepspeed_slurm", "deepspeed_mpi", "launcher_args", "include", "exclude", "num_nodes", "num_gpus"),
    *_OF_SRUN,
    *_OF_HOSTFILES,
)
_INERT: dict[Starter, tuple[tuple[str, ...], str]] = {
    "external": ((*_OF_ANY_LAUNCHER, "max_restarts"), "srun, torchrun or mpirun started the ranks, and not deepy.py"),
    "lone rank": ((*_OF_ANY_LAUNCHER, "master_addr"), "torchrun or mpirun started the only rank"),
    "nproc": ((*_OF_ANY_LAUNCHER, "master_addr"), "--nproc runs the job on this machine"),
    "local": (
        ("launcher_args", "force_multi", "no_ssh_check", "master_addr", *_OF_SRUN),
        "the job runs on this machine",
    ),
    "slurm": (_OF_HOSTFILES, "the ranks come from the SLURM job"),
    "pdsh": (_OF_SRUN, "pdsh starts the ranks, and not srun"),
    "openmpi": ((*_OF_SRUN, "no_ssh_check"), "mpirun starts the ranks"),
}


def inert_launch_keys(config: LaunchConfig, starter: Starter) -> dict[str, str]:
    """Each such key that differs from its default, with the reason. Call it before the job changes the environment."""
    keys, reason = _INERT[starter]
    inert = dict.fromkeys(keys, reason)
    if starter not in ("lone rank", "nproc", "local"):
        inert |= {key: f"${key.upper()} wins" for key in ("master_addr", "master_port") if os.environ.get(key.upper())}
    inert = {key: why for key, why in inert.items() if getattr(config, key) != LaunchConfig.default_of(key)}
    if starter == "external":
        too_late = (name for name, value in config.env.items() if os.environ.get(name) != value)
        reason = "Python was running before `env` was read; export it in the shell"
        inert |= {f"env.{name}": reason for name in too_late if name.startswith(READ_AS_PYTHON_STARTS)}
    return inert
