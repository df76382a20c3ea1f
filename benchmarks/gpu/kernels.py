"""Every backend that can run here against the float64 reference, forward and backward."""

import traceback
from itertools import product
from typing import Any

import torch

from benchmarks.kernel_speed import full_size_arguments, full_size_request
from megatron_lite.kernels import OPERATIONS
from megatron_lite.kernels.backend import Backend, Example, Operation, Request
from megatron_lite.kernels.comparison import TOLERANCES, errors_against_reference, results_and_gradients

LENGTH = 300  # more than a chunk of any scan, and a multiple of none
REPEATS = 8


def compare(operations: list[str], device: str, dtype: str, full_size: bool) -> dict[str, Any]:
    """With document boundaries and without. `full_size` gives the widths of the 160M models."""
    rows = []
    for name, documents in product(operations, (False, True)):
        request = Request(torch.device(device), getattr(torch, dtype), documents)
        if documents and "documents" not in OPERATIONS[name].example(Example(request)):
            continue
        if full_size:
            request = full_size_request(name, request.device, request.dtype, documents, 2, LENGTH)
        for backend in OPERATIONS[name].fast_backends:
            if backend.device in (None, device):
                row = {"operation": name, "backend": backend.name, "dtype": dtype, "documents": documents}
                rows.append(row | _compare_one(OPERATIONS[name], backend, request, full_size))
                print(rows[-1])
    wrong = dict.fromkeys(f"{row['operation']}/{row['backend']}" for row in rows if row["status"] == "failed")
    return {"comparisons": rows, "problem": f"{', '.join(wrong)} went wrong" if wrong else None}


def _compare_one(operation: Operation, backend: Backend, request: Request, full_size: bool) -> dict[str, Any]:
    if reason := backend.refusal(request):
        return {"status": "skipped", "reason": reason}
    draw = Example(request)
    arguments = full_size_arguments(operation.name, draw) if full_size else operation.example(draw)
    if "documents" in arguments:
        arguments["documents"] = draw.documents()  # short ones, with boundaries in awkward places
    try:
        errors = errors_against_reference(backend.load(), operation.reference, arguments)
        if full_size and backend.name == "triton" and not _repeats(operation, backend, request):
            return {"status": "failed", "reason": "the same input gave other bits, which points to a race"}
    except Exception as error:  # the next backend must get its turn
        traceback.print_exc()
        return {"status": "failed", "reason": f"it raised {type(error).__name__}"}
    worst, tolerance = max(errors, key=errors.__getitem__), TOLERANCES[request.dtype]
    status = "passed" if errors[worst] <= tolerance else "failed"
    return {"status": status, "worst": worst, "error": min(errors[worst], 1e30), "tolerance": tolerance}


def _repeats(operation: Operation, backend: Backend, request: Request) -> bool:
    """On an input that fills the card, and with the settings that timing chooses for it."""
    request = full_size_request(operation.name, request.device, request.dtype, request.documents, 4, 2048)
    kernel, arguments = backend.load(), full_size_arguments(operation.name, Example(request))
    first = results_and_gradients(kernel, arguments)
    later = (results_and_gradients(kernel, arguments) for _ in range(REPEATS))
    return all(torch.allclose(each[name], first[name], 0, 0, equal_nan=True) for each in later for name in first)
