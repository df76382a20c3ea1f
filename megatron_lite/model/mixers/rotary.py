"""Rotary position embeddings (Su et al. 2021), for the attention mixers."""

import math

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.attention import AttentionConfig, RopeScaling
from megatron_lite.model.build import Build, Constant
from megatron_lite.model.context import Context
from megatron_lite.model.positions import geometric_frequencies


class Rotary(nn.Module):
    """Rotates pairs among the first `width` channels of each head by an angle that grows with the position.

    Only differences of position reach the scores, so nothing needs to restart where a document does.
    """

    def __init__(self, build: Build[AttentionConfig], width: int, head_size: int) -> None:
        super().__init__()
        config = build.config
        frequencies = geometric_frequencies(width, config.rotary_emb_base)
        self.frequencies = Constant(_stretched(frequencies, config.rope_scaling))
        self.adjacent = config.rotary_pairing == "adjacent"
        self.rotate = build.kernels.select("rotary", head_size=head_size, rotated_size=width, adjacent=self.adjacent)

    def forward(self, q: Tensor, k: Tensor, context: Context) -> tuple[Tensor, Tensor]:
        """q, k: [batch, length, heads, head size]."""
        angles = context.positions(q.device)[:, None] * self.frequencies.values
        cos, sin = angles.cos(), angles.sin()
        if context.past:  # when decoding, the cost lies in the number of calls
            return self.rotate(torch.cat([q, k], 2), cos, sin, self.adjacent).split([q.shape[2], k.shape[2]], 2)
        return self.rotate(q, cos, sin, self.adjacent), self.rotate(k, cos, sin, self.adjacent)


def _stretched(frequencies: Tensor, scaling: RopeScaling | None) -> Tensor:
    if scaling is None:
        return frequencies
    if scaling.type == "linear":
        return frequencies / scaling.factor
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies
