"""Timing that stays fair on a noisy machine, for CPUs and GPUs."""

import platform
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import torch

Job = Callable[[], object]


def seconds(job: Job, device: torch.device) -> float:
    """The wall-clock time of one call, including the work that it leaves queued on a GPU."""
    _wait_for(device)
    start = time.perf_counter()
    job()
    _wait_for(device)
    return time.perf_counter() - start


def interleaved_medians(
    jobs: Mapping[str, Job], device: torch.device, repeats: int = 5, warmups: int = 1
) -> dict[str, float]:
    """Each job's median seconds. The jobs take turns, so that a slow spell of the machine hits them all alike."""
    rounds = [{name: seconds(job, device) for name, job in jobs.items()} for _ in range(warmups + repeats)]
    return {name: statistics.median(times[name] for times in rounds[warmups:]) for name in jobs}


def matmul_rate(device: torch.device, dtype: torch.dtype = torch.float32, repeats: int = 7) -> float:
    """FLOP/s of a large square `torch.mm`: the ceiling for a training step on this machine."""
    size = 8192 if device.type == "cuda" else 2048
    left, right, out = (torch.randn(size, size, device=device, dtype=dtype) for _ in range(3))
    medians = interleaved_medians({"matmul": lambda: torch.mm(left, right, out=out)}, device, repeats)
    return 2 * size**3 / medians["matmul"]


def describe_machine(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}"
    return f"{_processor_name()}, {torch.get_num_threads()} threads, torch {torch.__version__}"


def _processor_name() -> str:
    description = Path("/proc/cpuinfo")
    lines = description.read_text().splitlines() if description.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
