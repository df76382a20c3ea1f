"""Muon (Jordan et al. 2024): momentum, orthogonalised matrix by matrix.

By default a step is scaled to the size of AdamW's (Liu et al. 2025), so that the two share a rate and a weight decay.
"""

import math

import torch
from torch import Tensor

from megatron_lite.config.optimizers import MuonParams
from megatron_lite.model.parameters import Growth
from megatron_lite.training.optim.base import MatrixOptimizer, OptimizerStep, State

_SMALLEST_NORM = 1e-7  # a matrix without a gradient, such as an unused expert's, stays where it is


def orthogonalise(x: Tensor, coefficients: tuple[float, float, float], steps: int, dtype: torch.dtype) -> Tensor:
    """Bring the singular values of each matrix near to 1, by a Newton-Schulz iteration in `dtype`.

    x: [matrices, rows, columns]. An iteration takes each singular value s to a s + b s^3 + c s^5.
    """
    if x.shape[1] > x.shape[2]:  # then the Gram matrix is the smaller of the two
        return orthogonalise(x.mT, coefficients, steps, dtype).mT
    a, b, c = coefficients
    norms = x.norm(dim=2, keepdim=True).norm(dim=1, keepdim=True)  # in two sums, since a long one loses digits on a CPU
    x = (x / norms.clamp_(min=_SMALLEST_NORM)).to(dtype)
    for _ in range(steps):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(MatrixOptimizer):
    params: MuonParams
    state_names = ("momentum",)

    def update_stack(self, weights: Tensor, gradients: Tensor, state: State, step: OptimizerStep) -> None:
        params = self.params
        momentum = state["momentum"].lerp_(gradients, 1 - params.momentum)
        direction = gradients.lerp_(momentum, params.momentum) if params.nesterov else momentum
        dtype = torch.float32 if self.model_dtype == torch.float32 else torch.bfloat16
        direction = orthogonalise(direction, params.ns_coefficients, params.ns_steps, dtype)
        lr = step.lr * params.rate_ratio
        weights.mul_(1 - lr * step.weight_decay).sub_(direction, alpha=lr * self._scale(*weights.shape[1:]))

    def mup_factor(self, shape: tuple[int, int], base: tuple[int, int], growth: Growth) -> float:
        """A step's spectral norm is the rate times the scale. muP has it grow as sqrt(outputs / inputs)."""
        return self._scale(*base) / self._scale(*shape) * math.sqrt(shape[0] / base[0] * base[1] / shape[1])

    def flops(self, outputs: int, inputs: int) -> int:
        short, long = sorted((outputs, inputs))
        return self.params.ns_steps * 2 * short**2 * (2 * long + short)

    def _scale(self, outputs: int, inputs: int) -> float:
        """An orthogonal matrix's elements have a root mean square of 1 / sqrt(its longer side)."""
        if self.params.adjust_lr_fn == "original":
            return math.sqrt(max(1, outputs / inputs))
        return 0.2 * math.sqrt(max(outputs, inputs))
