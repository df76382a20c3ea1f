"""Low-rank adapters (Hu et al. 2021): a frozen projection W x becomes W x + scale B A dropout(x).

An adapter of `M.weight` holds `M.lora.ROW.A` and `M.lora.ROW.B`, where ROW is the first of the rows that it adds to.
Tensor parallelism splits A like the columns of W, and B like its rows.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.adaptation import LoraConfig
from megatron_lite.model.context import Context
from megatron_lite.model.dropout import dropout_mask
from megatron_lite.model.initialization import uniform, zeros
from megatron_lite.model.linear import ColumnLinear, InnerRowLinear, Linear, RowLinear
from megatron_lite.model.mup import adapters_with_mup
from megatron_lite.model.parameters import ParameterSpec, declare
from megatron_lite.model.vocabulary import Head


class Adapter(nn.Module):
    """For one `part` of a fused projection, or with None for the whole matrix."""

    def __init__(self, owner: Linear | Head, path: str, part: int | None, config: LoraConfig) -> None:
        super().__init__()
        spec: ParameterSpec = vars(owner.weight)["spec"]
        tp, sharding, (outputs, inputs) = owner.tp, spec.sharding, spec.shape
        sizes = sharding.parts or (outputs,)
        before, own = ((), sizes) if part is None else (sizes[:part], (sizes[part],))
        self.first_row, self.first_local_row = sum(before), sum(before) // tp.size

        self.tp, self.scale, self.dropout = tp, config.scale, config.dropout
        init = uniform(spec.fan_in**-0.5)
        self.A = declare((config.rank, inputs), init, "matrix", axis=1 if sharding.axis == 1 else None)
        split: dict[str, Any] = {"axis": 0, "parts": own} if sharding.axis == 0 else {}
        self.B = declare((sum(own), config.rank), zeros, "matrix", **split)
        A, B = vars(self.A), vars(self.B)
        A["spec"], B["spec"] = adapters_with_mup(A["spec"], B["spec"], spec, part)

        # Ranks that hold the same input must drop the same values.
        input_differs = sharding.axis == 1 or (sharding.axis is None and tp.sequence_parallel)
        self.salt = f"{path} {self.first_row} {tp.rank if input_differs else 0}"
        self.seed: Tensor | None = None

    def down(self, x: Tensor, A: Tensor) -> Tensor:
        """[..., inputs] to [..., rank]."""
        if self.training and self.dropout and self.seed is not None:
            x = x * dropout_mask(x.detach(), self.seed, self.salt, self.dropout) / (1 - self.dropout)
        elif self.dropout:
            x = F.dropout(x, self.dropout, self.training)
        return F.linear(x, A) * self.scale

    def change(self, x: Tensor, linear: Linear) -> Tensor:
        """What is added to the output of `linear`. Its collective is repeated here, on only `rank` channels."""
        tp = self.tp
        if isinstance(linear, ColumnLinear):
            return F.linear(self.down(x, tp.all_reduce_grad(self.A)), self.B)
        if isinstance(linear, InnerRowLinear):
            return F.linear(tp.all_reduce(self.down(x, self.A)), tp.all_reduce_grad(self.B))
        if isinstance(linear, RowLinear):
            return F.linear(tp.reduce_from_region(self.down(x.flatten(0, -2), self.A)), self.B)
        return F.linear(self.down(x, self.A), self.B)


class Adapters(nn.ModuleDict):
    """All those of one matrix, by their first rows."""

    def forward(self, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        """For the head, whose matmul happens inside the loss: [x, A x] times [W, B] is W x + B A x."""
        adapter: Any = self["0"]
        narrow = adapter.down(x, adapter.tp.all_reduce_grad(adapter.A))
        return torch.cat([x, narrow], dim=-1), torch.cat([weight, adapter.B], dim=-1)


def attach_adapters(layer: nn.Module, targets: list[tuple[str, int | None]], config: LoraConfig) -> None:
    """Give a layer, or the head, an adapter for each of `targets`: a module's path in it, and which part."""
    for path, part in targets:
        owner: Any = layer.get_submodule(path)
        if getattr(owner, "lora", None) is None:
            owner.lora = Adapters()
            if isinstance(owner, Linear):
                owner.register_forward_hook(_add_changes)
        adapter = Adapter(owner, path, part, config)
        owner.lora[str(adapter.first_row)] = adapter
    if targets and config.dropout:
        layer.register_forward_pre_hook(_hand_out_seed)


def weight_with_adapters(linear: Any) -> Tensor:
    """This rank's part, for code that uses the matrix of an unfused projection without calling it."""
    if not hasattr(linear, "lora"):
        return linear.weight
    (adapter,) = linear.lora.values()
    return torch.addmm(linear.weight, adapter.B, adapter.A, alpha=adapter.scale)


def _add_changes(linear: Any, inputs: tuple[Tensor], y: Tensor) -> Tensor:
    pieces, done = [], 0
    for adapter in linear.lora.values():
        change, first = adapter.change(inputs[0], linear), adapter.first_local_row
        if change.shape == y.shape:
            return y + change
        pieces += [y[..., done:first], y[..., first : first + change.shape[-1]] + change]
        done = first + change.shape[-1]
    return torch.cat([*pieces, y[..., done:]], dim=-1)


def _hand_out_seed(layer: nn.Module, inputs: tuple[Tensor, Context]) -> None:
    """Linear layers are given no context. This also runs before a checkpointed layer is recomputed."""
    for module in layer.modules():
        if isinstance(module, Adapter):
            module.seed = inputs[1].seed
