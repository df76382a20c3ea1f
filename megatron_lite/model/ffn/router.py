"""The router of a mixture of experts: which experts each token goes to, and with what weights."""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.layers.moe import MoEConfig
from megatron_lite.kernels.tensors import widened
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import derived_seed, zeros
from megatron_lite.model.parameters import declare, declare_buffer

SINKHORN_ITERATIONS = 3


class Router(nn.Module):
    """It runs in fp32. Whatever spans tokens is taken per sequence or per step, so the layout cannot change it."""

    def __init__(self, build: Build[MoEConfig]) -> None:
        super().__init__()
        config = self.config = build.config
        self.tp, experts = build.tp, config.moe_num_experts
        self.weight = declare((experts, config.hidden_size), build.input_init, "router")
        self.matmul_flops = 2 * experts * config.hidden_size
        update = partial(_rebalance, rate=config.moe_bias_update_rate) if config.moe_bias_update_rate else None
        self.selection_bias = declare_buffer((experts,), zeros, update) if config.has_selection_bias else None

    def forward(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """The residual stream to the chosen experts and their weights, each [tokens, top_k], for all tokens."""
        config, tp = self.config, self.tp
        logits = F.linear(self._jittered(widened(x), context), widened(self.weight))
        logits = tp.all_gather(logits) if tp.sequence_parallel else logits
        scores = logits.sigmoid() if config.scores_by_sigmoid else logits.softmax(-1)
        preferences = self._preferences(logits.detach(), scores.detach(), context)
        chosen = context.decide(preferences.topk(config.moe_top_k).indices)
        weights = scores.gather(1, chosen)
        if config.moe_renormalize:
            weights = _shares(weights)
        if self.training:
            self._balance(logits, scores, chosen, context)
        return chosen, weights * config.moe_routed_scale

    def _jittered(self, x: Tensor, context: Context) -> Tensor:
        if not (self.training and (eps := self.config.moe_jitter_eps) and self.config.moe_router_type != "sinkhorn"):
            return x
        salt = self.tp.rank if self.tp.sequence_parallel else 0  # ranks with the same tokens must choose alike
        noise = torch.rand_like(x) if context.seed is None else _uniform(x.detach(), context.seed, salt)
        return x * (1 + eps * (2 * noise - 1))

    def _preferences(self, logits: Tensor, scores: Tensor, context: Context) -> Tensor:
        """[tokens, experts]. A token goes to the experts with the largest."""
        config = self.config
        if config.moe_router_type == "sinkhorn":
            if not self.training:
                return logits
            return context.cp.own_tokens(sinkhorn(context.cp.gather(logits.unflatten(0, context.shape)))).flatten(0, 1)
        if self.selection_bias is not None:
            scores = scores + self.selection_bias
        if config.moe_num_groups == 1:
            return logits if self.selection_bias is None else scores  # scores that round to 1 would tie
        grouped = scores.unflatten(1, (config.moe_num_groups, -1))
        merit = grouped.topk(min(2, grouped.shape[2])).values.sum(2)
        is_open = _marked(merit.topk(config.moe_top_groups or 1).indices, merit)
        return grouped.masked_fill(is_open[..., None] == 0, -math.inf).flatten(1)

    def _balance(self, logits: Tensor, scores: Tensor, chosen: Tensor, context: Context) -> None:
        config, is_chosen = self.config, _marked(chosen, scores)
        load = self.tp.local_tokens(is_chosen).sum(0)
        context.add_load(load)
        if config.moe_bias_update_rate:
            context.add_statistics("selection_bias", load)
        if config.moe_aux_loss_weight:  # Switch Transformer's, over each sequence as in DeepSeek-V3
            fractions = _row_means(is_chosen, context) / config.moe_top_k
            probabilities = _row_means(_shares(scores), context)
            imbalance = config.moe_num_experts * (fractions * probabilities).sum(1)
            context.add_loss("moe_aux_loss", config.moe_aux_loss_weight * imbalance)
        if config.moe_z_loss_weight:
            context.add_loss("moe_z_loss", config.moe_z_loss_weight * logits.logsumexp(-1).square())


def sinkhorn(logits: Tensor) -> Tensor:
    """[batch, length, experts]: shift each expert's logits so that a sequence's tokens spread evenly over the experts.

    Rows and columns of exp(logits) are normalised in turn, in logarithms so that nothing overflows.
    """
    by_expert = logits.logsumexp(1, keepdim=True)
    for _ in range(SINKHORN_ITERATIONS):
        by_token = (logits - by_expert).logsumexp(2, keepdim=True)
        by_expert = (logits - by_token).logsumexp(1, keepdim=True)
    return logits - by_expert


def _rebalance(bias: Tensor, load: Tensor, rate: float) -> None:
    """DeepSeek-V3's balancing without a loss."""
    bias.add_((load.double().mean() - load).sign(), alpha=rate)


def _row_means(values: Tensor, context: Context) -> Tensor:
    """[tokens, experts] to [batch, experts], over the tokens of all context-parallel ranks."""
    return context.cp.all_reduce(values.unflatten(0, context.shape).mean(1) / context.cp.size, used_alike=True)


def _shares(scores: Tensor) -> Tensor:
    return scores / (scores.sum(-1, keepdim=True) + 1e-20)


def _marked(indices: Tensor, like: Tensor) -> Tensor:
    """1 at each row's indices, and 0 elsewhere."""
    return torch.zeros_like(like).scatter_(1, indices, 1.0)


@torch.library.custom_op("megatron_lite::router_noise", mutates_args=())
def _uniform(like: Tensor, seed: Tensor, salt: int) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(derived_seed(int(seed), "jitter", salt))
    return like.new_empty(like.shape).uniform_(generator=generator)


_uniform.register_fake(lambda like, *others: like.new_empty(like.shape))
