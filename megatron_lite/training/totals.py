"""Add up the ranks' figures for a batch. This is the one point of a step at which the host waits for the device."""

import math
from collections import defaultdict
from collections.abc import Iterable
from enum import IntEnum
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.monitoring.memory import peak_memory_bytes
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.utils.errors import ConfigError

LARGEST_NORM = 1e18  # its square is still finite in fp32, so DeepSpeed agrees on what has overflowed


class MetricKind(IntEnum):
    """How a sum over all ranks becomes a metric."""

    OBJECTIVE = 0
    """Divided by the objective's divisor."""
    LAYER_LOSS = 1
    """As it is."""
    LAYER_METRIC = 2
    """Divided by the number of its terms."""
    LOAD = 3
    """A vector, as it is: the tokens of each expert in the layer that its name numbers."""
    RATIO = 4
    """A sum, and a divisor of its own."""


class Totals(NamedTuple):
    metrics: dict[str, float]
    squared_norm: float
    divisor: float
    """The objective's: for a language model, the unmasked targets."""
    documents: float
    stop_requests: float
    peak_memory_bytes: float
    """The largest rank's."""
    loads: dict[int, list[float]]
    """By depth, the tokens that each expert got."""

    @property
    def gradient_norm(self) -> float:
        return math.sqrt(self.squared_norm) if self.squared_norm < LARGEST_NORM**2 else math.inf


class Sums:
    """Named sums, of which each rank may have any. Ranks exchange the names only when a new one appears."""

    def __init__(self, mesh: Mesh, device: torch.device) -> None:
        self._mesh, self._device = mesh, device
        self._agreed: list[tuple[MetricKind, str, int]] = []
        self._terms: dict[tuple[MetricKind, str, int], list[Tensor]] = defaultdict(list)

    def add(self, kind: MetricKind, name: str, value: Tensor) -> None:
        self._terms[kind, name, value.numel()].append(value.double().flatten())

    def all_reduce(
        self, divisor: float, *, squared_norms: Iterable[Tensor] = (), documents: int = 0, wants_to_stop: bool = False
    ) -> Totals:
        """Collective, and empties the sums. `divisor` and `documents` are those of this data-parallel rank."""
        counts_once = self._mesh.counts_rows and self._mesh.pp.rank == 0
        host = [divisor * counts_once, documents * counts_once, wants_to_stop]
        norms = list(squared_norms)
        figures = self._exchange(host, norms)
        if figures[-2]:
            self._agree_on_names()
            figures = self._exchange(host, norms)
        self._terms.clear()

        values = iter(figures)
        sums = [list(islice(values, size)) for _, _, size in self._agreed]
        squared_norm, *counts, divisor, all_documents, stop_requests, _, peak = values
        metrics, loads = {}, {}
        for (kind, name, _), total, terms in zip(self._agreed, sums, counts, strict=True):
            if terms and kind == MetricKind.LOAD:
                loads[int(name)] = total
            elif terms and kind == MetricKind.RATIO:
                metrics[name] = total[0] / (total[1] or 1)
            elif terms:
                metrics[name] = total[0] / {MetricKind.OBJECTIVE: divisor or 1, MetricKind.LAYER_LOSS: 1}.get(
                    kind, terms
                )
        return Totals(metrics, squared_norm, divisor, all_documents, stop_requests, peak, loads)

    def _exchange(self, host: list[float], squared_norms: list[Tensor]) -> list[float]:
        """The named sums and the squared norm; each sum's number of terms; `host`; any new names; the peak memory."""
        zero = torch.zeros((), dtype=torch.float64, device=self._device)
        terms = [self._terms.get(key, []) for key in self._agreed]
        sums = [torch.stack([zero.expand(key[2]), *each]).sum(0) for key, each in zip(self._agreed, terms, strict=True)]
        on_device = torch.cat([*sums, torch.stack([zero, *squared_norms]).sum().view(1)])
        has_new_names = not self._terms.keys() <= set(self._agreed)
        counts = [*map(len, terms), *host, has_new_names, peak_memory_bytes(self._device)]
        figures = torch.cat([on_device, torch.tensor(counts, dtype=torch.float64).to(self._device)])
        dist.all_reduce(figures[:-1])
        dist.all_reduce(figures[-1:], dist.ReduceOp.MAX)
        return figures.tolist()

    def _agree_on_names(self) -> None:
        self._agreed = sorted({*self._agreed, *(key for keys in from_all_ranks(list(self._terms)) for key in keys)})
        names = [name for kind, name, _ in self._agreed if kind != MetricKind.LOAD]
        if twice := next((name for name in names if names.count(name) > 1), None):
            raise ConfigError(f"two kinds of loss or metric are both called '{twice}'. Rename one")


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
