"""Compile every Triton kernel that a call launches, for a GPU that is not here. Prints a line of JSON for each."""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from megatron_lite.kernels import OPERATIONS
from megatron_lite.kernels.backend import Example, Request
from megatron_lite.kernels.comparison import results_and_gradients


def compile_instead_of_launching(capability):
    """Triton then specialises the kernels on their real arguments, just as it would on a GPU."""
    target = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: capability, get_current_stream=lambda _: 0, get_current_target=lambda: target
        )
    )
    compiled = {}

    def record(kernel, grid):
        def launch(*arguments, **options):
            binary = kernel.run(*arguments, grid=grid, warmup=True, **options)
            compiled[binary.hash] = (f"{kernel.fn.__module__.split('.')[-2]}.{kernel.fn.__name__}", binary)

        return launch

    triton.JITFunction.__getitem__ = record
    return compiled


def resources(binary):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", path], text=True)
    found = {name: int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK", "LOCAL")}
    return {"registers": found["REG"], "spilled_bytes": found["STACK"] + found["LOCAL"]}


def main(capability, dtype):
    compiled = compile_instead_of_launching(int(capability))
    request = Request(torch.device("cpu"), getattr(torch, dtype), True, {"example_channels": 256, "length": 256})
    for operation in OPERATIONS.values():
        for backend in operation.backends:
            if backend.name == "triton":
                results_and_gradients(backend.load(), operation.example(Example(request)))
    for name, binary in compiled.values():
        print(json.dumps({"kernel": name, "atomics": "atom." in binary.asm["ptx"], **resources(binary)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
