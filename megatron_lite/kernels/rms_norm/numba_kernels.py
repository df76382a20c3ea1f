"""RMS normalisation of [rows, width] on a CPU."""

from torch import Tensor

from megatron_lite.kernels.simd.functions import View, inlined
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.vectors import LANES, filled, lane_sum
from megatron_lite.kernels.tensors import blocks

ROW_BLOCK = 64


def forward(x: Tensor, weight: Tensor, eps: float, y: Tensor) -> None:
    _forward(len(x), x, weight, float(eps), y)


def backward(x: Tensor, weight: Tensor, eps: float, grad_y: Tensor, grad_x: Tensor) -> Tensor:
    grad_weight = weight.new_zeros(blocks(len(x), ROW_BLOCK), len(weight))
    _backward(len(grad_weight), x, weight, float(eps), grad_y, grad_x, grad_weight)
    return grad_weight.sum(0)


@inlined
def _inverse_rms(x: View, row: int, eps: float) -> float:
    squares = filled(0.0)
    for c in range(0, x.shape[1], LANES):
        squares += x[row, c:] * x[row, c:]
    return (lane_sum(squares) / x.shape[1] + eps) ** -0.5


@ParallelKernel
def _forward(row: int, x: View, weight: View, eps: float, y: View) -> None:
    scale = _inverse_rms(x, row, eps)
    for c in range(0, x.shape[1], LANES):
        y[row, c:] = x[row, c:] * scale * weight[c:]


@ParallelKernel
def _backward(task: int, x: View, weight: View, eps: float, grad_y: View, grad_x: View, grad_weight: View) -> None:
    rows, width = x.shape
    for row in range(task * ROW_BLOCK, min((task + 1) * ROW_BLOCK, rows)):
        scale, products = _inverse_rms(x, row, eps), filled(0.0)
        for c in range(0, width, LANES):
            product = grad_y[row, c:] * x[row, c:] * scale
            grad_weight[task, c:] += product
            products += product * weight[c:]
        along_x = lane_sum(products) * scale / width
        for c in range(0, width, LANES):
            grad_x[row, c:] = (grad_y[row, c:] * weight[c:] - x[row, c:] * along_x) * scale
