"""The ranks of a job as one `DeviceMesh`, whose named axes are the kinds of parallelism."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

GROUP_TIMEOUT = timedelta(days=20)  # a rank may rightly wait for hours; it is the watchdog that ends a hang

AXES = ("pp", "edp", "ep", "cp", "tp")
"""Outermost first. Tensor-parallel ranks are neighbours, since they communicate the most and should share a node.

The data-parallel ranks are `edp` x `ep`: along `ep` they hold different experts, and along `edp` the same.
Along `cp` they have the same samples and the same weights, but other tokens of each row.
"""


@dataclass(frozen=True)
class Group:
    """A process group, and this rank's place in it. The default is a rank alone."""

    rank: int = 0
    size: int = 1
    handle: dist.ProcessGroup | None = None

    @classmethod
    def of(cls, handle: dist.ProcessGroup | None) -> "Group":
        return cls() if handle is None else cls(dist.get_rank(handle), dist.get_world_size(handle), handle)


class Mesh:
    """Building one is collective. `sizes` gives the axes of more than one rank, and `edp` takes the rest."""

    def __init__(self, device_type: str, sizes: Mapping[str, int]) -> None:
        sizes = {"edp": dist.get_world_size() // math.prod(sizes.values()), **sizes}
        ranks = torch.arange(dist.get_world_size(), device="cpu").view([sizes.get(axis, 1) for axis in AXES])
        # `init_device_mesh` would give its groups torch's default timeout.
        groups = [handle for axis in AXES if (handle := _new_groups(ranks, axis)) is not None]
        self.device_mesh = DeviceMesh.from_group(groups, device_type, ranks, mesh_dim_names=AXES)
        self.axes = {axis: Group.of(self.device_mesh.get_group(axis)) for axis in AXES}
        self.pp, self.edp, self.ep, self.cp, self.tp = self.axes.values()
        self.dp = self.new_group("edp", "ep") if self.ep.size > 1 else self.edp
        """The ranks that read other samples."""
        self.dp_cp = self.new_group("edp", "ep", "cp") if self.cp.size > 1 else self.dp
        """Those that hold the same weights. Gradients are averaged over them, and ZeRO shards across them."""
        self.edp_cp = self.dp_cp
        """The same for the experts."""
        if self.ep.size > 1:
            self.edp_cp = self.new_group("edp", "cp") if self.cp.size > 1 else self.edp
        self.counts_rows = self.tp.rank == self.cp.rank == 0
        """Several ranks have the same figures for a row, such as its loss. This is the one that reports them."""
        self.embedding = Group.of(_new_groups(ranks[[0, -1]], "pp") if self.pp.size > 1 else None)
        """The first and the last pipeline stage, which each hold a tied embedding."""

    def new_group(self, *axes: str) -> Group:
        """Collective: the ranks that differ from this one only along `axes`."""
        return Group.of(_new_groups(self.device_mesh.mesh, *axes))


def _new_groups(ranks: torch.Tensor, *axes: str) -> dist.ProcessGroup | None:
    """Make a group of each slice of `ranks` along `axes`. Returns this rank's, if it is in one."""
    dims = [AXES.index(axis) for axis in axes]
    slices = ranks.movedim(dims, list(range(-len(dims), 0))).reshape(-1, math.prod(ranks.shape[dim] for dim in dims))
    own = None
    for members in slices.tolist():
        is_everyone = len(members) == dist.get_world_size()
        handle = dist.group.WORLD if is_everyone else dist.new_group(members, timeout=GROUP_TIMEOUT)
        if dist.get_rank() in members:
            own = handle
    return own
