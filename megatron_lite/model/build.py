"""What a layer is built from, and how it declares its parameters."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.shared import SharedKeys
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.optimization import ParameterKind
from megatron_lite.config.precision import KernelConfig
from megatron_lite.kernels import KernelSelector
from megatron_lite.model.initialization import Initializer, initializer
from megatron_lite.parallel.sharding import Shape, Sharding
from megatron_lite.parallel.tensor import TensorParallel

Config = TypeVar("Config", bound=SharedKeys, covariant=True)
Other = TypeVar("Other", bound=SharedKeys)


@dataclass(frozen=True)
class ParameterSpec:
    """All that initialisation, checkpoints, weight decay and the gradient norm need to know of a parameter."""

    sharding: Sharding
    init: Initializer
    kind: ParameterKind
    fp32: bool = False
    """Stays in fp32 when the model is in 16 bits."""
    seeded_as: str | None = None
    """Stands for its name in the seed of its initial values, so that several parameters can be drawn together."""


@dataclass(frozen=True)
class Build(Generic[Config]):
    """With the defaults, a layer can be counted and costed but is not meant to run."""

    config: Config
    """The keys of what is being built: the model, or one mixer or FFN."""
    kernels: KernelSelector = field(default_factory=lambda: KernelSelector(torch.device("meta"), torch.float32))
    kernel_config: KernelConfig = field(default_factory=KernelConfig)
    layout: LayoutConfig = field(default_factory=LayoutConfig)
    tp: TensorParallel = field(default_factory=TensorParallel)
    depth: int = 0
    """The number of layers before this one."""
    fusion: bool | None = None
    """Overrides the keys that leave it to the user whether kernels are fused."""

    def with_config(self, config: Other) -> "Build[Other]":
        build: Build[Any] = self
        return replace(build, config=config)

    @property
    def tensor(self) -> TensorParallel:
        """The released name of `tp`."""
        return self.tp

    @property
    def input_init(self) -> Initializer:
        return initializer(self.config.init_method, self.config, self.depth)

    @property
    def output_init(self) -> Initializer:
        return initializer(self.config.output_layer_init_method, self.config, self.depth)


def declare(
    shape: Shape,
    init: Initializer,
    kind: ParameterKind,
    *,
    axis: int | None = None,
    parts: Shape | None = None,
    fp32: bool = False,
) -> nn.Parameter:
    """A parameter of this logical shape, split along `axis`. It has no storage until `LanguageModel.allocate`."""
    parameter = nn.Parameter(torch.empty(0))
    vars(parameter)["spec"] = ParameterSpec(Sharding(shape, axis, parts), init, kind, fp32)
    return parameter


class Constant(nn.Module):
    """An fp32 table that follows its model to another device, but not into 16 bits."""

    bits: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("bits", values.float().view(torch.int32), persistent=False)

    @property
    def values(self) -> Tensor:
        return self.bits.view(torch.float32)
