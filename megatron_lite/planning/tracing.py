"""Find what a block costs by running it, forward and backward, on tensors that have shapes but no memory.

So a block type needs no formula here, and the figures follow every change to its code.
"""

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.config import NeoXArgs
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, Context, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.recompute_activations import recompute_activations
from megatron_lite.parallel import tensor as collectives
from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.tensor import Collective, TensorParallel

_LOOPED_TOKENS = 16  # a reference scan takes a Python step for each token, and its memory is linear in them


class BlockCost(NamedTuple):
    """Bytes on one rank, for one sample."""

    kept: float
    """From the forward pass until the backward pass."""
    peak: float
    """At the fullest moment of either, without the weights' gradients."""
    sent: float
    """To the other tensor ranks, in both."""
    allocations: tuple[float, ...]
    """The size of each tensor that they make."""
    discarded: tuple[float, ...]
    """The sizes of those that the forward pass has freed again by its end."""


def trace_block(args: NeoXArgs, depth: int, layout: LayoutConfig, dtype: torch.dtype, on_gpu: bool) -> BlockCost:
    """The CPU's kernels stand in for a GPU's: they keep the same tensors, except that those fuse attention dropout."""
    forced = {name: backend for name, backend in args.kernels.kernel_backends.items() if backend == "reference"}
    kernels = KernelSelector(torch.device("cpu"), dtype, args.loss.document_masking, forced)
    tp = _FakeTensorParallel(Group(size=layout.tensor_size), layout.sequence_parallel and layout.tensor_size > 1)
    layout = layout.model_copy(update={"partition_activations": False})

    # A stage from the middle of a longer model has neither embedding nor head.
    keys = args.model.keys_for_layers([depth] * 3) | ({"attention_dropout": 0.0} if on_gpu else {})
    config = args.model.with_keys(**keys)
    model = LanguageModel(Build(config, kernels, args.kernels, layout, tp), range(1, 2))
    adapt(model, args.adaptation)
    if not on_gpu:
        recompute_activations(model, args.kernels)

    is_looped = any(
        each.operation in ("selective_scan", "ssd") for each in kernels.choices if each.backend == "reference"
    )
    seq_length = args.batch.seq_length or config.max_position_embeddings
    length = _LOOPED_TOKENS if is_looped else seq_length
    length += -length % tp.size
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                spec = vars(weight)["spec"]
                values = torch.empty(spec.sharding.local_shape(tp.size), dtype=torch.float32 if spec.fp32 else dtype)
                setattr(module, name, torch.nn.Parameter(values, weight.requires_grad))
            module._buffers.update({name: fake.from_tensor(each) for name, each in module.named_buffers(recurse=False)})
        x = tp.local_tokens(torch.empty(length, config.hidden_size, dtype=dtype)).clone().requires_grad_()
        documents = torch.zeros(1, length, dtype=torch.int32) if args.loss.document_masking else None

        with _Recorder([x, *model.parameters()]) as recorder:
            y = model.transform(x, Context((1, length), documents))
            forward = [size for _, size in recorder.entries]
            y.backward(torch.empty_like(y))
        changes = recorder.changes_without([weight.grad for weight in model.parameters() if weight.grad is not None])
    scale = seq_length / length
    allocations = tuple(scale * size for size in changes if size > 0)
    discarded = tuple(-scale * size for size in forward if size < 0)
    kept, peak, sent = (scale * figure for figure in (sum(forward), max(accumulate(changes)), sum(tp.sent)))
    return BlockCost(kept, peak, sent, allocations, discarded)


class _Recorder(TorchDispatchMode):
    """Notes when each storage appears, and when it is freed."""

    def __init__(self, existing: list[Tensor]) -> None:
        super().__init__()
        self.entries: list[tuple[int, int]] = []
        """A storage's number, and the change in bytes."""
        self._numbers = weakref.WeakKeyDictionary({each.untyped_storage(): -1 for each in existing})

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        for storage in (each.untyped_storage() for each in tree_leaves(result) if isinstance(each, Tensor)):
            if storage not in self._numbers:
                number = self._numbers[storage] = len(self.entries)
                self.entries.append((number, storage.nbytes()))
                weakref.finalize(storage, self.entries.append, (number, -storage.nbytes()))
        return result

    def changes_without(self, tensors: list[Tensor]) -> list[int]:
        left_out = {self._numbers[each.untyped_storage()] for each in tensors}
        return [size for number, size in self.entries if number not in left_out]


@dataclass(frozen=True)
class _FakeTensorParallel(TensorParallel):
    """Tensor parallelism without the other ranks: a collective only gives a result of the right shape."""

    sent: list[float] = field(default_factory=list)

    def _exchange(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return super()._exchange(x, self._in_place_of(forward), self._in_place_of(backward))

    def start_input_grad_reduce(self, gradient: Tensor) -> Callable[[], Tensor]:
        collective = collectives.reduce_scatter if self.sequence_parallel else collectives.all_reduce
        total = self._in_place_of(collective)(gradient, self.group)
        result = total if self.sequence_parallel else gradient  # the all-reduce is in place
        return lambda: result

    def _in_place_of(self, collective: Collective) -> Collective:
        def pretend(x: Tensor, group: Group) -> Tensor:
            rows: dict[Collective, int] = {
                collectives.all_gather: len(x) * self.size,
                collectives.reduce_scatter: len(x) // self.size,
            }
            result = x.new_empty(rows.get(collective, len(x)), *x.shape[1:])
            rounds = 2 if collective is collectives.all_reduce else 1
            self.sent.append(rounds * ring_share(self.size) * max(x.nbytes, result.nbytes))
            return result

        return collective if collective is collectives.unchanged else pretend


def ring_share(ranks: int) -> float:
    """The part of a tensor that each rank sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return (ranks - 1) / ranks
