"""A layer's routed experts, as stacks of matrices.

Tensor parallelism splits each expert by hidden channels, as it does an MLP. Expert parallelism splits the stack.
"""

import math

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.moe import MoEConfig
from megatron_lite.kernels.grouped_matmul.grouping import group_by_expert
from megatron_lite.model.activations import Activation
from megatron_lite.model.build import Build
from megatron_lite.model.initialization import Initializer, zeros
from megatron_lite.model.parameters import declare, for_each_expert


class StackedLinear(nn.Module):
    """A linear layer for each expert: `weight` is [experts, outputs, inputs]. Several `outputs` are fused."""

    def __init__(self, build: Build[MoEConfig], inputs: int, *outputs: int, init: Initializer, by_rows: bool) -> None:
        super().__init__()
        config, tp = build.config, build.tp
        shape, share = (config.moe_num_experts, sum(outputs), inputs), config.moe_top_k / config.moe_num_experts
        parts = None if by_rows else outputs
        weight = declare(shape, init, "matrix", axis=2 if by_rows else 1, parts=parts)
        self.weight = for_each_expert(weight, share)
        bias = declare(shape[:2], zeros, "bias", axis=None if by_rows else 1, parts=parts)
        self.bias = for_each_expert(bias, share) if config.moe_use_bias else None
        self.matmul_flops = 2 * config.moe_top_k * inputs * sum(outputs)
        local = (sum(outputs), inputs // tp.size) if by_rows else (sum(outputs) // tp.size, inputs)
        self.grouped_matmul = build.kernels.select(
            "grouped_matmul", combine=by_rows, groups=shape[0] // build.ep.size, multiple=math.gcd(*local, 16)
        )


class Experts(nn.Module):
    def __init__(self, build: Build[MoEConfig]) -> None:
        super().__init__()
        config, self.tp, self.ep = build.config, build.tp, build.ep
        self.local_experts = config.moe_num_experts // build.ep.size
        outer, width = config.moe_latent_size or config.hidden_size, config.expert_width
        widths = [width] * (2 if config.is_gated else 1)
        self.up = StackedLinear(build, outer, *widths, init=build.input_init, by_rows=False)
        self.activation = Activation(build, config.activation_function)
        self.down = StackedLinear(build, width, outer, init=build.output_init, by_rows=True)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The residual stream to the same. `chosen` and `weights` are [tokens, top_k], for all tokens."""
        x, weights = self.tp.copy_to_region(x), self.tp.all_reduce_grad(weights)
        run = self._own_experts if self.ep.size == 1 else self._all_ranks_experts
        return self.tp.reduce_from_region(run(x, chosen, weights))

    @torch.compiler.disable  # its shapes depend on the choices
    def _all_ranks_experts(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Send a row for each choice to its expert's rank, where it is a token with one choice, and get it back."""
        ep, (tokens, top_k) = self.ep, chosen.shape
        ends, _, places, order = group_by_expert(chosen, ep.size * self.local_experts)
        counts = ends.diff(prepend=ends.new_zeros(1)).view(ep.size, -1)
        arriving, sent, received = ep.exchange_counts(counts, len(order))
        # Repeated first, so that the gradient of indexing has nothing to sum, and needs no atomics.
        rows = ep.all_to_all(x.repeat_interleave(top_k, dim=0).index_select(0, order), sent, received)
        row_weights = ep.all_to_all(weights.flatten().gather(0, order), sent, received)
        experts = torch.arange(self.local_experts, device=x.device).repeat(ep.size)
        experts = experts.repeat_interleave(arriving.flatten(), output_size=len(rows))
        results = ep.all_to_all(self._own_experts(rows, experts[:, None], row_weights[:, None]), received, sent)
        return results.index_select(0, places.flatten()).view(tokens, top_k, -1).sum(1)

    def _own_experts(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Each token's weighted sum over its choices, which number this rank's experts from 0."""
        up, down = self.up, self.down
        *indices, order = group_by_expert(chosen, self.local_experts)
        hidden = up.grouped_matmul(x, up.weight, *indices)
        if up.bias is not None:  # by a matmul, since the gradient of indexing is summed with atomics
            hidden = hidden + self._one_hot(chosen.flatten()[order], x) @ up.bias
        y = down.grouped_matmul(self.activation(hidden), down.weight, *indices, weights.flatten().gather(0, order))
        if down.bias is not None:  # each tensor-parallel rank adds its share
            by_expert = weights.new_zeros(len(x), self.local_experts).scatter(1, chosen, weights / self.tp.size)
            y = y + by_expert.to(x.dtype) @ self.tp.all_reduce_grad(down.bias)
        return y

    def _one_hot(self, experts: Tensor, like: Tensor) -> Tensor:
        return (experts[:, None] == torch.arange(self.local_experts, device=like.device)).to(like.dtype)
