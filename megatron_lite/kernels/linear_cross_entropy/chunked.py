"""The loss a chunk of tokens at a time, with each chunk's gradients formed while its logits still exist.

The loss is the last thing computed, so its gradient is known in the forward pass. That makes three matmuls
in all, as many as the plain way needs, and never more than one chunk of logits.
"""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.kernels.linear_cross_entropy.reference import LossResult, VocabularyShard
from megatron_lite.kernels.linear_cross_entropy.rows import logits_to_gradient, row_statistics
from megatron_lite.kernels.tensors import blocks

# Each chunk reads the weight and rewrites its gradient, so chunks must not be so small that this traffic matters.
LOGITS_PER_CHUNK = {"cpu": 1 << 25, "cuda": 1 << 28}
# On a GPU, chunks and the rows of logits are multiples of this: cuBLAS's fast kernels need aligned rows.
_ALIGNMENT = 64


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
    backend: str,
) -> LossResult:
    if not torch.is_grad_enabled():  # `needs_input_grad` does not take the grad mode into account
        hidden, weight = hidden.detach(), weight.detach()
    tokens, kept = len(targets), _unmasked(targets, most_targets)
    if kept is not None:
        hidden, targets = hidden.index_select(0, kept), targets[kept]
        token_weights = None if token_weights is None else token_weights[kept]
    loss, token_losses, logit_sum = _ChunkedLoss.apply(
        hidden, weight, targets, loss_weight, token_weights, z_loss, vocabulary, backend
    )
    if kept is not None:
        token_losses = token_losses.new_zeros(tokens).index_copy_(0, kept, token_losses)
    return LossResult(loss, token_losses, logit_sum)


def _unmasked(targets: Tensor, most: int | None) -> Tensor | None:
    """The tokens that need logits, unless all do. On a GPU, counting them here would stall the host."""
    if torch.compiler.is_compiling() or (most is None and not targets.is_cpu):
        return None
    alignment = _ALIGNMENT if targets.is_cuda else 1
    count = int((targets >= 0).sum()) if most is None else blocks(max(1, most), alignment) * alignment
    if count >= len(targets):
        return None
    torch._assert_async((targets >= 0).sum() <= count, "more targets are unmasked than most_targets says")
    return (targets < 0).to(torch.uint8).argsort(stable=True)[:count]


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        targets: Tensor,
        loss_weight: float | Tensor,
        own_weights: Tensor | None,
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
        # In fp16 the logits' gradient is scaled to fill the range, and its matmuls are kept in fp32. The loss scale
        # and the true weight come in the backward pass, just before the one rounding to fp16.
        in_fp16 = hidden.dtype == torch.float16
        weight_now = _fp16_scale(z_loss) if in_fp16 else loss_weight
        ctx.weight_later, ctx.dtypes = loss_weight / weight_now if in_fp16 else 1.0, (hidden.dtype, weight.dtype)
        token_weights = (counted if own_weights is None else counted * own_weights).to(wide) * weight_now

        grad_hidden = grad_weight = None
        if ctx.needs_input_grad[0]:
            grad_hidden = hidden.new_empty(hidden.shape, dtype=wide if in_fp16 else hidden.dtype)
        if ctx.needs_input_grad[1]:
            grad_weight = weight.new_empty(weight.shape, dtype=wide)
            grad_weight[size if tokens else 0 :].zero_()  # the first chunk overwrites the rest
        # From the weight's padded size, so that all ranks cut the same chunks.
        alignment = _ALIGNMENT if hidden.is_cuda else 1
        chunk_size = blocks(_chunk_size(tokens, len(weight), hidden.device), alignment) * alignment
        logits_buffer = hidden.new_empty(chunk_size, blocks(size, alignment) * alignment)[:, :size]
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
                _matmul_into(grad_hidden[rows], logits, real_weight, accumulate=False)
            if grad_weight is not None:
                _matmul_into(grad_weight[:size], logits.T, hidden[rows], accumulate=first > 0)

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
            gradients = [_scaled(each, factor, dtype) for each, dtype in zip(gradients, ctx.dtypes, strict=True)]
        return *gradients, *[None] * 6


def _fp16_scale(z_loss: float) -> float:
    """An entry of the logits' gradient is at most 1 + 2 z_loss |logsumexp|. This has room for a logsumexp of 200."""
    return 2.0**15 / (1 + 200 * z_loss)


def _scaled(gradient: Tensor | None, factor: Tensor, dtype: torch.dtype) -> Tensor | None:
    """In one pass. Without an axis of its own, the factor would be rounded to a 16-bit gradient's format."""
    if gradient is None:
        return None
    return torch.mul(gradient, factor.reshape(1), out=torch.empty_like(gradient, dtype=dtype))


@torch.library.custom_op("megatron_lite::matmul_into", mutates_args=("out",))
def _matmul_into(out: Tensor, left: Tensor, right: Tensor, accumulate: bool) -> None:
    """`out` may be fp32 for 16-bit factors. A custom operation, since Inductor cannot lower that `addmm`."""
    if out.dtype == left.dtype:
        out.addmm_(left, right, beta=int(accumulate))
    elif _has_fp32_output(left):
        torch.addmm(out, left, right, out_dtype=out.dtype, beta=int(accumulate), out=out)
    elif left.dtype == torch.float16:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(accumulate))
    else:  # bf16 has the range of fp32
        (out.add_ if accumulate else out.copy_)(left @ right)


def _has_fp32_output(factor: Tensor) -> bool:
    """Whether cuBLAS can hand over a 16-bit matmul's fp32 accumulator."""
    if not factor.is_cuda or torch.version.hip:
        return False
    return factor.dtype == torch.float16 or torch.cuda.get_device_capability(factor.device)[0] >= 8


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
