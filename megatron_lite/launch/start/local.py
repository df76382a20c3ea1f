"""Ranks on this machine."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch import network
from megatron_lite.launch.identity import Identity
from megatron_lite.launch.start.placement import RANK_MODULE, Command, Placement
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.machine import host_memory

_LEAST_RANK_BYTES = 200e6
_GPU_DRIVER_FILES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")  # CUDA, ROCm, WSL


def count_gpus(config: LaunchConfig) -> int:
    """Only torch knows what it can use. It is asked in a child, and only where a driver makes that worth the time."""
    if config.device == "cpu" or not any(Path(name).exists() for name in _GPU_DRIVER_FILES):
        return 0
    command = [sys.executable, "-P", "-c", "import torch; print(torch.cuda.device_count())"]
    answer = subprocess.run(command, env=os.environ | config.env, stdout=subprocess.PIPE, text=True, check=True)
    return int(answer.stdout.split()[-1])


def place_locally(config: LaunchConfig, ranks: int, slots: Sequence[int] | None = None) -> Placement:
    """`slots` are the GPUs to use, numbered among those that are visible."""
    if ranks * _LEAST_RANK_BYTES > host_memory(address_space=False):
        raise ConfigError(
            f"{ranks:,} ranks do not fit this machine's memory: each needs over 200 MB to load PyTorch. "
            "Lower --nproc or num_gpus"
        )
    devices = {} if slots is None else {"CUDA_VISIBLE_DEVICES": _visible_devices(config, slots)}

    def commands(variables: dict[str, str]) -> list[Command]:
        meeting = {"MASTER_ADDR": network.LOOPBACK, "MASTER_PORT": str(config.master_port or network.free_port())}
        return [
            Command(
                f"rank {rank}",
                [sys.executable, "-P", "-m", RANK_MODULE],
                variables | devices | meeting | Identity(rank, ranks, rank, ranks).variables(),
            )
            for rank in range(ranks)
        ]

    return Placement(ranks, network.LOOPBACK, commands)


def _visible_devices(config: LaunchConfig, slots: Sequence[int]) -> str:
    visible = (os.environ | config.env).get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return ",".join(map(str, slots))
    names = visible.split(",")
    if max(slots) >= len(names):
        raise ConfigError(f"slot {max(slots)} is selected, but CUDA_VISIBLE_DEVICES={visible} has only {len(names)}")
    return ",".join(names[slot] for slot in slots)
