"""Rotary position embeddings (Su et al. 2021), for the attention mixers."""

import math

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.attention import AttentionConfig, RopeScaling
from megatron_lite.model.build import Build, Constant
from megatron_lite.model.context import Context
from megatron_lite.model.positions import absolute_positions, geometric_frequencies


class Rotary(nn.Module):
    """Rotates pairs among the first `width` channels of each head by an angle that grows with the position.

    Only differences of position reach the scores, so nothing needs to restart where a document does. A lone row
    does restart them: it may hold a whole micro-batch, and fp32 rounds large angles coarsely.
    """

    def __init__(self, build: Build[AttentionConfig], width: int, head_size: int) -> None:
        super().__init__()
        config = build.config
        self.frequencies = Constant(rotary_frequencies(width, config.rotary_emb_base, config.rope_scaling))
        self.magnitude = config.rope_scaling.magnitude if config.rope_scaling else 1.0
        self.adjacent = config.rotary_pairing == "adjacent"
        self.rotate = build.kernels.select("rotary", head_size=head_size, rotated_size=width, adjacent=self.adjacent)

    def forward(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """q, k: [batch, length, heads, head size]."""
        is_one_packed_row = len(q) == 1 and context.documents is not None and context.state is None
        positions = absolute_positions(context, q.device)[0] if is_one_packed_row else context.positions(q.device)
        angles = positions[:, None] * self.frequencies.values
        cos, sin = angles.cos(), angles.sin()
        if self.magnitude != 1:
            cos, sin = cos * self.magnitude, sin * self.magnitude
        if context.past:  # when decoding, the cost lies in the number of calls
            return self.rotate(torch.cat([q, k], 2), cos, sin, self.adjacent).split([q.shape[2], k.shape[2]], 2)
        return self.rotate(q, cos, sin, self.adjacent), self.rotate(k, cos, sin, self.adjacent)


def rotary_frequencies(width: int, base: float, scaling: RopeScaling | None) -> Tensor:
    frequencies = geometric_frequencies(width, base)
    if scaling is None:
        return frequencies
    if scaling.type == "linear":
        return frequencies / scaling.factor
    context = scaling.original_max_position_embeddings
    if scaling.type == "llama3":
        turns = context * frequencies / (2 * math.pi)
        kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    else:  # YaRN's ramp is linear in the pair's index, between the pairs that make beta_fast and beta_slow turns
        fast, slow = (
            width / 2 * math.log(context / (2 * math.pi * beta), base)
            for beta in (scaling.beta_fast, scaling.beta_slow)
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), width - 1)
        kept = 1 - ((torch.arange(width // 2) - first) / (last - first or 1)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
