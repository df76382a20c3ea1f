"""Choose how to start the ranks, from the config, the command line and this machine."""

import shutil
import socket

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network
from megatron_lite.launch.start import slurm
from megatron_lite.launch.start.hostfile import find_hostfile, read_hostfile, select_slots
from megatron_lite.launch.start.local import count_gpus, place_locally
from megatron_lite.launch.start.placement import Placement
from megatron_lite.launch.start.runners import place_on_hosts
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice

_SLOTS_WITHOUT_GPUS = 1024  # on the CPU a slot is only a process, so any number may be selected


def choose_placement(config: LaunchConfig, nproc: int | None) -> Placement:
    if nproc is not None:
        if nproc < 1:
            raise UserError(f"--nproc must be at least 1, not {nproc}")
        return place_locally(config, nproc)
    launcher = config.chosen_launcher
    if launcher == "slurm":
        if slurm.is_task():  # the only task of its step, so the node is ours to fill
            return _place_on_own_slots(config)
        if slurm.job_id() is not None:
            return slurm.place_in_job(config, count_gpus(config))
        if shutil.which("sbatch"):
            raise slurm.refuse_outside_job(config)
        notice("the config asks for SLURM, which this machine does not have, so the job runs here")
        return _place_on_own_slots(config)
    if launcher is None and slurm.has_several_tasks_or_nodes():
        return slurm.place_in_job(config, count_gpus(config))
    hostfile = find_hostfile(config)
    if hostfile is None:
        if launcher is not None and config.hostfile is None:
            notice(f"launcher: {launcher} needs a hostfile and there is none, so the job runs on this machine")
        return _place_on_own_slots(config)
    slots = select_slots(config, read_hostfile(hostfile))
    if len(slots) > 1 or config.force_multi or config.deepspeed_mpi:
        return place_on_hosts(config, slots)
    ((host, numbers),) = slots.items()
    if not network.is_loopback(host) and host.partition(".")[0] != socket.gethostname().partition(".")[0]:
        notice(f"{hostfile} leaves one host, so the job runs on this machine. To run it on {host}, set force_multi")
    return place_locally(config, len(numbers), numbers if config.include or config.exclude else None)


def expected_world_size(config: LaunchConfig) -> int | None:
    """How many ranks the job will have, if that can be told here and without reaching another machine."""
    if config.chosen_launcher == "slurm" or (config.chosen_launcher is None and slurm.has_several_tasks_or_nodes()):
        return slurm.place_in_job(config, count_gpus(config)).world_size if slurm.job_id() else None
    if hostfile := find_hostfile(config):
        return sum(map(len, select_slots(config, read_hostfile(hostfile)).values()))
    ranks = _place_on_own_slots(config).world_size
    return ranks if ranks > 1 else None


def _place_on_own_slots(config: LaunchConfig) -> Placement:
    gpus = count_gpus(config)
    asks_for_slots = config.num_gpus or ":" in (config.include or "")
    available = gpus or (_SLOTS_WITHOUT_GPUS if asks_for_slots else 1)
    (numbers,) = select_slots(config, {"localhost": list(range(available))}).values()
    return place_locally(config, len(numbers), numbers if config.include or config.exclude else None)
