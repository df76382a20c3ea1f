"""Run an optimizer that needs whole matrices, though ZeRO and tensor parallelism have sharded them.

Each parameter has one owner among the ranks of its pipeline stage, which alone keeps its state. In a round, every rank
receives the weight and the gradient of one parameter that it owns, updates it, and sends the weight back: two
all-to-alls, and never more than one whole parameter on a rank.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import Any, NamedTuple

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
from megatron_lite.training.optim.optimizers import Update


class _Holding(NamedTuple):
    """Where one rank's shards of a parameter lie in it."""

    slices: list[tuple[slice, ...]]
    is_first_copy: bool


def assign_owners(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """Each rank's parameters: from the largest down, each goes to the rank that has the fewest elements so far."""
    owned: list[list[str]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for name in sorted(sizes, key=lambda name: -sizes[name]):
        rank = loads.index(min(loads))
        owned[rank].append(name)
        loads[rank] += sizes[name]
    return owned


class WholeMatrices:
    """Building one, and `step`, are collective. The state is kept, and the optimizer runs, on `state_device`."""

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
        trained = {name: spec for name, spec in model.specs.items() if model.weights[name].requires_grad}
        sizes = {name: math.prod(spec.shape) for name, spec in trained.items() if optimizers.takes_whole(spec)}
        owned = assign_owners(sizes, group.size)
        self._rounds: list[tuple[str | None, ...]] = list(zip_longest(*owned))
        self._states = {name: optimizers.new_matrix_states(trained[name], state_device) for name in owned[group.rank]}

        own = {
            name: _Holding([each.slices for each in self._shards(name)], shard.is_first_copy(trained[name], mesh))
            for name, shard in zero_shards.items()
            if name in sizes
        }
        by_rank: list[Any] = [None] * group.size
        dist.all_gather_object(by_rank, own, group.handle)
        self._holdings = {name: [each.get(name, _Holding([], False)) for each in by_rank] for name in self._states}
        self._sends = {name for name, holding in own.items() if holding.is_first_copy}

    @torch.no_grad()
    def step(self, update: Update) -> None:
        """Change the master weights."""
        for names in self._rounds:
            masters = [[each.data for each in self._shards(name)] for name in names]
            outgoing = [
                weights + [each.data for each in self._shards(name, gradient=True)] if name in self._sends else []
                for name, weights in zip(names, masters, strict=True)
            ]
            if (own := names[self._group.rank]) is None:
                nothing: list[list[Tensor]] = [[] for _ in names]
                self._all_to_all(outgoing, nothing)
                self._all_to_all(nothing, masters)
                continue
            spec, holdings = self._model.specs[own], self._holdings[own]
            weight, gradient = torch.empty(2, *spec.shape, dtype=torch.float32, device=self._state_device)
            incoming = [
                [whole[where] for whole in (weight, gradient) for where in slices] if is_first_copy else []
                for slices, is_first_copy in holdings
            ]
            self._all_to_all(outgoing, incoming)
            step = update.for_parameters(self._optimizers.weight_decay(spec), spec.lr_multiplier)
            self._optimizers.update_matrices(spec, weight, gradient.div_(update.divisor), self._states[own], step)
            self._all_to_all([[weight[where] for where in each.slices] for each in holdings], masters)

    def states(self, with_copies: bool = True) -> Iterator[tuple[str, NamedShard]]:
        """This rank's state, with the name of its parameter. That of matrix N of `name` is stored as `name:N:kind`."""
        for name, states in self._states.items():
            if with_copies or not (name == TIED_WEIGHT and self._model.holds_tied_copy):
                for index, state in enumerate(states):
                    for kind, values in state.items():
                        data = torch.atleast_1d(values)
                        whole = Shard((0,) * data.dim(), data)
                        yield name, NamedShard(f"{name}:{index}:{kind}", kind, tuple(data.shape), whole)

    def _shards(self, name: str | None, gradient: bool = False) -> list[Shard]:
        if name is None or (shard := self._zero_shards.get(name)) is None:
            return []
        values = shard.gradient() if gradient and shard.gradient else shard.tensors[WEIGHT]
        return self._model.specs[name].shards(values, self._mesh.axes, shard.start)

    def _all_to_all(self, outgoing: list[list[Tensor]], incoming: list[list[Tensor]]) -> None:
        """For each rank: the tensors to send to it, and those to fill with what it sends."""
        sources, targets = ([each for tensors in side for each in tensors] for side in (outgoing, incoming))
        if self._group.size > 1:
            counts = [[sum(each.numel() for each in tensors) for tensors in side] for side in (incoming, outgoing)]
            received, sent = (torch.empty(sum(each), dtype=torch.float32, device=self._device) for each in counts)
            for view, source in zip(_views(sent, sources), sources, strict=True):
                view.copy_(source)
            dist.all_to_all_single(received, sent, counts[0], counts[1], group=self._group.handle)
            sources = _views(received, targets)
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _views(flat: Tensor, like: list[Tensor]) -> list[Tensor]:
    parts = flat.split([each.numel() for each in like]) if like else ()
    return [part.view(each.shape) for part, each in zip(parts, like, strict=True)]
