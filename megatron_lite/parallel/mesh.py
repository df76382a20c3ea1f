"""The ranks of a job as a pipeline x data x tensor mesh."""

from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

GROUP_TIMEOUT = timedelta(days=20)  # a rank may rightly wait for hours; it is the watchdog that ends a hang


@dataclass(frozen=True)
class Group:
    """The ranks along one axis of the mesh. The default is a rank alone."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None


@dataclass(frozen=True)
class Mesh:
    pp: Group = Group()
    dp: Group = Group()
    tp: Group = Group()
    embedding: Group = Group()
    """The first and the last stage, which each hold a tied embedding."""


def build_mesh(tensor_size: int, pipe_size: int) -> Mesh:
    """Collective. Tensor ranks are neighbours, since they talk the most and should share a machine."""
    ranks = torch.arange(dist.get_world_size()).view(pipe_size, -1, tensor_size)
    return Mesh(
        pp=_group_along(ranks, 0),
        dp=_group_along(ranks, 1),
        tp=_group_along(ranks, 2),
        embedding=_group_along(ranks[[0, -1]], 0) if pipe_size > 1 else Group(),
    )


def _group_along(ranks: torch.Tensor, axis: int) -> Group:
    own = Group()
    for members in ranks.movedim(axis, -1).flatten(0, 1).tolist():
        is_everyone = len(members) == dist.get_world_size()
        handle = dist.group.WORLD if is_everyone else dist.new_group(members, timeout=GROUP_TIMEOUT)
        if dist.get_rank() in members:
            own = Group(members.index(dist.get_rank()), len(members), handle)
    return own
