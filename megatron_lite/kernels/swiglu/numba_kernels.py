"""The SwiGLU gate on a CPU, a row to a task."""

from megatron_lite.kernels.simd.functions import View, sigmoid, silu_slope
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.vectors import LANES


@ParallelKernel
def forward(row: int, value: View, gate: View, y: View) -> None:
    for c in range(0, y.shape[1], LANES):
        y[row, c:] = value[row, c:] * gate[row, c:] * sigmoid(gate[row, c:])


@ParallelKernel
def backward(row: int, value: View, gate: View, grad_y: View, grad_value: View, grad_gate: View) -> None:
    for c in range(0, grad_y.shape[1], LANES):
        g, incoming = gate[row, c:], grad_y[row, c:]
        opening = sigmoid(g)
        grad_gate[row, c:] = incoming * value[row, c:] * silu_slope(g, opening)
        grad_value[row, c:] = incoming * g * opening
