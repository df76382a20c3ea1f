"""The hardware and the software that a run is on."""

import platform
import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from megatron_lite import __version__

_PACKAGES = ("torch", "deepspeed", "numba", "triton", "flash-attn", "mamba-ssm", "torchao", "tokenizers", "codecarbon")


def describe_hardware(device: torch.device, nodes: int) -> dict[str, Any]:
    """The counts of the job, and the first rank's machine."""
    gpu = torch.cuda.get_device_properties(device) if device.type == "cuda" else None
    return {
        "ranks": dist.get_world_size(),
        "nodes": nodes,
        "gpu": gpu and gpu.name,
        "gpu_memory_bytes": gpu and gpu.total_memory,
        "cpu": _cpu_name(),
        "cpu_threads": psutil.cpu_count(),
        "host_memory_bytes": psutil.virtual_memory().total,
        "system": f"{platform.system()} {platform.release()}",
    }


def describe_versions() -> dict[str, str]:
    versions = {"megatron-lite": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _cpu_name() -> str:
    with suppress(OSError):
        if found := re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text()):
            return found[1]
    return platform.machine()
