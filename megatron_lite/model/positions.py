"""Position encodings: absolute positions, sinusoidal frequencies and ALiBi's slopes."""

import math

import torch
from torch import Tensor

from megatron_lite.kernels.tensors import document_starts
from megatron_lite.model.context import Context


def geometric_frequencies(width: int, base: float) -> Tensor:
    return 1 / base ** (torch.arange(0, width, 2, dtype=torch.float32) / width)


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
