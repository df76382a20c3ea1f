"""The passes over a chunk of logits on a CPU, a row to a task."""

import math

from torch import Tensor

from megatron_lite.kernels.simd.functions import LOG2_E, View, exp2
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.vectors import LANES, at_least, filled, first_lanes, lane_max, lane_sum


def reduce_rows(logits: Tensor, log_normalizer: Tensor, sums: Tensor) -> None:
    _reduce_rows(len(logits), logits, log_normalizer, sums)


def weighted_softmax(logits: Tensor, log_normalizer: Tensor, weights: Tensor) -> None:
    _weighted_softmax(len(logits), logits, log_normalizer, weights)


@ParallelKernel
def _reduce_rows(row: int, logits: View, log_normalizer: View, sums: View) -> None:
    width = logits.shape[1]
    largest, total = filled(-math.inf), filled(0.0)
    for c in range(0, width, LANES):
        largest = at_least(largest, first_lanes(logits[row, c:], width - c, -math.inf))
        total += logits[row, c:]
    peak, exponentials = lane_max(largest), filled(0.0)
    for c in range(0, width, LANES):
        exponentials += first_lanes(exp2((logits[row, c:] - peak) * LOG2_E), width - c, 0.0)
    log_normalizer[row] = peak + math.log(lane_sum(exponentials))
    sums[row] = lane_sum(total)


@ParallelKernel
def _weighted_softmax(row: int, logits: View, log_normalizer: View, weights: View) -> None:
    shift, weight = log_normalizer[row], weights[row]
    for c in range(0, logits.shape[1], LANES):
        logits[row, c:] = exp2((logits[row, c:] - shift) * LOG2_E) * weight
