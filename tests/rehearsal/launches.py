"""Compile each Triton launch for three generations of GPU in place of running it, and measure what it needs."""

import math
import os
import re
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

SHARED_MEMORY = {80: 163 << 10, 90: 227 << 10, 100: 227 << 10}
"""The most that one program may have, by compute capability: the A100, the H100 and the B200."""
TENSOR_MEMORY_COLUMNS = 512
LARGEST_GRID = (2**31 - 1, 65_535, 65_535)


class Binary(NamedTuple):
    kernel: str
    capability: int
    setting: str
    registers: int
    spilled_bytes: int
    shared_bytes: int
    tensor_memory_columns: int
    atomics: bool
    refills_too_early: bool
    seconds: float
    """To compile it, or to read it from Triton's cache."""

    @property
    def problems(self):
        checks = {
            f"spills {self.spilled_bytes} bytes": self.spilled_bytes,
            "uses atomics": self.atomics,
            "refills a tile that a matmul is still reading": self.refills_too_early,
            f"needs {self.shared_bytes} bytes of shared memory": self.shared_bytes > SHARED_MEMORY[self.capability],
            "needs too much tensor memory": self.tensor_memory_columns > TENSOR_MEMORY_COLUMNS,
        }
        return [f"{self.kernel} ({self.setting}) on sm_{self.capability} {what}" for what, so in checks.items() if so]


class _Pointer:
    """All that Triton reads of a tensor. PyTorch aligns every allocation, so the offset decides the alignment."""

    def __init__(self, tensor):
        assert tensor.is_cuda, "a kernel is given a tensor on the host"
        self.dtype, self._address = tensor.dtype, 512 + tensor.storage_offset() * tensor.element_size()

    def data_ptr(self):
        return self._address


def _with_pointers(value):
    if isinstance(value, tuple):
        items = [_with_pointers(each) for each in value]
        return type(value)(*items) if hasattr(value, "_fields") else tuple(items)
    return _Pointer(value) if isinstance(value, Tensor) else value


_measured = {}


def _compile(kernel, capability, arguments, options):
    """Triton specialises on the arguments and finds what it has compiled before, just as for a real launch."""
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
    )
    triton.runtime.driver.set_active(driver)
    began = time.process_time(), _time_of_children()
    compiled = kernel.run(*arguments, grid=None, warmup=True, **options)
    if compiled.hash not in _measured:
        usage = _resource_usage(compiled)
        constants = zip(kernel.params, arguments, strict=False)
        setting = {parameter.name: value for parameter, value in constants if parameter.is_constexpr} | options
        _measured[compiled.hash] = Binary(
            f"{kernel.fn.__module__.split('.')[-2]}.{kernel.fn.__name__}",
            capability,
            " ".join(f"{name}={getattr(value, 'value', value)}" for name, value in setting.items()),
            usage["REG"],
            usage["STACK"] + usage["LOCAL"],
            compiled.metadata.shared,
            getattr(compiled.metadata, "tmem_size", None) or 0,
            bool(re.search(r"\s(atom|red)\.", compiled.asm["ptx"])),
            refills_too_early(compiled.asm["ttgir"], compiled.metadata.num_stages),
            time.process_time() + _time_of_children() - sum(began),
        )
    return compiled.hash


def refills_too_early(ttgir, stages):
    """A Hopper matmul that runs on into the loop's next turn needs a buffer for each stage, and Triton gives one fewer
    to an operand that is also used elementwise."""
    buffers = {}
    for line in ttgir.splitlines():
        if found := re.search(r"(%\S+) = ttg.memdesc_index .*? : !ttg.memdesc<(\d+)x", line):
            buffers[found[1]] = int(found[2])
        elif found := re.search(r"(%\S+) = ttg.memdesc_trans (%\S+)", line):
            buffers[found[1]] = buffers.get(found[2], stages)
        elif (found := re.search(r"warp_group_dot_wait (.*) \{pendings = [1-9]", line)) and any(
            buffers.get(operand, stages) < stages for operand in found[1].split(", ")
        ):
            return True
    return False


def _time_of_children():
    return sum(os.times()[2:4])


def _resource_usage(compiled):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(compiled.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    return {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}


@contextmanager
def compiling_launches(capabilities=tuple(SHARED_MEMORY)):
    """Yields a dict that gains a `Binary`, by its hash, for each specialisation that is launched."""
    binaries = {}

    def with_grid(kernel, grid):
        assert all(map(int.__le__, grid, LARGEST_GRID)) and math.prod(grid) > 0, f"{kernel} gets the grid {grid}"

        def launch(*arguments, **options):
            arguments, options = _with_pointers(arguments), {name: _with_pointers(v) for name, v in options.items()}
            for capability in capabilities:
                key = _compile(kernel, capability, arguments, options)
                binaries[key] = _measured[key]

        return launch

    with mock.patch.object(triton.JITFunction, "__getitem__", with_grid):
        yield binaries
