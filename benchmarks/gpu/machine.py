"""What this machine has, which decides the other jobs."""

import os
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from typing import Any

import psutil
import torch

from benchmarks.peers import PEERS
from benchmarks.timing import describe_machine, matmul_rate
from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.kernels import OPERATIONS, KernelSelector, usual_dtype
from megatron_lite.kernels.backend import Request
from megatron_lite.model import Build, LanguageModel
from megatron_lite.monitoring.machine import describe_versions
from megatron_lite.planning.hardware import GIBIBYTE


def describe(device: str | None, models: list[str]) -> dict[str, Any]:
    if device == "cuda" and not torch.cuda.is_available():
        return {"problem": f"PyTorch {torch.__version__} finds no GPU. Check its build and the driver"}
    place = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    gpu = torch.cuda.get_device_properties(place) if place.type == "cuda" else None
    configs, displaced = {model: load_config(model) for model in models}, displaced_kernels(place)
    versions = describe_versions()
    for package in ("transformers", "mambapy", "fla-core", "causal-conv1d", "liger-kernel"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    return {
        "device": place.type,
        "name": gpu.name if gpu else describe_machine(place).partition(",")[0],
        "memory_gib": (gpu.total_memory if gpu else psutil.virtual_memory().total) / GIBIBYTE,
        "cores": len(os.sched_getaffinity(0)),
        "matmul_tflops": matmul_rate(place, usual_dtype(place), 7 if gpu else 1) / 1e12,
        "versions": versions,
        "operations": list(OPERATIONS),
        "displaced_kernels": {
            model: {operation: "triton" for operation in displaced if operation in _operations_of(args)}
            for model, args in configs.items()
        },
        "peers": {
            name: {model: peer.refusal(place) for model, args in configs.items() if peer.has(args.model)}
            for name, peer in PEERS.items()
        },
    }


def displaced_kernels(device: torch.device) -> list[str]:
    """The operations for which an installed package is preferred to a Triton kernel of ours."""
    request, found = Request(device, usual_dtype(device)), []
    for name, operation in OPERATIONS.items():
        able = [backend.name for backend in operation.backends if backend.refusal(request) is None]
        if "triton" in able[1:]:
            found.append(name)
    return found


def _operations_of(args: NeoXArgs) -> set[str]:
    selector = KernelSelector(torch.device("cpu"), torch.float32, forced=dict.fromkeys(OPERATIONS, "reference"))
    LanguageModel(Build(args.model, selector, args.kernels))
    return {choice.operation for choice in selector.choices}
