"""Each target's log-probability, differentiable, from any backend of the fused loss."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from megatron_lite.kernels.linear_cross_entropy.reference import LossResult

Kernel = Callable[..., LossResult]


def log_probs(kernel: Kernel, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    """[tokens]. Their gradient is not known in the forward pass, so the backward pass forms the logits again."""
    return _LogProbs.apply(hidden, weight, targets, kernel)


class _LogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, kernel: Kernel) -> Tensor:
        ctx.save_for_backward(hidden, weight, targets)
        ctx.kernel = kernel
        return -kernel(hidden, weight, targets, loss_weight=1.0).token_losses

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        *operands, targets = ctx.saved_tensors
        operands = [
            x.detach().requires_grad_(wanted) for x, wanted in zip(operands, ctx.needs_input_grad, strict=False)
        ]
        largest = gradient.abs().max().clamp_min(torch.finfo(gradient.dtype).tiny)
        with torch.enable_grad():
            ctx.kernel(*operands, targets, loss_weight=largest, token_weights=-gradient / largest).loss.backward()
        return *(x.grad for x in operands), None, None
