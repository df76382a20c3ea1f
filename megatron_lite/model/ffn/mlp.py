"""The MLP. Tensor parallelism splits it by hidden channels."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.layers.mlp import MLPConfig
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.linear import ColumnLinear, RowLinear
from megatron_lite.model.sublayer import AdapterSite, Sublayer

Activation = Callable[[Tensor], Tensor]

_PLAIN: dict[str, Activation] = {
    "gelu": F.gelu,
    "relu": F.relu,
    "softsign": F.softsign,
    "swish": F.silu,
    "silu": F.silu,
    "mish": F.mish,
}
_GATES: dict[str, Activation] = {"geglu": F.gelu, "reglu": F.relu, "glu": torch.sigmoid, "bilinear": torch.positive}


class MLP(Sublayer):
    """down(activation(up(x))). When gated, `up` gives two halves, and the second gates the first."""

    def __init__(self, build: Build[MLPConfig]) -> None:
        super().__init__()
        config = build.config
        widths = [config.mlp_width] * (2 if config.is_gated else 1)
        self.chain = build.chain
        self.up = ColumnLinear(build, config.hidden_size, *widths, bias=config.use_bias_in_mlp)
        self.activation = _activation(build)
        self.down = RowLinear(build, config.mlp_width, config.hidden_size, bias=config.use_bias_in_mlp)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return self.chain(self.activation, self.down, self.up.from_stream(x))

    def adapter_sites(self) -> Iterator[AdapterSite]:
        yield from (AdapterSite("up", part) for part in range(len(self.up.local_parts)))
        yield AdapterSite("down")


def _activation(build: Build[MLPConfig]) -> Activation:
    name = build.config.activation
    if name == "swiglu":
        return build.kernels.select("swiglu")
    if name == "gelu" and build.config.bias_gelu_fusion:
        return partial(F.gelu, approximate="tanh")
    return partial(_gated, _GATES[name]) if name in _GATES else _PLAIN[name]


def _gated(activation: Activation, x: Tensor) -> Tensor:
    value, gate = x.chunk(2, dim=-1)
    return value * activation(gate)
