"""One backend under `torch.compile`, with the vendors' published Python installed and their binaries left out."""

import importlib
import sys
from types import ModuleType, SimpleNamespace

import torch

from megatron_lite.kernels import OPERATIONS
from megatron_lite.kernels.backend import Example, Request
from megatron_lite.kernels.comparison import errors_against_reference, results_and_gradients
from tests.kernels.cases import backend_named
from tests.kernels.fetch_vendor_sources import FOLDER
from tests.rehearsal import runs
from tests.rehearsal.fake_gpu import DEVICE

_SHORT = {"length": 3, "chunk_size": 2}  # a reference scan is traced token by token


def _install_vendors():
    for name in runs.VENDORS:
        if sys.modules[name] is None:
            del sys.modules[name]
    if "flash_attn" in sys.modules:
        return
    sys.path[:0] = [str(FOLDER / name) for name in runs.VENDORS]
    sys.modules |= {name: ModuleType(name) for name in ("causal_conv1d_cuda", "flash_attn_2_cuda")}
    importlib.import_module("flash_attn").__path__.append(str(FOLDER / "flash_attn_4" / "flash_attn"))

    # Version 4 cannot be imported without CUTLASS. Like it, these cannot be traced, and they give its shapes.
    @torch.compiler.disable
    def forward(q, k, v, **options):
        return q.new_empty(q.shape), q.new_empty(q.shape[1], len(q), dtype=torch.float32)

    @torch.compiler.disable
    def backward(q, k, v, *others, **options):
        return [each.new_empty(each.shape) for each in (q, k, v)]

    sys.modules["flash_attn.cute.interface"] = SimpleNamespace(_flash_attn_fwd=forward, _flash_attn_bwd=backward)


def on_the_fake_gpu(operation, name, documents):
    """The reason for which it yields, or None once it has run forward and backward as one graph."""
    with runs.rehearsal(capabilities=()):
        _install_vendors()
        backend, needs = backend_named(operation, name), _SHORT if name in ("reference", "chunked") else {}
        request = Request(DEVICE, torch.bfloat16, documents, needs, compiled=True)
        if not (reason := backend.refusal(request)):
            kernel = torch.compile(backend.load(), fullgraph=True)
            results_and_gradients(kernel, OPERATIONS[operation].example(Example(request)))
        return reason


def error_on_the_cpu(operation, name):
    torch.compiler.reset()
    request = Request(torch.device("cpu"), torch.float32, True, _SHORT, compiled=True)
    kernel = torch.compile(backend_named(operation, name).load(), fullgraph=True, backend="aot_eager")
    arguments = OPERATIONS[operation].example(Example(request))
    return max(errors_against_reference(kernel, OPERATIONS[operation].reference, arguments).values())
