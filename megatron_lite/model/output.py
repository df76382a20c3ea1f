"""The model's output for one micro-batch, as an objective sees it: the same under every layout."""

from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor, nn

from megatron_lite.kernels import LossResult
from megatron_lite.kernels.linear_cross_entropy.log_probs import log_probs
from megatron_lite.parallel.tensor import TensorParallel


class ModelOutput:
    """Nothing is computed until it is asked for, and the logits are never all in memory."""

    def __init__(
        self,
        x: Tensor,
        shape: tuple[int, int],
        tp: TensorParallel,
        projection: Callable[[Tensor], tuple[Tensor, Tensor]],
        linear_cross_entropy: Callable[..., LossResult],
        score: nn.Module | None,
        loss_weight: float,
    ) -> None:
        self._x, self._shape, self._tp, self._score = x, shape, tp, score
        self._projection, self._linear_cross_entropy, self._loss_weight = projection, linear_cross_entropy, loss_weight
        self.metrics: dict[str, Tensor] = {}
        self.row_losses: Tensor | None = None
        """[2, rows]: each row's summed cross-entropy and its targets, once `cross_entropy` was called."""

    @cached_property
    def hidden(self) -> Tensor:
        """[rows, length, hidden], after the final norm."""
        return self._tp.gather_sequence(self._x).unflatten(0, self._shape)

    @cached_property
    def scores(self) -> Tensor:
        """[rows, length, score_size] in fp32, from the objective's own head."""
        if self._score is None:
            raise AttributeError("the model has no score head. Give the objective a score_size")
        return self._tp.gather_sequence(self._score(self._x)).unflatten(0, self._shape).float()

    def log_probs(self, targets: Tensor) -> Tensor:
        """[rows, length] in fp32: each target's log-probability, and 0 where it is negative."""
        return log_probs(self._linear_cross_entropy, *self._operands, targets.flatten()).view(self._shape)

    def cross_entropy(self, targets: Tensor, z_loss: float = 0.0) -> LossResult:
        """Its `loss` is summed over the targets. That saves `log_probs` one matmul in four."""
        # The kernel forms the gradient in the forward pass, so it is told the factor that is to come.
        weight = self._loss_weight
        result = self._linear_cross_entropy(*self._operands, targets.flatten(), loss_weight=weight, z_loss=z_loss)
        token_losses = result.token_losses.view(self._shape)
        self.row_losses = torch.stack([token_losses.sum(1), (targets >= 0).sum(1)])
        return result._replace(loss=result.loss.double() / weight, token_losses=token_losses)

    def add_metric(self, name: str, values: Tensor) -> None:
        """Log the sum of `values` over the global batch, divided as the loss is, as `train/NAME`."""
        if name in self.metrics:
            raise ValueError(f"the objective has added '{name}' already. Add it once, or use two names")
        self.metrics[name] = values.detach().sum(dtype=torch.float64)

    @cached_property
    def _operands(self) -> tuple[Tensor, Tensor]:
        return self._projection(self._x)
