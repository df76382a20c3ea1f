"""Choosing a rank's device and joining the other ranks. Importing this loads torch."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network
from megatron_lite.launch.gpu_assignment import View, assign_gpus
from megatron_lite.launch.identity import TORCHRUN_SERVES_STORE, Identity
from megatron_lite.launch.start import slurm, slurm_gpus
from megatron_lite.parallel.mesh import GROUP_TIMEOUT
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.notices import notice

_MEETING_TIMEOUT = timedelta(minutes=15)


@contextmanager
def _native_stderr_hidden() -> Iterator[None]:
    original = os.dup(2)
    try:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        yield
    finally:
        os.dup2(original, 2)
        os.close(original)


@_native_stderr_hidden()  # torch warns of each address that has no name; real failures are raised
def open_store(identity: Identity) -> dist.Store:
    """The key-value store through which the ranks find each other."""
    host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    if os.environ.get(TORCHRUN_SERVES_STORE) == "True":  # torchrun serves it, and keeps it over restarts
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        return dist.PrefixStore(f"attempt{attempt}", dist.TCPStore(host, port, timeout=_MEETING_TIMEOUT))
    if identity.rank != 0:
        return dist.TCPStore(host, port, timeout=_MEETING_TIMEOUT)
    try:
        listener = network.listen(host, port)  # left to itself, torch listens on every interface
    except OSError as error:
        raise UserError(f"rank 0 cannot listen on port {port} ({error.strerror}). Set another master_port") from error
    return dist.TCPStore(
        host, port, is_master=True, timeout=_MEETING_TIMEOUT, wait_for_workers=False, master_listen_fd=listener.detach()
    )


def choose_device(config: LaunchConfig, identity: Identity, store: dist.Store) -> torch.device:
    """Collective. A rank may see all of its node's GPUs, some of them or only its own, so ranks compare UUIDs."""
    if config.device == "cpu":
        return torch.device("cpu")
    gpus, ranks = torch.cuda.device_count(), identity.local_world_size
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(gpus)]
    store.set(f"gpus/{identity.rank}", json.dumps(View(os.uname().nodename, identity.local_rank, uuids)))
    if identity.rank == 0:
        views = [View(*json.loads(store.get(f"gpus/{rank}"))) for rank in range(identity.world_size)]
        store.set("gpus/chosen", json.dumps(assign_gpus(views) if any(view.uuids for view in views) else []))
    if not (chosen := json.loads(store.get("gpus/chosen"))):  # if that raised, the supervisor ends the waiting ranks
        build = "" if torch.version.cuda or torch.version.hip else f" (torch {torch.__version__} is a CPU build)"
        if config.device == "cuda":
            raise ConfigError(f"device is cuda, but torch finds no GPU{build}. Set device: auto to use the CPU")
        if os.environ.get("SLURM_STEP_GPUS") or os.environ.get("SLURM_JOB_GPUS"):
            notice(f"this SLURM job has GPUs, but torch finds none{build}, so it runs ON THE CPU")
        return torch.device("cpu")
    if gpus < ranks:
        notice(
            f"each rank sees only {gpus} of its node's GPUs. Where cgroups hide the others, NCCL may be slower or fail "
            "with 'invalid device ordinal'; then ask SLURM for --gpus-per-node, without --gpus-per-task or --gpu-bind"
        )
    if slurm.is_task() and ranks < (given := max(gpus, ranks * slurm_gpus.gpus_per_task())):
        notice(f"only {ranks} of this node's {given} GPUs have a rank; see srun --ntasks-per-node")
    return torch.device("cuda", chosen[identity.rank])


def choose_backend(config: LaunchConfig, device: torch.device) -> str:
    if device.type == "cuda":
        return config.distributed_backend or "nccl"
    if config.distributed_backend == "nccl":
        notice("distributed_backend is nccl, which needs GPUs, so gloo is used")
    return "gloo"


def join_group(config: LaunchConfig, identity: Identity, store: dist.Store) -> torch.device:
    device = choose_device(config, identity, store)
    backend = choose_backend(config, device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group(
        backend,
        store=dist.PrefixStore("group", store),
        rank=identity.rank,
        world_size=identity.world_size,
        timeout=GROUP_TIMEOUT,
        device_id=device if backend == "nccl" else None,
    )
    return device


def leave_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
