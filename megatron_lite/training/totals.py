"""Add up the ranks' figures for a batch. This is the one point of a step at which the host waits for the device."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.monitoring.memory import peak_memory_bytes
from megatron_lite.parallel.mesh import Mesh

LARGEST_NORM = 1e18  # its square is still finite in fp32, so DeepSpeed agrees on what has overflowed


class Totals(NamedTuple):
    cross_entropy: float
    objective: float
    logits: float
    squared_norm: float
    targets: float
    documents: float
    stop_requests: float
    peak_memory_bytes: float
    """The largest rank's. All the others are sums."""

    def per_target(self, total: float) -> float:
        return total / max(1.0, self.targets)

    @property
    def loss(self) -> float:
        return self.per_target(self.cross_entropy)

    @property
    def gradient_norm(self) -> float:
        return math.sqrt(self.squared_norm) if self.squared_norm < LARGEST_NORM**2 else math.inf


def add_up(
    mesh: Mesh,
    loss_sums: Tensor,
    targets: int,
    *,
    squared_norms: Iterable[Tensor] = (),
    documents: int = 0,
    wants_to_stop: bool = False,
) -> Totals:
    """Collective. `targets` and `documents` are the replica's counts, which each of its ranks knows."""
    speaks_for_replica = mesh.tp.rank == mesh.pp.rank == 0
    counts = [targets * speaks_for_replica, documents * speaks_for_replica, wants_to_stop]
    from_host = torch.tensor([*counts, peak_memory_bytes(loss_sums.device)], dtype=torch.float64)
    squared_norm = torch.stack([loss_sums.new_zeros(()), *squared_norms]).sum(0, keepdim=True)
    figures = torch.cat([loss_sums, squared_norm, from_host.to(loss_sums.device)])
    dist.all_reduce(figures[:-1])
    dist.all_reduce(figures[-1:], dist.ReduceOp.MAX)
    return Totals(*figures.tolist())


def from_all_ranks(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values
