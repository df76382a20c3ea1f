"""The built-in optimizers, and the registry that `optimizer.type` chooses from."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from megatron_lite.checkpoint import EMA, WEIGHT
from megatron_lite.config.optimizers import AdamParams, OptimizerParams, add_optimizer_type
from megatron_lite.plugins.registry import require_subclass
from megatron_lite.training.optim.base import MatrixOptimizer, Optimizer, OptimizerStep, State
from megatron_lite.training.optim.muon import Muon

_RESERVED = (WEIGHT, EMA, "gradient")


class Update(NamedTuple):
    """What the trainer has decided for a step."""

    learning_rate: float
    divisor: float
    """Divides the gradient: it undoes the loss scale, and clips."""
    earlier_updates: int

    def for_parameters(self, weight_decay: float, lr_multiplier: float) -> OptimizerStep:
        return OptimizerStep(self.learning_rate * lr_multiplier, weight_decay, self.earlier_updates + 1)


class AdamW(Optimizer):
    state_names = ("exp_avg", "exp_avg_sq")

    def update_all(self, weights: list[Tensor], states: list[State], divisor: float, step: OptimizerStep) -> None:
        device, (beta1, beta2, eps) = weights[0].device, _adam_constants(self.params)
        adam(
            weights,
            [each.grad for each in weights if each.grad is not None],
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            max_exp_avg_sqs=[],
            state_steps=list(torch.full((len(weights),), step.number - 1.0, device=device)),
            fused=True,
            grad_scale=torch.full((), divisor, device=device),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=step.lr,
            weight_decay=step.weight_decay,
            eps=eps,
            maximize=False,
        )


class KahanAdamW(Optimizer):
    """For bf16 weights: what rounding takes from a change, decay included, is carried into the next one."""

    state_names = ("exp_avg", "exp_avg_sq", "compensation")
    upcasts = False

    def update(self, weight: Tensor, gradient: Tensor, state: State, step: OptimizerStep) -> None:
        beta1, beta2, eps = _adam_constants(self.params)
        mean = state["exp_avg"].float().lerp(gradient, 1 - beta1)
        square = state["exp_avg_sq"].float().lerp(gradient.square(), 1 - beta2)
        direction = mean / (1 - beta1**step.number) / ((square / (1 - beta2**step.number)).sqrt() + eps)
        before = weight.float().clone()
        change = state["compensation"] - step.lr * (direction + step.weight_decay * before)
        weight.copy_(before + change)
        state["compensation"].copy_(change - (weight - before))
        state["exp_avg"].copy_(mean)
        state["exp_avg_sq"].copy_(square)


class Lion(Optimizer):
    state_names = ("exp_avg",)
    upcasts = False

    def update(self, weight: Tensor, gradient: Tensor, state: State, step: OptimizerStep) -> None:
        (beta1, beta2), mean = self.params.betas or (0.9, 0.99), state["exp_avg"].float()
        weight.sub_(mean.lerp(gradient, 1 - beta1).sign() + step.weight_decay * weight, alpha=step.lr)
        state["exp_avg"].copy_(mean.lerp(gradient, 1 - beta2))


class SGD(Optimizer):
    state_names = ("momentum",)
    upcasts = False

    def update(self, weight: Tensor, gradient: Tensor, state: State, step: OptimizerStep) -> None:
        momentum = state["momentum"].mul_(self.params.momentum or 0.0).add_(gradient)
        weight.sub_(momentum + step.weight_decay * weight, alpha=step.lr)


def _adam_constants(params: AdamParams) -> tuple[float, float, float]:
    return *(params.betas or (0.9, 0.999)), params.eps or 1e-8


OPTIMIZERS: dict[str, type[Optimizer]] = {"adam": AdamW, "lion": Lion, "sgd": SGD, "muon": Muon}


def register_optimizer(name: str, optimizer: type[Optimizer], params: type[OptimizerParams] | None = None) -> None:
    """Let `optimizer.type` name an optimizer of your own. The fields of `params` are the keys of `optimizer.params`."""
    require_subclass(optimizer, Optimizer, name)
    # A matrix optimizer's keys also set the AdamW that takes the other parameters.
    base = AdamParams if issubclass(optimizer, MatrixOptimizer) else OptimizerParams
    params = params or base
    require_subclass(params, base, name)
    names = optimizer.state_names
    if isinstance(names, str) or not all(each.isidentifier() and each not in _RESERVED for each in names):
        raise ValueError(f"the state_names of '{name}' must be a tuple of identifiers, none of {', '.join(_RESERVED)}")
    add_optimizer_type(name, params)
    OPTIMIZERS[name] = optimizer
