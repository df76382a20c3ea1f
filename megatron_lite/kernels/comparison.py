"""Measure how far a kernel is from its reference, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.backend import Kernel

TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}
"""The largest relative error that rounding explains, by input dtype."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """The norm of the difference over the norm of `expected`; infinite for a NaN or a wrong shape."""
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.detach().cpu().double(), expected.detach().cpu().double()
    error = (actual - expected).norm() / expected.norm().clamp_min(1e-30)
    return error.nan_to_num(nan=float("inf")).item()


def results_and_gradients(kernel: Kernel, arguments: dict[str, Any]) -> dict[str, Tensor]:
    """Everything that a call returns, and the gradient of each input under a fixed incoming gradient."""
    returned = kernel(**arguments)
    results = {"output": returned} if isinstance(returned, Tensor) else returned._asdict()
    output = next(iter(results.values()))
    # Rounded to bf16 so that every dtype receives the same values.
    incoming = torch.randn(output.shape, generator=torch.Generator().manual_seed(1), device="cpu").bfloat16()
    inputs = {name: value for name, value in arguments.items() if isinstance(value, Tensor) and value.requires_grad}
    gradients = torch.autograd.grad(output, list(inputs.values()), incoming.to(output))
    return results | {f"gradient of {name}": gradient for name, gradient in zip(inputs, gradients, strict=True)}


def errors_against_reference(kernel: Kernel, reference: Kernel, arguments: dict[str, Any]) -> dict[str, float]:
    """The relative error of each result and gradient. The reference runs on the CPU in float64."""
    exact_arguments = {name: _exact_copy(value) for name, value in arguments.items()}
    expected = results_and_gradients(reference, exact_arguments)
    actual = results_and_gradients(kernel, arguments)
    return {name: relative_error(actual[name], expected[name]) for name in expected}


def _exact_copy(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    dtype = torch.float64 if value.is_floating_point() else value.dtype
    return value.detach().to("cpu", dtype, copy=True).requires_grad_(value.requires_grad)
