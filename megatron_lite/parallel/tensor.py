"""Tensor parallelism as five differentiable operations.

A sublayer runs `reduce_from_region(second(first(copy_to_region(x))))`, where each rank holds some rows of the first
matrix and the matching columns of the second. Outside that region, the residual stream [tokens, hidden] is the same on
every rank, or with sequence parallelism is sharded by tokens. Then no two ranks use a replicated parameter on the same
values, so each holds a part of its gradient, and the engine sums those parts once per step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.parallel.mesh import Group

Collective = Callable[[Tensor, Group], Tensor]


def unchanged(x: Tensor, group: Group) -> Tensor:
    return x.view_as(x)


def all_reduce(x: Tensor, group: Group) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=group.handle)
    return total


def all_gather(x: Tensor, group: Group) -> Tensor:
    joined = x.new_empty(group.size * len(x), *x.shape[1:])
    dist.all_gather_into_tensor(joined, x.contiguous(), group=group.handle)
    return joined


def reduce_scatter(x: Tensor, group: Group) -> Tensor:
    shard = x.new_empty(len(x) // group.size, *x.shape[1:])
    dist.reduce_scatter_tensor(shard, x.contiguous(), group=group.handle)
    return shard


def own_chunk(x: Tensor, group: Group) -> Tensor:
    return x.chunk(group.size)[group.rank]


def start_sum(x: Tensor, group: Group, scatter: bool) -> Callable[[], Tensor]:
    """Start an all-reduce or a reduce-scatter, which may overwrite `x`. The function returned waits for the result."""
    assert group.handle is not None
    if torch.compiler.is_compiling():  # it traces no `async_op`, and torch's wrappers of these operators wait at once
        operators, name = torch.ops._c10d_functional, group.handle.group_name
        if scatter:
            pending = operators.reduce_scatter_tensor(x, "sum", group.size, name)
        else:
            pending = operators.all_reduce(x, "sum", name)
        return lambda: operators.wait_tensor(pending)

    if scatter:
        total = x.new_empty(len(x) // group.size, *x.shape[1:])
        work = dist.reduce_scatter_tensor(total, x, group=group.handle, async_op=True)
    else:
        total, work = x, dist.all_reduce(x, group=group.handle, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return total

    return wait


class Exchange(torch.autograd.Function):
    """One collective on the way forward, and another for the gradient."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Group, forward: Collective, backward: Collective) -> Tensor:
        ctx.group, ctx.collective = group, backward
        return forward(x, group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.collective(gradient, ctx.group), None, None, None


@dataclass(frozen=True)
class TensorParallel:
    group: Group = field(default_factory=Group)
    sequence_parallel: bool = False

    @property
    def rank(self) -> int:
        return self.group.rank

    @property
    def size(self) -> int:
        return self.group.size

    def copy_to_region(self, x: Tensor) -> Tensor:
        """Megatron's f: into the tensor-parallel region, where every rank needs every token."""
        return self.all_gather(x) if self.sequence_parallel else self.all_reduce_grad(x)

    enter = copy_to_region  # its released name

    def start_input_grad_reduce(self, gradient: Tensor) -> Callable[[], Tensor]:
        """The backward pass of `copy_to_region`, asynchronously."""
        return start_sum(gradient, self.group, scatter=self.sequence_parallel)

    def reduce_from_region(self, x: Tensor) -> Tensor:
        """Megatron's g: sum the ranks' partial results, back into the residual stream."""
        if self.sequence_parallel:
            return self._exchange(x, reduce_scatter, all_gather)
        return self._exchange(x, all_reduce, unchanged)

    def all_reduce(self, x: Tensor) -> Tensor:
        """Add up partial results inside the region, where each rank goes on to use the sum in its own way."""
        return self._exchange(x, all_reduce, all_reduce)

    def all_gather(self, x: Tensor) -> Tensor:
        """Join the ranks' tensors along the first axis, for each rank to use in its own way."""
        return self._exchange(x, all_gather, reduce_scatter)

    def all_reduce_grad(self, x: Tensor) -> Tensor:
        """Mark a tensor that is equal on all ranks and that each uses in its own way: its gradient is their sum."""
        return x if self.sequence_parallel else self._exchange(x, unchanged, all_reduce)

    def gather_sequence(self, x: Tensor) -> Tensor:
        """All tokens of a tensor that is laid out as the residual stream is, for every rank to use in the same way."""
        return self._exchange(x, all_gather, own_chunk) if self.sequence_parallel else x

    def local_tokens(self, x: Tensor) -> Tensor:
        """The part of [tokens, ...] that this rank's residual stream holds."""
        return x.chunk(self.size)[self.rank] if self.sequence_parallel else x

    def _exchange(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return x if self.size == 1 else Exchange.apply(x, self.group, forward, backward)
