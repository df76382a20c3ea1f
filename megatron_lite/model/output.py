"""The model's output for one micro-batch, as an objective sees it: the same under every layout."""

from collections.abc import Callable
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from megatron_lite.kernels import LossResult
from megatron_lite.kernels.linear_cross_entropy.log_probs import log_probs
from megatron_lite.parallel.context import ContextParallel
from megatron_lite.parallel.tensor import TensorParallel


class ModelOutput:
    """Nothing is computed until it is asked for, and the logits are never all in memory.

    It takes and gives whole rows, while `x` and `shape` are those of this context-parallel rank's tokens.
    """

    def __init__(
        self,
        x: Tensor,
        shape: tuple[int, int],
        tp: TensorParallel,
        cp: ContextParallel,
        projection: Callable[[Tensor], tuple[Tensor, Tensor]],
        linear_cross_entropy: Callable[..., LossResult],
        score: nn.Module | None,
        loss_weight: float,
        future_heads: nn.Module | None = None,
    ) -> None:
        self._x, self._shape, self._tp, self._cp, self._score = x, shape, tp, cp, score
        self._projection, self._linear_cross_entropy, self._loss_weight = projection, linear_cross_entropy, loss_weight
        self._future_heads = future_heads
        self.metrics: dict[str, Tensor] = {}
        self.row_losses: Tensor | None = None
        """[2, rows]: each row's summed cross-entropy and its targets, once `cross_entropy` was called."""

    @cached_property
    def hidden(self) -> Tensor:
        """[rows, length, hidden], after the final norm."""
        return self._rows(self._tp.gather_sequence(self._x))

    @cached_property
    def scores(self) -> Tensor:
        """[rows, length, score_size] in fp32, from the objective's own head."""
        if self._score is None:
            raise AttributeError("the model has no score head. Give the objective a score_size")
        return self._rows(self._tp.gather_sequence(self._score(self._x))).float()

    def log_probs(self, targets: Tensor, most_targets: int | None = None) -> Tensor:
        """[rows, length] in fp32: each target's log-probability, and 0 where it is negative.

        With `most_targets`, such as `Batch.target_count`, masked targets cost no matmul on a GPU either.
        """
        return self._rows(log_probs(self._kernel(most_targets), *self._operands, self._own(targets)))

    def cross_entropy(self, targets: Tensor, z_loss: float = 0.0, most_targets: int | None = None) -> LossResult:
        """Its `loss` is summed over the targets. That saves `log_probs` one matmul in four."""
        # The kernel forms the gradient in the forward pass, so it is told the factor that is to come.
        weight = self._loss_weight * self._cp.size
        result = self._kernel(most_targets)(*self._operands, self._own(targets), loss_weight=weight, z_loss=z_loss)
        token_losses = self._rows(result.token_losses)
        self.row_losses = torch.stack([token_losses.sum(1), (targets >= 0).sum(1)])
        loss = self._cp.all_reduce(result.loss.double() / weight, used_alike=True)
        return LossResult(loss, token_losses, self._cp.all_reduce(result.logit_sum))

    def future_cross_entropy(self, targets: Tensor, factor: float) -> LossResult:
        """Of the multi-token prediction heads, on [rows, length, heads] targets. Its `loss` is `factor` x the sum.

        One call of the kernel serves them all, since each call keeps a gradient of the vocabulary's matrix.
        """
        assert self._future_heads is not None
        operands, weight = self._projection(self._future_heads(self._x)), self._loss_weight * self._cp.size
        result = self._linear_cross_entropy(*operands, self._own(targets), loss_weight=weight * factor)
        loss = self._cp.all_reduce(result.loss.double() / weight, used_alike=True)
        return result._replace(loss=loss, token_losses=self._rows(result.token_losses.view(-1, targets.shape[2])))

    def add_metric(self, name: str, values: Tensor, count: Tensor | None = None) -> None:
        """Log the sum of `values` over the global batch as `train/NAME`, divided as the loss is or by `count`'s sum."""
        if name in self.metrics:
            raise ValueError(f"the objective has added '{name}' already. Add it once, or use two names")
        total = values.detach().sum(dtype=torch.float64)
        self.metrics[name] = total if count is None else torch.stack([total, count.sum(dtype=torch.float64)])

    def _kernel(self, most_targets: int | None) -> Callable[..., LossResult]:
        if most_targets is None or most_targets >= self._shape[0] * self._shape[1]:
            return self._linear_cross_entropy
        return partial(self._linear_cross_entropy, most_targets=most_targets)

    def _own(self, rows: Tensor) -> Tensor:
        """[rows, length] to this rank's [tokens]."""
        return self._cp.own_tokens(rows).flatten()

    def _rows(self, values: Tensor) -> Tensor:
        """This rank's [tokens, ...] to [rows, length, ...]."""
        return self._cp.gather(values.unflatten(0, self._shape), used_alike=True)

    @cached_property
    def _operands(self) -> tuple[Tensor, Tensor]:
        return self._projection(self._x)
