"""Ways to tell the model where a token stands."""

import math

import torch
from torch import Tensor, nn

from megatron_lite.config.layers.attention import AttentionConfig, RopeScaling
from megatron_lite.kernels.tensors import document_starts
from megatron_lite.model.build import Build, Constant
from megatron_lite.model.context import Context


class Rotary(nn.Module):
    """Turns pairs among the first `width` channels of each head by an angle that grows with the position.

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


def geometric_frequencies(width: int, base: float) -> Tensor:
    return 1 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


def _stretched(frequencies: Tensor, scaling: RopeScaling | None) -> Tensor:
    if scaling is None:
        return frequencies
    if scaling.type == "linear":
        return frequencies / scaling.factor
    turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    kept = ((turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)).clamp(0, 1)
    return (1 - kept) * frequencies / scaling.factor + kept * frequencies


def alibi_slopes(heads: int) -> Tensor:
    """A geometric series for the largest power of two, then every other slope of the next one (Press et al. 2022)."""
    power = 2 ** int(math.log2(heads))
    exponents = [8 * k / power for k in range(1, power + 1)] + [4 * k / power for k in range(1, 2 * (heads - power), 2)]
    return 2 ** -torch.tensor(exponents)


def absolute_positions(context: Context, device: torch.device) -> Tensor:
    """[batch, length]: each new token's distance from the start of its document, or of the row."""
    positions = context.positions(device)
    if context.documents is None:
        return positions.expand(context.shape)
    starts = document_starts(context.documents)
    firsts = (torch.arange(starts.shape[1], device=device) * starts).cummax(1).values
    return positions - firsts.index_select(1, positions)
