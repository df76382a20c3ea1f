"""Show what is installed, which kernels will be used and why, and test them.

Every backend that can run here is compared with a float64 reference, forward and backward.
The exit code is 1 if one of them is broken.
"""

import argparse
import platform
from importlib import metadata

from megatron_lite import __version__
from megatron_lite.plugins.loading import PLUGINS, load_installed, provider_of
from megatron_lite.plugins.registry import REGISTRATIONS
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.files import cache_folder

PACKAGES = (
    *("torch", "deepspeed", "numba", "triton"),
    *("mamba-ssm", "causal-conv1d", "flash-attn", "flash-attn-4", "liger-kernel"),
)
DTYPES = {"fp32": "float32", "bfloat16": "bfloat16", "fp16": "float16"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: cuda if there is a GPU")
    parser.add_argument("--precision", choices=list(DTYPES), help="default: 16 bits on a GPU, fp32 on a CPU")
    parser.add_argument("--document-masking", action="store_true", help="choose kernels that stop at boundaries")


def run(arguments: argparse.Namespace) -> int:
    import torch

    from megatron_lite.kernels import OPERATIONS, KernelSelector, usual_dtype
    from megatron_lite.kernels.toolchain import triton_problem

    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise UserError(f"--device cuda: PyTorch {torch.__version__} finds no GPU. Check its build and the driver.")
    device = torch.device(arguments.device or ("cuda" if torch.cuda.is_available() else "cpu"))
    dtype = getattr(torch, DTYPES[arguments.precision]) if arguments.precision else usual_dtype(device)

    print("Installed")
    _show("megatron-lite", __version__)
    _show("python", platform.python_version())
    for package in PACKAGES:
        _show(package, _version(package))
    load_installed()
    for plugin in PLUGINS:
        own = [f"{each.kind} {each.name}" for each in REGISTRATIONS if provider_of(each) == plugin]
        _show("plugin", f"{plugin.source}: {', '.join(own) or 'nothing'}")
    print("\nMachine")
    _show("CPU", f"{platform.machine()}, {torch.backends.cpu.get_cpu_capability()}, threads: {torch.get_num_threads()}")
    _show("GPUs", ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count()))) or "none")
    _show("cache", str(cache_folder()))

    print(f"\nKernels on {device} in {str(dtype).removeprefix('torch.')} (* marks the one that will be used)")
    selector, broken = KernelSelector(device, dtype, arguments.document_masking), []
    for operation in OPERATIONS:
        print(f"  {operation}")
        results = selector.self_test(operation)
        try:
            selector.select(operation)
            chosen = selector.choices[-1].backend
        except ConfigError:  # for the reasons in the results
            chosen = None
        for result in results:
            _show(f"{'*' if result.backend == chosen else ' '} {result.backend}", result.verdict)
        if chosen is None:
            print("    None is fused, so a run that needs it is refused unless kernel_backends names one.")
        broken += [f"{operation}/{result.backend}" for result in results if result.broken]
    print("\n`mamba` layers, unlike `mamba2`, use the reference unless their mamba_*_fusion keys are set.")
    if broken:
        problem = device.type == "cuda" and triton_problem()
        remedy = problem or "Reinstall the package, or name another backend in kernel_backends"
        print(f"Broken: {', '.join(broken)}. {remedy}.")
    return 1 if broken else 0


def _show(name: str, value: str) -> None:
    print(f"  {name:18}{value}", flush=True)


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"
