"""Optimizers. They treat every element alike, so it does not matter how ZeRO flattens and divides the parameters."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim.adam import adam

from megatron_lite.config.optimization import OptimizerConfig

_CHUNK = 1 << 22  # elements; bounds the fp32 temporaries of a bf16 update


class Update(NamedTuple):
    learning_rate: float
    divisor: float
    """Divides the gradient: it undoes the loss scale, and clips."""
    earlier_updates: int


class Optimizer(torch.optim.Optimizer):
    """`step` applies `self.update`, or nothing if that is None: DeepSpeed calls it, but the trainer decides."""

    state_kinds: tuple[str, ...]

    def __init__(self, groups: list[dict[str, Any]], config: OptimizerConfig) -> None:
        super().__init__(groups, {"lr": 0.0})
        self.settings = config.choice.params
        self.update: Update | None = None

    def state_of(self, weights: Tensor) -> dict[str, Tensor]:
        if not self.state[weights]:
            self.state[weights].update({kind: torch.zeros_like(weights) for kind in self.state_kinds})
        return self.state[weights]

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        if self.update is None:
            return
        for group in self.param_groups:
            if weights := [each for each in group["params"] if each.grad is not None]:
                self.apply(weights, group["weight_decay"], self.update)

    def apply(self, weights: list[Tensor], decay: float, update: Update) -> None:
        """Work through each tensor in fp32 chunks."""
        for tensor in weights:
            assert tensor.grad is not None
            flat = (each.view(-1).split(_CHUNK) for each in (tensor, tensor.grad, *self.state_of(tensor).values()))
            for weight, gradient, *state in zip(*flat, strict=True):
                self.apply_to_chunk(weight, gradient.float() / update.divisor, state, decay, update)

    def apply_to_chunk(self, weight: Tensor, grad: Tensor, state: list[Tensor], decay: float, update: Update) -> None:
        raise NotImplementedError


class AdamW(Optimizer):
    state_kinds: tuple[str, ...] = ("exp_avg", "exp_avg_sq")

    @property
    def constants(self) -> tuple[float, float, float]:
        return *(self.settings.betas or (0.9, 0.999)), self.settings.eps or 1e-8

    def apply(self, weights: list[Tensor], decay: float, update: Update) -> None:
        device, (beta1, beta2, eps) = weights[0].device, self.constants
        adam(
            weights,
            [each.grad for each in weights if each.grad is not None],
            [self.state_of(each)["exp_avg"] for each in weights],
            [self.state_of(each)["exp_avg_sq"] for each in weights],
            max_exp_avg_sqs=[],
            state_steps=list(torch.full((len(weights),), float(update.earlier_updates), device=device)),
            fused=True,
            grad_scale=torch.full((), update.divisor, device=device),
            decoupled_weight_decay=True,
            amsgrad=False,
            beta1=beta1,
            beta2=beta2,
            lr=update.learning_rate,
            weight_decay=decay,
            eps=eps,
            maximize=False,
        )


class KahanAdamW(AdamW):
    """For bf16 weights: what rounding takes from a change, decay included, is carried into the next one."""

    state_kinds = ("exp_avg", "exp_avg_sq", "compensation")
    apply = Optimizer.apply

    def apply_to_chunk(self, weight: Tensor, grad: Tensor, state: list[Tensor], decay: float, update: Update) -> None:
        (beta1, beta2, eps), count = self.constants, update.earlier_updates + 1
        mean, square, compensation = state[0].float().lerp(grad, 1 - beta1), state[1].float(), state[2]
        square = square.lerp(grad.square(), 1 - beta2)
        direction = mean / (1 - beta1**count) / ((square / (1 - beta2**count)).sqrt() + eps)
        before = weight.float().clone()
        change = compensation - update.learning_rate * (direction + decay * before)
        weight.copy_(before + change)
        compensation.copy_(change - (weight - before))
        state[0].copy_(mean)
        state[1].copy_(square)


class Lion(Optimizer):
    state_kinds = ("exp_avg",)

    def apply_to_chunk(self, weight: Tensor, grad: Tensor, state: list[Tensor], decay: float, update: Update) -> None:
        (beta1, beta2), mean = self.settings.betas or (0.9, 0.99), state[0].float()
        weight.sub_(mean.lerp(grad, 1 - beta1).sign() + decay * weight, alpha=update.learning_rate)
        state[0].copy_(mean.lerp(grad, 1 - beta2))


class SGD(Optimizer):
    state_kinds = ("momentum",)

    def apply_to_chunk(self, weight: Tensor, grad: Tensor, state: list[Tensor], decay: float, update: Update) -> None:
        state[0].mul_(self.settings.momentum or 0.0).add_(grad)
        weight.sub_(state[0] + decay * weight, alpha=update.learning_rate)


def build_optimizer(groups: list[dict[str, Any]], config: OptimizerConfig) -> Optimizer:
    families = {"adam": KahanAdamW if config.kahan_summation else AdamW, "lion": Lion, "sgd": SGD}
    return families[config.choice.family](groups, config)
