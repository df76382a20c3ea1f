"""Find what a block costs by running it, forward and backward, on tensors that have shapes but no memory.

So a block type needs no formula here, and the figures follow every change to its code.
"""

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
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
from megatron_lite.kernels.backend import Kernel
from megatron_lite.kernels.operations import OPERATIONS
from megatron_lite.model import Build, Context, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.linear import LinearFunction, Matmuls
from megatron_lite.model.recompute_activations import recompute_activations
from megatron_lite.parallel import tensor as collectives
from megatron_lite.parallel.context import ContextParallel, all_to_all
from megatron_lite.parallel.expert import ExpertParallel
from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.tensor import Collective, TensorParallel
from megatron_lite.planning.operators import Access, Launch, OperatorCall, describe_call, fused, launch_of
from megatron_lite.utils.errors import UserError

UNFUSED_BACKENDS = ("reference", "chunked")

_SCANS = ("selective_scan", "ssd", "gated_delta_rule", "trapezoidal_scan")
_LOOPED_TOKENS = 16  # a reference scan takes a Python step for each token, and its memory is linear in them


class BlockCost(NamedTuple):
    """On one rank, for one sample. The sizes are in bytes."""

    kept: float
    """From the forward pass until the backward pass."""
    peak: float
    """At the fullest moment of either, without the weights' gradients."""
    sent: float
    """To the other tensor-parallel ranks, in both."""
    dispatched: float
    """To the other expert-parallel ranks, in both, if the load is even."""
    exchanged: float
    """To the other context-parallel ranks, in both."""
    allocations: tuple[float, ...]
    """The size of each tensor that they make."""
    discarded: tuple[float, ...]
    """The sizes of those that the forward pass has freed again by its end."""
    launches: tuple[Launch, ...]
    """The kernels of both passes, with what activation checkpointing repeats."""
    repeats: float
    """How often they run. It is 1 unless a layer loops over its tokens, and was traced on a few of them."""


class UntraceableLayer(Exception):
    """It reads a tensor's values, or its shapes depend on them. It may train well all the same."""


def trace_block(
    args: NeoXArgs,
    depth: int,
    layout: LayoutConfig,
    dtype: torch.dtype,
    on_gpu: bool,
    float8: frozenset[str] = frozenset(),
) -> BlockCost:
    """`float8` names the block's linear layers that use it."""
    forced = {name: backend for name, backend in args.kernels.kernel_backends.items() if backend in UNFUSED_BACKENDS}
    kernels = (_GpuKernels if on_gpu else KernelSelector)(
        torch.device("cpu"), dtype, args.loss.document_masking, forced
    )
    tp = _FakeTensorParallel(Group(size=layout.tensor_size), layout.sequence_parallel and layout.tensor_size > 1)
    ep = _FakeExpertParallel(Group(size=layout.expert_size))
    cp = _FakeContextParallel(Group(size=layout.context_size))
    layout = layout.model_copy(update={"partition_activations": False})

    # A stage from the middle of a longer model has neither embedding nor head.
    keys = args.model.keys_for_layers([depth] * 3) | ({"attention_dropout": 0.0} if on_gpu else {})
    config = args.model.with_keys(**keys)
    model = LanguageModel(Build(config, kernels, args.kernels, layout, tp, ep=ep), range(1, 2))
    adapt(model, args.adaptation)
    if not on_gpu:
        recompute_activations(model, args.kernels)
    (block,) = model.layers
    for name in float8:
        block.get_submodule(name).matmuls = _Float8Matmuls(args.precision.float8_recipe != "rowwise_with_gw_hp")

    is_looped = any(each.operation in _SCANS for each in kernels.choices if each.backend == "reference")
    seq_length = args.batch.seq_length or config.max_position_embeddings
    length = _LOOPED_TOKENS if is_looped else seq_length
    length += -length % (ranks := tp.size * cp.size)
    with FakeTensorMode(allow_non_fake_inputs=True) as fake:
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                spec = vars(weight)["spec"]
                values = torch.empty(spec.local_shape(model.axes), dtype=torch.float32 if spec.fp32 else dtype)
                setattr(module, name, torch.nn.Parameter(values, weight.requires_grad))
            module._buffers.update({name: fake.from_tensor(each) for name, each in module.named_buffers(recurse=False)})
        x = tp.local_tokens(torch.empty(length // cp.size, config.hidden_size, dtype=dtype)).clone().requires_grad_()
        documents = torch.zeros(1, length, dtype=torch.int32) if args.loss.document_masking else None

        with _needing_no_values(config.layers[1].name), _Recorder(x, list(model.parameters())) as recorder:
            y = model.transform(x, Context((1, length), documents).sharded(cp))
            forward = [size for _, size in recorder.entries]
            forward_flops = sum(call.flops for call in recorder.calls)
            y.backward(torch.empty_like(y))
        gradients = {recorder.number(weight.grad) for weight in model.parameters() if weight.grad is not None}
        changes = [size for number, size in recorder.entries if number not in gradients]
    calls = fused(recorder.calls) if args.kernels.compile else recorder.calls
    launches = [launch_of(call, recorder.per_sample - gradients) for call in calls]
    if not is_looped and (unseen := block.flops_per_token(length) * length / ranks - forward_flops) > 0:
        # The layer declares more FLOPs than the trace shows, so it has a kernel of its own.
        launches.append(Launch("fused", (3 + layout.checkpoint_activations) * unseen, 0, 0))
    scale = seq_length / length
    allocations = tuple(scale * size for size in changes if size > 0)
    discarded = tuple(-scale * size for size in forward if size < 0)
    kept, peak = scale * sum(forward), scale * max(accumulate(changes))
    sent, dispatched, exchanged = (scale * sum(each) for each in (tp.sent, ep.sent, cp.sent))
    return BlockCost(kept, peak, sent, dispatched, exchanged, allocations, discarded, tuple(launches), scale)


@contextmanager
def _needing_no_values(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # fake tensors raise errors of many kinds
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise UntraceableLayer(f"the layer '{name}' cannot run on tensors that have no values ({cause})") from error


class _Recorder(TorchDispatchMode):
    """Notes each operator, and when each storage appears and is freed."""

    def __init__(self, x: Tensor, weights: list[torch.nn.Parameter]) -> None:
        super().__init__()
        self.entries: list[tuple[int, int]] = []
        """A storage's number, and the change in bytes."""
        self.calls: list[OperatorCall] = []
        self._numbers = weakref.WeakKeyDictionary(
            {each.untyped_storage(): -index for index, each in enumerate([x, *weights], start=1)}
        )
        self.per_sample = {self.number(x)}
        """The storages that derive from the block's input."""

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        inputs, outputs = ([each for each in tree_leaves(tree) if isinstance(each, Tensor)] for tree in (args, result))
        new = dict.fromkeys(each.untyped_storage() for each in outputs if each.untyped_storage() not in self._numbers)
        for storage in new:
            number = self._numbers[storage] = len(self.entries)
            self.entries.append((number, storage.nbytes()))
            weakref.finalize(storage, self.entries.append, (number, -storage.nbytes()))
        if any(self.number(each) in self.per_sample for each in inputs):
            self.per_sample.update(map(self.number, outputs))
        if (new or operator._schema.is_mutable) and "empty" not in operator.name():  # views cost nothing
            reads, writes = map(self._access, inputs), map(self._access, outputs)
            self.calls.append(describe_call(operator.name(), args, result, reads, writes))
        return result

    def number(self, tensor: Tensor) -> int | None:
        return self._numbers.get(tensor.untyped_storage())

    def _access(self, tensor: Tensor) -> Access:
        distinct = math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
        return Access(self.number(tensor), distinct * tensor.itemsize)


class _GpuKernels(KernelSelector):
    """Our Triton kernels, whose shapes are known without Triton. For attention the CPU's stands in for flash attention,
    which keeps the same tensors."""

    def select(self, operation_name: str, fused: bool = True, **needs: Any) -> Kernel:
        triton = next((each for each in OPERATIONS[operation_name].backends if each.name == "triton"), None)
        if triton and fused and operation_name not in (*self._forced, "attention"):
            return triton.load()
        return super().select(operation_name, fused, **needs)


class _Float8Matmuls(Matmuls):
    """The operators that torchao's dynamic scaling runs, so that a plan does not need torchao."""

    def __init__(self, casts_for_weight_gradient: bool) -> None:
        self._casts_for_weight_gradient = casts_for_weight_gradient

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return LinearFunction.apply(x.flatten(0, -2), weight, bias, self, None, None).view(*x.shape[:-1], -1)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        y = _float8_matmul(x, weight.T)
        return y if bias is None else y + bias

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return _float8_matmul(gradient, weight)

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        return _float8_matmul(gradient.T, x) if self._casts_for_weight_gradient else gradient.T @ x


def _float8_matmul(left: Tensor, right: Tensor) -> Tensor:
    dtype, operands, scales = torch.float8_e4m3fn, [], []
    for each in (left, right):
        scales.append(scale := each.abs().max().float() / torch.finfo(dtype).max)
        operands.append((each.float() / scale).clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype))
    return torch._scaled_mm(operands[0], operands[1], scales[0], scales[1], out_dtype=left.dtype)


def _in_place_of(collective: Collective, sent: list[float]) -> Collective:
    """Without the other ranks: it only gives a result of the right shape, and notes the bytes that it would send."""

    def pretend(x: Tensor, group: Group) -> Tensor:
        rows: dict[Collective, int] = {
            collectives.all_gather: len(x) * group.size,
            collectives.reduce_scatter: len(x) // group.size,
        }
        result = x.new_empty(rows.get(collective, len(x)), *x.shape[1:])
        rounds = 2 if collective is collectives.all_reduce else 1
        sent.append(rounds * ring_share(group.size) * max(x.nbytes, result.nbytes))
        return result

    communicates = (collectives.all_gather, collectives.reduce_scatter, collectives.all_reduce, all_to_all)
    return pretend if collective in communicates else collective


@dataclass(frozen=True)
class _FakeTensorParallel(TensorParallel):
    sent: list[float] = field(default_factory=list)

    def _exchange(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return super()._exchange(x, _in_place_of(forward, self.sent), _in_place_of(backward, self.sent))

    def start_input_grad_reduce(self, gradient: Tensor) -> Callable[[], Tensor]:
        collective = collectives.reduce_scatter if self.sequence_parallel else collectives.all_reduce
        total = _in_place_of(collective, self.sent)(gradient, self.group)
        result = total if self.sequence_parallel else gradient  # the all-reduce is in place
        return lambda: result


@dataclass(frozen=True)
class _FakeContextParallel(ContextParallel):
    sent: list[float] = field(default_factory=list)

    def _exchange(self, x: Tensor, forward: Collective, backward: Collective) -> Tensor:
        return super()._exchange(x, _in_place_of(forward, self.sent), _in_place_of(backward, self.sent))


@dataclass(frozen=True)
class _FakeExpertParallel(ExpertParallel):
    """Each rank receives as many rows as it sends."""

    sent: list[float] = field(default_factory=list)

    def exchange_counts(self, counts: Tensor, rows: int) -> tuple[Tensor, list[int], list[int]]:
        return counts, [rows], [rows]

    def send(self, x: Tensor, sent: list[int], received: list[int]) -> Tensor:
        self.sent.append(ring_share(self.size) * x.nbytes)
        return torch.empty_like(x)


def ring_share(ranks: int) -> float:
    """The part of a tensor that each rank sends in an all-gather or a reduce-scatter. An all-reduce is both."""
    return (ranks - 1) / ranks
