"""Statistics of tensors that lie in parts on many ranks. Every figure adds up, so the division does not matter."""

import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

LOWEST_EXPONENT, HIGHEST_EXPONENT = -48, 24
"""A bin holds the magnitudes from 2^e up to 2^(e + 1). The outer two also take all that lies beyond them."""

_BINS = HIGHEST_EXPONENT - LOWEST_EXPONENT + 1
_CHUNK = 1 << 22  # elements; bounds the temporaries


class TensorStatistics:
    """All ranks name the same tensors in the same order, and each adds the shards that it owns."""

    def __init__(self, names: Iterable[str], device: torch.device, in_detail: bool) -> None:
        self._rows, self._in_detail = {name: row for row, name in enumerate(names)}, in_detail
        # Count, zeros and sum of squares. In detail also: not finite, sum, and the bins of each sign.
        self._sums = torch.zeros(len(self._rows), 3 + in_detail * (2 + 2 * _BINS), dtype=torch.float64, device=device)
        self._extremes = torch.full((len(self._rows), 2), -math.inf, dtype=torch.float64, device=device)

    @torch.no_grad()
    def add(self, name: str, part: Tensor, divisor: float = 1.0) -> None:
        sums, extremes = self._sums[self._rows[name]], self._extremes[self._rows[name]]
        for chunk in part.reshape(-1).split(_CHUNK):
            values = chunk.to(sums.device).double() / divisor
            sums[0] += len(values)
            sums[1] += (values == 0).sum()
            sums[2] += values.dot(values)
            if self._in_detail:
                is_finite = values.isfinite()
                sums[3] += (~is_finite).sum()
                sums[4] += values.sum()
                extremes.copy_(extremes.maximum(torch.stack([-values.min(), values.max()])))
                binned = values[is_finite & (values != 0)]
                exponents = (binned.frexp().exponent - 1).clamp(LOWEST_EXPONENT, HIGHEST_EXPONENT)
                sums[5:] += torch.bincount(exponents - LOWEST_EXPONENT + _BINS * (binned > 0), minlength=2 * _BINS)

    def results(self) -> dict[str, dict[str, Any]]:
        """Collective. Tensors that no rank has added are left out."""
        dist.all_reduce(self._sums)
        if self._in_detail:
            dist.all_reduce(self._extremes, dist.ReduceOp.MAX)
        rows = zip(self._rows, self._sums.tolist(), self._extremes.tolist(), strict=True)
        return {name: _statistics(sums, extremes) for name, sums, extremes in rows if sums[0]}


def _statistics(sums: list[float], extremes: list[float]) -> dict[str, Any]:
    count, zeros, squares, *details = sums
    statistics = {"count": int(count), "zeros": int(zeros), "norm": math.sqrt(squares)}
    if not details:
        return statistics
    not_finite, total, *bins = details
    mean = total / count
    moments = {"mean": mean, "std": math.sqrt(max(0, squares / count - mean * mean))}
    figures: dict[str, Any] = statistics | moments | {"min": -extremes[0], "max": extremes[1]}
    if not_finite:
        figures |= dict.fromkeys(("norm", "mean", "std", "min", "max"))
    histogram = {
        sign: {LOWEST_EXPONENT + index: int(found) for index, found in enumerate(counts) if found}
        for sign, counts in (("negative", bins[:_BINS]), ("positive", bins[_BINS:]))
    }
    return figures | {"not_finite": int(not_finite), "histogram": histogram}
