"""The `torch.optim.Optimizer` that DeepSpeed is given. ZeRO flattens each parameter group, and shards it."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from megatron_lite.model import LanguageModel
from megatron_lite.model.stack import TIED_WEIGHT
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.base import Optimizer, State
from megatron_lite.training.optim.optimizers import Update

ParamGroup = dict[str, Any]


def param_groups(model: LanguageModel, names: Iterable[str], optimizers: Optimizers, stages: int) -> list[ParamGroup]:
    """Parameters share a group if one call can update them all."""
    groups: dict[tuple[Any, ...], ParamGroup] = {}
    for name in names:
        if model.weights[name].requires_grad:
            spec = model.specs[name]
            settings = {
                "weight_decay": optimizers.weight_decay(spec) * spec.growth.inputs,  # a step's decay stays the same
                "lr_multiplier": spec.lr_multiplier / spec.growth.inputs,
                "gradient_multiplier": spec.growth.outputs,
                "elementwise": not optimizers.takes_whole(spec),
            }
            is_tied = name == TIED_WEIGHT and stages > 1  # in a group of its own, it is sharded alike on both stages
            key = (*settings.values(), is_tied)
            groups.setdefault(key, {"params": [], **settings})["params"].append(model.weights[name])
    return list(groups.values())


class ShardOptimizer(torch.optim.Optimizer):
    """`step` applies `self.update`, or nothing if that is None: DeepSpeed calls it, but the trainer decides.

    It passes over the groups that are not `elementwise`, whose master weights have been updated beforehand.
    """

    def __init__(self, groups: list[ParamGroup], optimizer: Optimizer) -> None:
        multipliers = {"lr_multiplier": 1.0, "gradient_multiplier": 1.0}
        super().__init__(groups, {"lr": 0.0, "weight_decay": 0.0, "elementwise": True} | multipliers)
        self.optimizer = optimizer
        self.update: Update | None = None
        # Noted now, since ZeRO replaces each group's parameters with its flat shard of them.
        self._elementwise = {each for group in self.param_groups if group["elementwise"] for each in group["params"]}

    def state_beside(self, parameter: Tensor, master: Tensor) -> State:
        """That of the flat `master` in which `parameter` lies. It is empty unless this optimizer updates it."""
        return self.state_of(master) if parameter in self._elementwise else {}

    def state_of(self, weights: Tensor) -> State:
        if not self.state[weights]:
            self.state[weights].update({name: torch.zeros_like(weights) for name in self.optimizer.state_names})
        return self.state[weights]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if self.update is None:
            return
        for group in self.param_groups:
            if group["elementwise"] and (weights := [each for each in group["params"] if each.grad is not None]):
                step = self.update.for_parameters(group["weight_decay"], group["lr_multiplier"])
                divisor = self.update.divisor / group["gradient_multiplier"]
                self.optimizer.update_all(weights, list(map(self.state_of, weights)), divisor, step)
