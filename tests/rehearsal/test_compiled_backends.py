"""Every backend either runs under `compile` as one graph, forward and backward, or yields with a reason."""

import inspect

import pytest
import torch

from megatron_lite.kernels import OPERATIONS
from megatron_lite.kernels.comparison import TOLERANCES
from tests.kernels.fetch_vendor_sources import FOLDER

pytestmark = [pytest.mark.wide, pytest.mark.slow]

PAIRS = [(operation, backend) for operation in OPERATIONS.values() for backend in operation.backends]


def on_gpu():
    for operation, backend in PAIRS:
        takes_documents = "documents" in inspect.signature(operation.reference).parameters
        if backend.device != "cpu":
            is_ours = backend.name in ("triton", "chunked", "reference")  # without documents, these only do less
            for documents in (False, True) if takes_documents and not is_ours else (True,):
                yield operation.name, backend.name, documents


@pytest.mark.skipif(not FOLDER.exists(), reason="run `python tests/kernels/fetch_vendor_sources.py` first")
@pytest.mark.parametrize(("operation", "backend", "documents"), list(on_gpu()))
def test_on_a_gpu(apart, operation, backend, documents):
    reason = apart("pairs:on_the_fake_gpu", operation, backend, documents)
    assert reason is None or any(cause in reason for cause in ("torch.compile", "document", "plain causal"))


@pytest.mark.parametrize(("operation", "backend"), [(a.name, b.name) for a, b in PAIRS if b.device == "cpu"])
def test_on_a_cpu(apart, operation, backend):
    assert apart("pairs:error_on_the_cpu", operation, backend) < TOLERANCES[torch.float32]
