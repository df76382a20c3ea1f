"""The two passes over a chunk of logits, as custom operations. `backend` is "torch", "numba" or "triton"."""

import torch
from torch import Tensor

from megatron_lite.kernels.backend import kernels_of
from megatron_lite.kernels.tensors import widened


@torch.library.custom_op("megatron_lite::row_statistics", mutates_args=())
def row_statistics(logits: Tensor, targets: Tensor, backend: str) -> Tensor:
    """[3, tokens] in fp32: each row's logsumexp, its target's logit (0 where the target is negative), and its sum."""
    statistics = widened(logits.new_zeros(3, len(logits)))
    if logits.shape[1] == 0:  # a shard that is all padding
        statistics[0] = -torch.inf
        return statistics
    statistics[1] = logits.gather(1, targets.clamp_min(0)[:, None]).squeeze(1).where(targets >= 0, 0.0)
    kernels_of(__package__, backend).reduce_rows(logits, statistics[0], statistics[2])
    return statistics


@row_statistics.register_fake
def _(logits: Tensor, targets: Tensor, backend: str) -> Tensor:
    return widened(logits.new_empty(3, logits.shape[0]))


@torch.library.custom_op("megatron_lite::logits_to_gradient", mutates_args=("logits",))
def logits_to_gradient(
    logits: Tensor,
    targets: Tensor,
    log_normalizer: Tensor,
    softmax_weights: Tensor,
    target_weights: Tensor,
    backend: str,
) -> None:
    """Overwrite each row of logits with softmax_weight * softmax - target_weight * one_hot(target)."""
    if logits.shape[1] == 0:
        return
    # Formed apart in fp32: a confident prediction makes this a small difference between two large terms.
    columns = targets.clamp_min(0)[:, None]
    probabilities = (widened(logits.gather(1, columns).squeeze(1)) - log_normalizer).exp()
    at_targets = softmax_weights * probabilities - target_weights * (targets >= 0)
    kernels_of(__package__, backend).weighted_softmax(logits, log_normalizer.contiguous(), softmax_weights.contiguous())
    logits.scatter_(1, columns, at_targets[:, None].to(logits.dtype))
