"""The targets of multi-token prediction, and its loss."""

import torch
from torch import Tensor

from megatron_lite.data.samples import IGNORED
from megatron_lite.model.output import ModelOutput
from megatron_lite.training.objectives.base import Batch


def future_targets(batch: Batch, heads: int) -> Tensor:
    """[rows, length, heads]. At position t, head k (from 1) has the next-token target of position t + k.

    It is masked where that one is, and unless it is an input of the row, in the same document as t.
    """
    length = batch.targets.shape[1]
    targets = torch.full((*batch.targets.shape, heads), IGNORED)
    for ahead in range(1, min(heads + 1, length - 1)):
        crosses = batch.documents[:, : -ahead - 1] != batch.documents[:, ahead + 1 :]
        targets[:, : -ahead - 1, ahead - 1] = batch.targets[:, ahead:-1].masked_fill(crosses, IGNORED)
    return targets


def future_loss(output: ModelOutput, targets: Tensor, weight: float) -> Tensor:
    """`weight` x the mean over the heads of their summed cross-entropies."""
    heads = targets.shape[2]
    result = output.future_cross_entropy(targets, weight / heads)
    output.add_metric("mtp_loss", result.token_losses, count=targets >= 0)
    for head in range(heads) if heads > 1 else ():
        output.add_metric(f"mtp_loss_{head + 1}", result.token_losses[..., head], count=targets[..., head] >= 0)
    return result.loss
