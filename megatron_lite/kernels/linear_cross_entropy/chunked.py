"""The loss a chunk of tokens at a time, with each chunk's gradients formed while its logits still exist.

The loss is the last thing computed, so its gradient is known in the forward pass. That makes three matrix products
in all, as many as the plain way needs, and never more than one chunk of logits.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.kernels.linear_cross_entropy.reference import LossResult, VocabularyShard
from megatron_lite.kernels.linear_cross_entropy.rows import logits_to_gradient, row_statistics
from megatron_lite.kernels.tensors import widened

# Each chunk reads the weight and rewrites its gradient, so chunks must not be so small that this traffic matters.
LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}
# Keeps a sum over thousands of tokens within fp16's range.
_HEADROOM = 64
_PIECE = 2048


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor,
    targets: Tensor,
    *,
    loss_weight: float | Tensor,
    z_loss: float = 0.0,
    vocabulary: VocabularyShard | None = None,
    backend: str,
) -> LossResult:
    if not torch.is_grad_enabled():  # `needs_input_grad` does not take the grad mode into account
        hidden, weight = hidden.detach(), weight.detach()
    return LossResult(*_ChunkedLoss.apply(hidden, weight, targets, loss_weight, z_loss, vocabulary, backend))


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss_weight: float | Tensor,
        z_loss: float,
        vocabulary: VocabularyShard | None,
        backend: str,
    ) -> tuple[Tensor, Tensor, Tensor]:
        tokens, wide = len(hidden), torch.promote_types(hidden.dtype, torch.float32)
        start, size = (vocabulary.start, vocabulary.size) if vocabulary else (0, len(weight))
        total = vocabulary.total if vocabulary else size
        torch._assert_async((targets < total).all(), "a target token is outside the vocabulary")
        real_weight = weight[:size].to(hidden.dtype)
        counted = targets >= 0
        local_targets = torch.where((targets >= start) & (targets < start + size), targets - start, -1)
        # The loss scale arrives only in the backward pass. Until then a small weight would underflow fp16's gradients.
        weight_now, ctx.weight_later = (1.0, loss_weight) if hidden.dtype == torch.float16 else (loss_weight, 1.0)
        token_weights = counted.to(wide) * weight_now

        grad_hidden = hidden.new_empty(hidden.shape) if ctx.needs_input_grad[0] else None
        grad_weight = weight.new_zeros(weight.shape, dtype=wide) if ctx.needs_input_grad[1] else None
        # From the weight's padded size, so that all ranks cut the same chunks.
        chunk_size = _chunk_size(tokens, len(weight), hidden.device)
        logits_buffer = hidden.new_empty(chunk_size, size)
        statistics = hidden.new_empty(3, tokens, dtype=wide)
        for first in range(0, tokens, chunk_size):
            rows = slice(first, first + chunk_size)
            logits = logits_buffer[: min(chunk_size, tokens - first)].addmm_(hidden[rows], real_weight.T, beta=0)
            own_statistics = row_statistics(logits, local_targets[rows], backend)
            statistics[:, rows] = _over_all_shards(own_statistics, vocabulary.group) if vocabulary else own_statistics
            if grad_hidden is None and grad_weight is None:
                continue
            log_normalizer = statistics[0, rows]
            softmax_weights = token_weights[rows] * (1 + 2 * z_loss * log_normalizer)
            logits_to_gradient(
                logits, local_targets[rows], log_normalizer, softmax_weights, token_weights[rows], backend
            )
            if grad_hidden is not None:
                _sum_over_vocabulary(logits, real_weight, out=grad_hidden[rows])
            if grad_weight is not None and logits.dtype == wide:
                grad_weight[:size].addmm_(logits.T, hidden[rows])
            elif grad_weight is not None:
                share = torch.addmm(real_weight, logits.T, hidden[rows], beta=0, alpha=1 / _HEADROOM)
                grad_weight[:size].add_(share, alpha=_HEADROOM)

        log_normalizer, target_logits, logit_sums = statistics
        token_losses = (log_normalizer - target_logits) * counted
        loss = (token_weights * (token_losses + z_loss * log_normalizer.square())).sum() * ctx.weight_later
        logit_sum = (logit_sums * counted).sum() / total
        ctx.save_for_backward(grad_hidden, grad_weight)
        ctx.mark_non_differentiable(token_losses, logit_sum)
        return loss, token_losses, logit_sum

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        gradients, factor = ctx.saved_tensors, grad_loss * ctx.weight_later
        # Looking at the value saves a pass over the weight's gradient, but on a GPU it would stall the host.
        if not (factor.is_cpu and not torch.compiler.is_compiling() and factor.item() == 1.0):
            gradients = [None if gradient is None else widened(gradient) * factor for gradient in gradients]
        return *gradients, None, None, None, None, None


def _sum_over_vocabulary(logits: Tensor, weight: Tensor, out: Tensor) -> None:
    """`logits @ weight`. In pieces, oneDNN is a quarter faster and MKL hardly slower, but 16 bits would round."""
    is_cut = logits.is_cpu and logits.dtype.itemsize >= 4 and len(weight) > 4 * _PIECE
    size = _PIECE if is_cut else max(1, len(weight))
    for index, (left, right) in enumerate(zip(logits.split(size, 1), weight.split(size), strict=True)):
        out.addmm_(left.contiguous(), right, beta=min(index, 1))


def _chunk_size(tokens: int, vocabulary_size: int, device: torch.device) -> int:
    """The size of equal chunks that fit the device's budget."""
    largest = max(1, LOGITS_PER_CHUNK.get(device.type, LOGITS_PER_CHUNK["cpu"]) // vocabulary_size)
    chunks = max(1, -(-tokens // largest))
    return max(1, -(-tokens // chunks))


def _over_all_shards(statistics: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Combine every rank's [3, tokens] row statistics. They are so small that one exchange of all is quickest."""
    everyone = statistics.new_zeros(dist.get_world_size(group), *statistics.shape)
    everyone[dist.get_rank(group)] = statistics
    dist.all_reduce(everyone, group=group)
    return torch.cat([everyone[:, :1].logsumexp(0), everyone[:, 1:].sum(0)])
