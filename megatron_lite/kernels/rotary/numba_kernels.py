"""Rotary position embedding on a CPU, a token to a task."""

from torch import Tensor

from megatron_lite.kernels.simd.functions import View
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.vectors import LANES


def rotate(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool, y: Tensor) -> None:
    _rotate(x.shape[0] * x.shape[1], x, cos, sin, int(adjacent), y)


@ParallelKernel
def _rotate(task: int, x: View, cos: View, sin: View, adjacent: int, y: View) -> None:
    _, length, heads, head_size = x.shape
    b, t, pairs = task // length, task % length, cos.shape[1]
    for head in range(heads):
        for c in range(2 * pairs, head_size, LANES):
            y[b, t, head, c:] = x[b, t, head, c:]
        whole_vectors = 0 if adjacent else pairs - pairs % LANES
        for i in range(0, whole_vectors, LANES):
            left, right = x[b, t, head, i:], x[b, t, head, i + pairs :]
            y[b, t, head, i:] = left * cos[t, i:] - right * sin[t, i:]
            y[b, t, head, i + pairs :] = right * cos[t, i:] + left * sin[t, i:]
        for i in range(whole_vectors, pairs):
            first, second = (2 * i, 2 * i + 1) if adjacent else (i, i + pairs)
            one, other = x[b, t, head, first], x[b, t, head, second]
            y[b, t, head, first] = one * cos[t, i] - other * sin[t, i]
            y[b, t, head, second] = other * cos[t, i] + one * sin[t, i]
