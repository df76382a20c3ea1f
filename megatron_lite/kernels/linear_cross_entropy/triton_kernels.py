"""The passes over a chunk of logits on a GPU, a row to a program, with no fp32 copy of the chunk."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.triton_support import launch

_BLOCK = tl.constexpr(4096)


def reduce_rows(logits: Tensor, log_normalizer: Tensor, sums: Tensor) -> None:
    launch(_reduce_rows, len(logits), logits, logits.stride(0), logits.shape[1], log_normalizer, sums, warps=8)


def weighted_softmax(logits: Tensor, log_normalizer: Tensor, weights: Tensor) -> None:
    launch(_weighted_softmax, len(logits), logits, logits.stride(0), logits.shape[1], log_normalizer, weights, warps=8)


@triton.jit
def _reduce_rows(logits, stride, width, log_normalizer, sums):
    row = tl.program_id(0).to(tl.int64)
    peak, exponentials, total = -float("inf"), 0.0, 0.0
    for first in range(0, width, _BLOCK):
        columns = first + tl.arange(0, _BLOCK)
        x = tl.load(logits + row * stride + columns, columns < width, 0.0).to(tl.float32)
        total += tl.sum(x)
        x = tl.where(columns < width, x, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(x))
        exponentials = exponentials * tl.exp(peak - new_peak) + tl.sum(tl.exp(x - new_peak))
        peak = new_peak
    tl.store(log_normalizer + row, peak + tl.log(exponentials))
    tl.store(sums + row, total)


@triton.jit
def _weighted_softmax(logits, stride, width, log_normalizer, weights):
    row = tl.program_id(0).to(tl.int64)
    shift, weight = tl.load(log_normalizer + row), tl.load(weights + row)
    for first in range(0, width, _BLOCK):
        columns = first + tl.arange(0, _BLOCK)
        x = tl.load(logits + row * stride + columns, columns < width, 0.0).to(tl.float32)
        tl.store(logits + row * stride + columns, tl.exp(x - shift) * weight, columns < width)
