"""How a layer declares its parameters and saved buffers, and what the rest of the package may ask about them."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor, nn

from megatron_lite.model.initialization import Initializer
from megatron_lite.parallel.mesh import Group
from megatron_lite.parallel.sharding import Shape, Shard, Sharding, rectangles

ParameterRole = Literal["embedding", "matrix", "head", "router", "convolution", "norm", "bias", "state"]
"""`matrix` is a hidden matrix, and `head` gives the model's output. The last three are vectors, or act like them."""

BufferUpdate = Callable[[Tensor, Tensor], object]
"""Changes a buffer in place, given its layer's statistics summed over the global batch."""


class Growth(NamedTuple):
    """A parameter's fan-in and fan-out, as multiples of those in muP's base model.

    Its gradient is multiplied by `outputs`, which makes that the same size at every width, and its rate is divided by
    `inputs`. That is muP for any optimizer that works element by element (Yang and Littwin 2023).
    """

    inputs: float = 1.0
    outputs: float = 1.0


@dataclass(frozen=True)
class ParameterSpec:
    shape: Shape
    """The logical shape, which is the same in every layout. A matrix is [..., outputs, inputs]."""
    splits: Mapping[str, Sharding]
    """By mesh axis. Along the others it is replicated, apart from what ZeRO does."""
    init: Initializer
    role: ParameterRole
    """Decides on weight decay, LoRA, float8 and the optimizer."""
    fp32: bool = False
    """Stays in fp32 when the model is in 16 bits."""
    lr_multiplier: float = 1.0
    seeded_as: str | None = None
    """Stands for its name in the seed of its initial values, so that several parameters can be drawn together."""
    is_buffer: bool = False
    """It is saved like a weight, but has no gradient and does not count as a parameter."""
    update: BufferUpdate | None = None
    active_share: float = 1.0
    """The part of it that one token passes through."""
    base: Sharding | None = None
    """Its shape and parts in muP's base model, if that has another width."""
    growth: Growth = Growth()  # noqa: RUF009

    def __post_init__(self) -> None:
        if self.role not in get_args(ParameterRole):
            raise ValueError(f"a parameter's role is one of {', '.join(get_args(ParameterRole))}, not {self.role!r}")
        if not 0 <= self.lr_multiplier < math.inf:
            raise ValueError(f"lr_multiplier must be a number from 0 up, not {self.lr_multiplier}")

    @property
    def fan_in(self) -> int:
        """The inputs that are summed for each output. An embedding counts as the head that it may be tied to."""
        if self.role == "convolution":
            return math.prod(self.shape[1:])
        return 1 if self.role in ("norm", "bias", "state") else self.shape[-1]

    @property
    def fan_out(self) -> int:
        """The outputs of one matrix, or the length of a vector."""
        if self.role in ("norm", "bias", "state"):
            return math.prod(self.shape)
        return self.shape[0 if self.role == "convolution" or len(self.shape) == 1 else -2]

    @property
    def sharding(self) -> Sharding:
        """Its split among the tensor-parallel ranks."""
        return self.splits.get("tp") or Sharding(self.shape)

    @property
    def is_expert(self) -> bool:
        return not self.is_replicated_over("ep")

    def is_replicated_over(self, mesh_axis: str) -> bool:
        return mesh_axis not in self.splits

    def local_shape(self, axes: Mapping[str, Group]) -> Shape:
        """An axis that is not given has one rank."""
        shape = self.shape
        for mesh_axis, split in self.splits.items():
            shape = Sharding(shape, split.axis, split.parts).local_shape(axes.get(mesh_axis, Group()).size)
        return shape

    def shards(self, values: Tensor, axes: Mapping[str, Group], start: int = 0) -> list[Shard]:
        """Locate `values`, a flat run of this rank's local tensor that begins at its element `start`."""
        shards = list(rectangles(self.local_shape(axes), start, values))
        for mesh_axis, split in self.splits.items():
            group = axes.get(mesh_axis, Group())
            shards = [placed for each in shards for placed in split.place(each, group.rank, group.size)]
        return shards


def declare(
    shape: Shape,
    init: Initializer,
    role: ParameterRole,
    *,
    axis: int | None = None,
    parts: Shape | None = None,
    fp32: bool = False,
    lr_multiplier: float = 1.0,
) -> nn.Parameter:
    """A parameter of this logical shape, split along `axis`. It has no storage until `LanguageModel.allocate`."""
    return _declared(ParameterSpec(shape, _splits(shape, axis, parts), init, role, fp32, lr_multiplier))


def declare_buffer(
    shape: Shape, init: Initializer, update: BufferUpdate | None = None, *, axis: int | None = None
) -> nn.Parameter:
    """An fp32 tensor without a gradient, which is saved with the weights and is the same in every layout.

    `update` is called after each optimizer step, with the sum of what the layer gave to `context.add_statistics`.
    """
    splits = _splits(shape, axis, None)
    return _declared(ParameterSpec(shape, splits, init, "state", fp32=True, is_buffer=True, update=update))


def for_each_expert(parameter: nn.Parameter, active_share: float) -> nn.Parameter:
    """Say that a declared parameter's first axis runs over experts, so that expert parallelism splits it there."""
    spec = vars(parameter)["spec"]
    return _declared(replace(spec, splits={**spec.splits, "ep": Sharding(spec.shape, 0)}, active_share=active_share))


def _splits(shape: Shape, axis: int | None, parts: Shape | None) -> dict[str, Sharding]:
    return {} if axis is None else {"tp": Sharding(shape, axis, parts)}


def _declared(spec: ParameterSpec) -> nn.Parameter:
    parameter = nn.Parameter(torch.empty(0), requires_grad=not spec.is_buffer)
    vars(parameter)["spec"] = spec
    return parameter
