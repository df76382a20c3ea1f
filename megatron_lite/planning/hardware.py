"""The devices that a run can be planned for."""

import re
from dataclasses import dataclass, replace

import torch

from megatron_lite.monitoring.throughput import PEAK_TFLOPS
from megatron_lite.utils.errors import UserError

GPUS_PER_NODE = 8
GIBIBYTE = 1 << 30
USABLE_SHARE = 0.9
"""Of a GPU's memory. The rest goes to the CUDA context, NCCL's buffers and fragmentation."""


@dataclass(frozen=True)
class Gpu:
    name: str
    memory_gib: float
    memory_bandwidth: float
    """GB/s, as its maker gives it."""
    link: float
    """GB/s that it can send to the other GPUs of its node."""
    network: float
    """GB/s that it can send to other nodes, with the adapters that such nodes usually have."""
    has_float8: bool = False

    @property
    def usable_bytes(self) -> int:
        return int(USABLE_SHARE * self.memory_gib * GIBIBYTE)

    @property
    def peak_flops(self) -> float:
        return _CPU_FLOPS if self is CPU else PEAK_TFLOPS[self.name.removesuffix("-40GB")] * 1e12

    def bandwidth(self, ranks: int, stride: int) -> float:
        """Bytes per second around a ring of ranks that lie `stride` apart. It can use each member's adapter."""
        if ranks * stride <= GPUS_PER_NODE:
            return self.link * 1e9
        return min(self.link, self.network * max(1, GPUS_PER_NODE // stride)) * 1e9


GPUS = (
    Gpu("V100", 32, 900, 150, 6.25),
    Gpu("A100-40GB", 40, 1555, 300, 25),
    Gpu("A100", 80, 2039, 300, 25),
    Gpu("L40S", 45, 864, 32, 6.25, has_float8=True),
    Gpu("H100", 80, 3350, 450, 50, has_float8=True),
    Gpu("H200", 140, 4800, 450, 50, has_float8=True),
    Gpu("B200", 179, 8000, 900, 50, has_float8=True),
    Gpu("MI300X", 192, 5300, 448, 50, has_float8=True),
)
USUAL_GPU = "H100"

CPU = Gpu("cpu", 0, 12, 1, 1)
"""Two cores. Only its proportions matter, since a CPU's times are given only when scaled to a measured run."""
_CPU_FLOPS = 2e11


def find_gpu(name: str, memory_gib: float | None = None) -> Gpu:
    for gpu in GPUS:
        if gpu.name.lower() == name.lower():
            return replace(gpu, memory_gib=memory_gib or gpu.memory_gib)
    raise UserError(
        f"--gpu {name}: the known ones are {', '.join(gpu.name for gpu in GPUS)}. "
        "For another, take the nearest, and give --memory and --set peak_theoretical_tflops=N."
    )


def gpu_like(device_name: str) -> Gpu | None:
    """The known GPU behind a name such as `NVIDIA A100-SXM4-40GB`."""
    words = set(re.split(r"[ -]", device_name.upper()))
    return next((gpu for gpu in GPUS if words.issuperset(gpu.name.split("-"))), None)


def own_device(wanted: str) -> torch.device:
    """Where `train` would run on this machine, given the `device` key."""
    return torch.device("cuda" if wanted == "cuda" or (wanted == "auto" and torch.cuda.device_count()) else "cpu")
