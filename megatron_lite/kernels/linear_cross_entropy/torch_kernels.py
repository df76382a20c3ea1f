"""The passes over a chunk of logits in plain PyTorch, for any device and dtype."""

from torch import Tensor

from megatron_lite.kernels.tensors import widened


def reduce_rows(logits: Tensor, log_normalizer: Tensor, sums: Tensor) -> None:
    wide = widened(logits)
    log_normalizer.copy_(wide.logsumexp(1))
    sums.copy_(wide.sum(1))


def weighted_softmax(logits: Tensor, log_normalizer: Tensor, weights: Tensor) -> None:
    logits.copy_(widened(logits).sub_(log_normalizer[:, None]).exp_().mul_(weights[:, None]))
