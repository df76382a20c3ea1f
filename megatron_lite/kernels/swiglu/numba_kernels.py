"""The SwiGLU gate on a CPU, a row to a task."""

from torch import Tensor

from megatron_lite.kernels.simd.functions import View, sigmoid, silu_slope
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.vectors import LANES


def forward(x: Tensor, y: Tensor) -> None:
    _forward(len(x), *x.chunk(2, dim=1), y)


def backward(x: Tensor, grad_y: Tensor, grad_x: Tensor) -> None:
    _backward(len(x), *x.chunk(2, dim=1), grad_y, *grad_x.chunk(2, dim=1))


@ParallelKernel
def _forward(row: int, value: View, gate: View, y: View) -> None:
    for c in range(0, y.shape[1], LANES):
        y[row, c:] = value[row, c:] * gate[row, c:] * sigmoid(gate[row, c:])


@ParallelKernel
def _backward(row: int, value: View, gate: View, grad_y: View, grad_value: View, grad_gate: View) -> None:
    for c in range(0, grad_y.shape[1], LANES):
        g, incoming = gate[row, c:], grad_y[row, c:]
        opening = sigmoid(g)
        grad_gate[row, c:] = incoming * value[row, c:] * silu_slope(g, opening)
        grad_value[row, c:] = incoming * g * opening
