"""Run an optimizer that needs whole matrices, though ZeRO and tensor and expert parallelism have sharded them.

Each matrix has one owner among the ranks of its pipeline stage, which alone keeps its state. A step has a few rounds.
In each, one all-to-all brings every owner the weights and the gradients of some of its matrices, all owners update
theirs at once, and a second all-to-all returns the weights.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache
from itertools import groupby, zip_longest
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.checkpoint import WEIGHT, NamedShard
from megatron_lite.model import LanguageModel
from megatron_lite.model.stack import TIED_WEIGHT
from megatron_lite.parallel.mesh import Mesh
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.engine.zero_shards import ZeroShard
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.base import OptimizerStep, State
from megatron_lite.training.optim.matrices import Matrix, Region, matrices_in
from megatron_lite.training.optim.optimizers import Update

ROUND_ELEMENTS = 1 << 25
"""The most that an owner updates in a round, unless one matrix is larger."""

ROUND_BYTES_PER_ELEMENT = 24
"""The weight and the gradient in fp32: assembled, and in the two buffers of the all-to-all."""

Key = TypeVar("Key", bound=Hashable)


class _Id(NamedTuple):
    """Matrix `number` of the parameter `name`."""

    name: str
    number: int


class _Stack(NamedTuple):
    """An owner's matrices that one call updates, since they have the same shape, rate and decay."""

    matrices: list[_Id]
    shape: tuple[int, int, int]
    state: State


class _Round(NamedTuple):
    held: list[list[_Id]]
    """By owner, the matrices of which this rank holds a part."""
    stacks: list[_Stack]


def assign_owners(sizes: Mapping[Key, int], holders: Mapping[Key, Sequence[int]], ranks: int) -> list[list[Key]]:
    """Each rank's matrices, so that all have about as many elements, and few must travel.

    From the largest down, each goes to the least loaded of the ranks that hold a part of it, up to an equal share.
    Those that are left over go to the least loaded of all.
    """
    owned: list[list[Key]] = [[] for _ in range(ranks)]
    loads, share, left_over = [0] * ranks, sum(sizes.values()) / ranks, []
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        rank = min(holders[key], key=lambda each: loads[each])
        if loads[rank] + sizes[key] <= share:
            owned[rank].append(key)
            loads[rank] += sizes[key]
        else:
            left_over.append(key)
    by_load = sorted((load, rank) for rank, load in enumerate(loads))
    for key in left_over:
        load, rank = by_load[0]
        owned[rank].append(key)
        heapq.heapreplace(by_load, (load + sizes[key], rank))
    return owned


class WholeMatrices:
    """Building one, and `step`, are collective. The optimizer runs on `device`, wherever its state is kept."""

    def __init__(
        self,
        model: LanguageModel,
        mesh: Mesh,
        zero_shards: Mapping[str, ZeroShard],
        optimizers: Optimizers,
        device: torch.device,
        state_device: torch.device,
    ) -> None:
        self._model, self._mesh, self._zero_shards, self._optimizers = model, mesh, zero_shards, optimizers
        self._device, self._state_device = device, state_device
        self._group = group = mesh.new_group(*(axis for axis in mesh.axes if axis != "pp"))
        self._matrices = {
            _Id(name, number): matrix
            for name, spec in model.specs.items()
            if model.weights[name].requires_grad and optimizers.takes_whole(spec)
            for number, matrix in enumerate(matrices_in(spec.sharding))
        }
        self._sizes = {key: math.prod(matrix.region.shape) for key, matrix in self._matrices.items()}
        self._in_shards: dict[_Id, list[tuple[int, Matrix]]] = {}
        """This rank's parts of each matrix: in which of the parameter's shards, and where in that."""
        self._regions = self._find_parts()
        """For each matrix and each rank that holds parts of it, where those lie in the matrix."""

        owned = assign_owners(self._sizes, {key: list(ranks) for key, ranks in self._regions.items()}, group.size)
        self._senders = {key: _senders(self._regions[key], rank) for rank, keys in enumerate(owned) for key in keys}
        self._rounds = [
            _Round(
                [[key for key in keys if key in self._in_shards] for keys in by_owner],
                self._stacks(by_owner[group.rank]),
            )
            for by_owner in zip_longest(*map(self._in_rounds, owned), fillvalue=())
        ]

    @torch.no_grad()
    def step(self, update: Update) -> None:
        """Change the master weights."""
        for each in self._rounds:
            self._run(each, update)

    def states(self, with_copies: bool = True) -> Iterator[tuple[str, NamedShard]]:
        """This rank's state, with the name of its parameter. That of matrix N of `name` is stored as `name:N:kind`."""
        for stack in (stack for each in self._rounds for stack in each.stacks):
            for index, (name, number) in enumerate(stack.matrices):
                if with_copies or not (name == TIED_WEIGHT and self._model.holds_tied_copy):
                    for kind, values in stack.state.items():
                        data = torch.atleast_1d(values[index])
                        whole = Shard((0,) * data.dim(), data)
                        yield name, NamedShard(f"{name}:{number}:{kind}", kind, tuple(data.shape), whole)

    def _run(self, this: _Round, update: Update) -> None:
        shards = cache(self._shards)

        def own_parts(key: _Id, gradient: bool) -> list[Tensor]:
            return [part.of(shards(key.name, gradient)[index].data) for index, part in self._in_shards[key]]

        sent = [[key for key in keys if self._group.rank in self._senders[key]] for keys in this.held]
        outgoing = [[each for key in keys for each in own_parts(key, False) + own_parts(key, True)] for keys in sent]
        masters = [[each for key in keys for each in own_parts(key, False)] for keys in this.held]

        wholes = [torch.empty(2, *stack.shape, dtype=torch.float32, device=self._device) for stack in this.stacks]
        incoming: list[list[Tensor]] = [[] for _ in this.held]
        updated: list[list[Tensor]] = [[] for _ in this.held]
        for stack, (weights, gradients) in zip(this.stacks, wholes, strict=True):
            for key, weight, gradient in zip(stack.matrices, weights, gradients, strict=True):
                for rank, regions in self._regions[key].items():
                    updated[rank] += [region.of(weight) for region in regions]
                    if rank in self._senders[key]:
                        incoming[rank] += [region.of(whole) for whole in (weight, gradient) for region in regions]

        self._all_to_all(outgoing, incoming)
        for stack, (weights, gradients) in zip(this.stacks, wholes, strict=True):
            self._update(stack, weights, gradients, update)
        self._all_to_all(updated, masters)

    def _update(self, stack: _Stack, weights: Tensor, gradients: Tensor, update: Update) -> None:
        assert self._optimizers.matrix is not None
        state = {kind: values.to(self._device) for kind, values in stack.state.items()}  # a copy only if offloaded
        step, divisor = self._step_of(stack.matrices[0], update)
        self._optimizers.matrix.update_stack(weights, gradients.div_(divisor), state, step)
        for kind, values in stack.state.items():
            values.copy_(state[kind])

    def _all_to_all(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """For each rank: the tensors to send to it, and those to fill with what it sends. A rank's own are copied."""
        own = self._group.rank
        _copy(incoming[own], outgoing[own])
        if self._group.size == 1:
            return
        sides = [[[] if rank == own else each for rank, each in enumerate(side)] for side in (incoming, outgoing)]
        targets, sources = ([each for tensors in side for each in tensors] for side in sides)
        counts = [[sum(each.numel() for each in tensors) for tensors in side] for side in sides]
        received, sent = (torch.empty(sum(each), dtype=torch.float32, device=self._device) for each in counts)
        _copy(_views(sent, sources), sources)
        dist.all_to_all_single(received, sent, counts[0], counts[1], group=self._group.handle)
        _copy(targets, _views(received, targets))

    def _find_parts(self) -> dict[_Id, dict[int, tuple[Region, ...]]]:
        own, shards = {}, cache(self._shards)
        for key, matrix in self._matrices.items():
            overlaps = enumerate(map(matrix.overlap, shards(key.name, False)))
            if found := [(index, *overlap) for index, overlap in overlaps if overlap]:
                self._in_shards[key] = [(index, part) for index, part, _ in found]
                own[key] = tuple(region for *_, region in found)
        by_rank: list[Any] = [None] * self._group.size
        dist.all_gather_object(by_rank, own, self._group.handle)
        regions: dict[_Id, dict[int, tuple[Region, ...]]] = defaultdict(dict)
        for rank, held in enumerate(by_rank):
            for key, each in held.items():
                regions[key][rank] = each
        return regions

    def _in_rounds(self, owned: list[_Id]) -> list[list[_Id]]:
        """The largest first, so that in each round all owners have about the same work."""
        rounds: list[list[_Id]] = []
        room = 0
        for key in sorted(owned, key=lambda key: (-self._sizes[key], self._kind(key))):
            if self._sizes[key] > room:
                rounds.append([])
                room = ROUND_ELEMENTS
            rounds[-1].append(key)
            room -= self._sizes[key]
        return rounds

    def _stacks(self, owned: Sequence[_Id]) -> list[_Stack]:
        stacks = []
        for (shape, *_), alike in groupby(owned, self._kind):
            keys = list(alike)
            state = self._optimizers.new_matrix_state(len(keys), shape, self._state_device)
            stacks.append(_Stack(keys, (len(keys), *shape), state))
        return stacks

    def _kind(self, key: _Id) -> tuple[tuple[int, int], OptimizerStep, float]:
        return self._matrices[key].region.shape, *self._step_of(key, Update(1.0, 1.0, 0))

    def _step_of(self, key: _Id, update: Update) -> tuple[OptimizerStep, float]:
        return self._optimizers.matrix_step(self._model.specs[key.name], key.number, update)

    def _shards(self, name: str, gradient: bool) -> list[Shard]:
        if (shard := self._zero_shards.get(name)) is None:
            return []
        values = shard.gradient() if gradient and shard.gradient else shard.tensors[WEIGHT]
        return self._model.specs[name].shards(values, self._mesh.axes, shard.start)


def _senders(regions: Mapping[int, tuple[Region, ...]], owner: int) -> set[int]:
    """One of each set of ranks that hold the same parts: the owner itself if it can be, else not always the first."""
    copies = defaultdict(list)
    for rank, own in regions.items():
        copies[own].append(rank)
    return {owner if owner in ranks else ranks[owner % len(ranks)] for ranks in copies.values()}


def _copy(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)


def _views(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like]) if like else ()
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]
