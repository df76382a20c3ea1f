"""The causal convolution on a CPU. A task owns a block of tokens and streams through their rows."""

from torch import Tensor

from megatron_lite.kernels.simd.functions import Vector, View, inlined, sigmoid, silu_slope
from megatron_lite.kernels.simd.launch import ParallelKernel, Scratch
from megatron_lite.kernels.simd.vectors import LANES, filled
from megatron_lite.kernels.tensors import blocks

TOKEN_BLOCK = 128


def forward(x: Tensor, taps: Tensor, documents: Tensor, y: Tensor) -> None:
    _forward(len(x) * blocks(x.shape[1], TOKEN_BLOCK), x, taps, documents, y)


def backward(x: Tensor, taps: Tensor, documents: Tensor, grad_y: Tensor, grad_x: Tensor) -> Tensor:
    tasks = len(x) * blocks(x.shape[1], TOKEN_BLOCK)
    grad_taps = taps.new_zeros(tasks, *taps.shape)
    recent = Scratch(1 << (len(taps) - 2).bit_length(), blocks(x.shape[2], LANES))
    _backward(tasks, x, taps, documents, grad_y, grad_x, grad_taps, recent)
    return grad_taps.sum(0)


@inlined
def _reach(documents: View, b: int, t: int, direction: int, width: int) -> int:
    """How many tokens of t's document, itself included and `width` at most, lie in one direction."""
    for k in range(1, width):
        other = t + k * direction
        if other < 0 or other >= documents.shape[1] or documents[b, other] != documents[b, t]:
            return k
    return width


@inlined
def _convolve(x: View, taps: View, b: int, t: int, c: int, reach: int) -> Vector:
    total = taps[taps.shape[0] - 1, c:]
    for k in range(reach):
        total += taps[k, c:] * x[b, t - k, c:]
    return total


@ParallelKernel
def _forward(task: int, x: View, taps: View, documents: View, y: View) -> None:
    batch, length, channels = x.shape
    b, first = task % batch, task // batch * TOKEN_BLOCK
    for t in range(first, min(first + TOKEN_BLOCK, length)):
        reach = _reach(documents, b, t, -1, taps.shape[0] - 1)
        for c in range(0, channels, LANES):
            total = _convolve(x, taps, b, t, c, reach)
            y[b, t, c:] = total * sigmoid(total)


@ParallelKernel
def _backward(
    task: int, x: View, taps: View, documents: View, grad_y: View, grad_x: View, grad_taps: View, recent: View
) -> None:
    """Walks backwards. `recent` is a ring, a power of two long, of the latest rows' gradients before the SiLU."""
    batch, length, channels = x.shape
    b, first = task % batch, task // batch * TOKEN_BLOCK
    end, width, ring = min(first + TOKEN_BLOCK, length), taps.shape[0] - 1, recent.shape[0] - 1
    for t in range(min(end + width - 1, length) - 1, first - 1, -1):
        reach = _reach(documents, b, t, -1, width)
        for c in range(0, channels, LANES):
            total = _convolve(x, taps, b, t, c, reach)
            recent[t & ring, c // LANES] = grad_y[b, t, c:] * silu_slope(total, sigmoid(total))
        if t >= end:  # the next task's token, needed only for the ring
            continue
        reach = _reach(documents, b, t, 1, width)
        for c in range(0, channels, LANES):
            value, gradient = x[b, t, c:], filled(0.0)
            for k in range(reach):
                later = recent[(t + k) & ring, c // LANES]
                gradient += later * taps[k, c:]
                grad_taps[task, k, c:] += later * value
            grad_taps[task, width, c:] += recent[t & ring, c // LANES]
            grad_x[b, t, c:] = gradient
