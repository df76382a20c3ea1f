"""Dropout on the residual stream, whose masks follow from a seed: recomputing or resuming repeats them exactly."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.layers.shared import SharedKeys
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import derived_seed


@torch.library.custom_op("megatron_lite::dropout_mask", mutates_args=())
def dropout_mask(like: Tensor, seed: Tensor, salt: str, probability: float) -> Tensor:
    generator = torch.Generator(like.device).manual_seed(derived_seed(int(seed), salt))
    return torch.empty(like.shape, dtype=torch.bool, device=like.device).bernoulli_(
        1 - probability, generator=generator
    )


@dropout_mask.register_fake
def _(like: Tensor, seed: Tensor, salt: str, probability: float) -> Tensor:
    return like.new_empty(like.shape, dtype=torch.bool)


class ResidualDropout(nn.Module):
    def __init__(self, build: Build[SharedKeys], site: str, is_on: bool = True) -> None:
        super().__init__()
        self.probability = build.config.hidden_dropout if is_on else 0.0
        # Ranks that hold the same tokens must drop the same values, or their streams would drift apart.
        self.salt = f"{site} {build.tp.rank if build.tp.sequence_parallel else 0}"

    def forward(self, x: Tensor, context: Context) -> Tensor:
        if not self.training or self.probability == 0:
            return x
        if context.seed is None:
            return F.dropout(x, self.probability)
        return x * dropout_mask(x.detach(), context.seed, self.salt, self.probability) / (1 - self.probability)
