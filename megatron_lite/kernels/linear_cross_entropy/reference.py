from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.tensors import widened


class LossResult(NamedTuple):
    loss: Tensor
    """loss_weight * the sum over unmasked tokens of (cross-entropy + z_loss * logsumexp^2). Differentiable."""
    token_losses: Tensor
    """[tokens]: the cross-entropy alone, and 0 where masked."""
    logit_sum: Tensor
    """The sum over unmasked tokens of their mean logit."""


@dataclass(frozen=True)
class VocabularyShard:
    """The part of the vocabulary that this rank's weight covers. Its rows from `size` on are padding."""

    start: int
    size: int
    total: int
    group: dist.ProcessGroup


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    loss_weight: float | Tensor,
    z_loss: float = 0.0,
    vocabulary: VocabularyShard | None = None,
    token_weights: Tensor | None = None,
    most_targets: int | None = None,
) -> LossResult:
    """The output projection and its loss, with all logits in memory.

    hidden: [tokens, h]. weight: [vocabulary, h]. targets: [tokens], negative where masked.
    token_weights: [tokens] between -1 and 1, further factors on their losses.
    most_targets: at most so many are unmasked. Knowing that on the host, a backend can skip the rest on a GPU too.
    With a split vocabulary, every rank gets the whole loss, and its own part of the gradient of `hidden`.
    """
    logits = widened(F.linear(hidden, weight))
    if vocabulary is not None:
        after = vocabulary.total - vocabulary.start - vocabulary.size
        own = F.pad(logits[:, : vocabulary.size], (vocabulary.start, after)) if vocabulary.size else None
        logits = _with_other_shards(logits.sum(1, keepdim=True) * 0 if own is None else own, vocabulary)
    counted = targets >= 0
    log_normalizer = logits.logsumexp(-1)
    token_losses = (log_normalizer - logits.gather(1, targets.clamp_min(0)[:, None]).squeeze(1)) * counted
    losses = token_losses + z_loss * log_normalizer.square() * counted
    loss = loss_weight * (losses if token_weights is None else losses * token_weights).sum()
    return LossResult(loss, token_losses.detach(), (logits.detach().mean(-1) * counted).sum())


def _with_other_shards(own: Tensor, vocabulary: VocabularyShard) -> Tensor:
    """All ranks' logits, with a gradient only through this rank's."""
    everyone = own.detach().expand(-1, vocabulary.total).clone(memory_format=torch.contiguous_format)
    dist.all_reduce(everyone, group=vocabulary.group)
    return everyone + (own - own.detach())
