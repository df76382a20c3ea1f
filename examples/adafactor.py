"""An optimizer of your own: Adafactor's factored second moment (Shazeer and Stern 2018), with momentum.

It averages over whole rows and columns, so it needs whole matrices. Embeddings, the head and vectors go to AdamW.

megatron-lite train CONFIG --plugin examples/adafactor.py --set optimizer.type=adafactor
"""

from pydantic import Field
from torch import Tensor

import megatron_lite as ml


class AdafactorParams(ml.AdamParams):
    """The keys of `optimizer.params`. It inherits `lr`, and AdamW's `betas` and `eps`."""

    factor_decay: float = Field(0.99, ge=0, lt=1)
    """Of the running means of each row's and each column's squared gradient."""

    momentum: float = Field(0.9, ge=0, lt=1)


class Adafactor(ml.MatrixOptimizer):
    params: AdafactorParams

    def state_shapes(self, outputs: int, inputs: int) -> dict[str, tuple[int, ...]]:
        return {"rows": (outputs, 1), "columns": (1, inputs), "momentum": (outputs, inputs)}

    def update(self, weight: Tensor, gradient: Tensor, state: dict[str, Tensor], step: ml.OptimizerStep) -> None:
        """One [outputs, inputs] matrix, in place."""
        decay, squares = self.params.factor_decay, gradient.square() + 1e-12
        rows = state["rows"].lerp_(squares.mean(1, keepdim=True), 1 - decay)
        columns = state["columns"].lerp_(squares.mean(0, keepdim=True), 1 - decay)
        variance = rows / rows.mean() * columns / (1 - decay**step.number)
        momentum = state["momentum"].lerp_(gradient * variance.rsqrt(), 1 - self.params.momentum)
        weight.sub_(momentum + step.weight_decay * weight, alpha=step.lr)


ml.register_optimizer("adafactor", Adafactor, AdafactorParams)
