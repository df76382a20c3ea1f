"""What a layer is built from."""

from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.shared import SharedKeys
from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.precision import KernelConfig
from megatron_lite.kernels import KernelSelector
from megatron_lite.model.initialization import Initializer, MethodInit
from megatron_lite.model.parameters import declare as declare  # its released home
from megatron_lite.parallel.expert import ExpertParallel
from megatron_lite.parallel.tensor import TensorParallel

Config = TypeVar("Config", bound=SharedKeys, covariant=True)
Other = TypeVar("Other", bound=SharedKeys)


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
    ep: ExpertParallel = field(default_factory=ExpertParallel)

    def with_config(self, config: Other) -> "Build[Other]":
        build: Build[Any] = self
        return replace(build, config=config)

    @property
    def tensor(self) -> TensorParallel:
        """The released name of `tp`."""
        return self.tp

    @property
    def input_init(self) -> Initializer:
        return MethodInit(self.config.init_method, self.config, self.depth)

    @property
    def output_init(self) -> Initializer:
        return MethodInit(self.config.output_layer_init_method, self.config, self.depth)


class Constant(nn.Module):
    """An fp32 table that follows its model to another device, but not into 16 bits."""

    bits: Tensor

    def __init__(self, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("bits", values.float().view(torch.int32), persistent=False)

    @property
    def values(self) -> Tensor:
        return self.bits.view(torch.float32)
