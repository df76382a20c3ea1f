"""Context parallelism: each rank has a contiguous part of every row, and reads the same weights as the others.

Around an operation that spans tokens, one all-to-all gives each rank whole rows for some of the heads, and another
brings its own tokens back (Jacobs et al. 2023). So kernels, windows and document boundaries stay as they are.

Gradients are averaged over these ranks, as over the data-parallel ones. Every backward pass here is therefore that of
the sum of the ranks' losses.
"""

import math
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.tensor import Collective, Exchange, all_gather, all_reduce, own_chunk, reduce_scatter


def all_to_all(x: Tensor, group: Group) -> Tensor:
    """[ranks, ...]: what goes to each rank, to what came from each."""
    received = x.new_empty(x.shape)
    dist.all_to_all_single(received, x.contiguous(), group=group.handle)
    return received


def times_ranks(gradient: Tensor, group: Group) -> Tensor:
    """The all-reduce of a tensor that is equal on all ranks."""
    return gradient * group.size


def own_chunk_times_ranks(gradient: Tensor, group: Group) -> Tensor:
    """Likewise its reduce-scatter."""
    return own_chunk(gradient, group) * group.size


@dataclass(frozen=True)
class ContextParallel:
    """Tensors are [batch, tokens, ...]. With one rank, every method returns what it is given."""

    group: Group = field(default_factory=Group)

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def size(self) -> int:
        return self.group.size

    def to_heads(self, x: Tensor, axis: int = 2) -> Tensor:
        """This rank's tokens of all heads, to whole rows of its heads. `axis` runs over heads, or over channels.

        Heads that the ranks cannot share equally, such as the keys of grouped-query attention, are repeated first.
        """
        if self.size == 1:
            return x
        if (copies := self.size // math.gcd(self.size, x.shape[axis])) > 1:
            x = x.unsqueeze(axis + 1).expand(*x.shape[: axis + 1], copies, *x.shape[axis + 1 :]).flatten(axis, axis + 1)
        return _joined(self._exchange(self._split(x, axis), all_to_all, all_to_all), 1)

    def to_tokens(self, x: Tensor) -> Tensor:
        """The way back."""
        return x if self.size == 1 else _joined(self._exchange(self._split(x, 1), all_to_all, all_to_all), 2)

    def own_heads(self, values: Tensor, axis: int = 0) -> Tensor:
        """This rank's part of a parameter that has a value for each head or channel."""
        return values if self.size == 1 else values.chunk(self.size, axis)[self.rank]

    def own_tokens(self, rows: Tensor) -> Tensor:
        return self.own_heads(rows, 1)

    def copied(self, part: Tensor) -> Tensor:
        """For a part of a projection whose other parts go to `to_heads`. A saved view would keep those twice."""
        return part if self.size == 1 else part.contiguous()

    def tokens_before(self, x: Tensor, count: int) -> Tensor:
        """The `count` tokens before this rank's first, with zeros before the start of a row."""
        ends = x[:, -count:]
        return F.pad(self.gather(ends), (0, 0, count, 0)).narrow(1, self.rank * ends.shape[1], count)

    def gather(self, x: Tensor, used_alike: bool = False) -> Tensor:
        """Whole rows. If all ranks go on to compute the same from them, the backward pass need not communicate."""
        backward = own_chunk_times_ranks if used_alike else reduce_scatter
        return x if self.size == 1 else _joined(self._exchange(x[None], all_gather, backward), 1)

    def all_reduce(self, x: Tensor, used_alike: bool = False) -> Tensor:
        return x if self.size == 1 else self._exchange(x, all_reduce, times_ranks if used_alike else all_reduce)

    def reduce_scatter(self, rows: Tensor) -> Tensor:
        """This rank's tokens of the sum over the ranks."""
        return rows if self.size == 1 else self._exchange(self._split(rows, 1), reduce_scatter, all_gather).squeeze(0)

    def _split(self, x: Tensor, axis: int) -> Tensor:
        return x.unflatten(axis, (self.size, -1)).movedim(axis, 0)

    def _exchange(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return Exchange.apply(x, self.group, forward, backward)


def _joined(by_rank: Tensor, axis: int) -> Tensor:
    """[ranks, ...] to the ranks' tensors, concatenated along `axis`."""
    return torch.movedim(by_rank, 0, axis).flatten(axis, axis + 1)
