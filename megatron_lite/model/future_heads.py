"""Multi-token prediction: heads for the tokens after the next one. Only training runs them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import ModelConfig
from megatron_lite.model.build import Build
from megatron_lite.model.linear import ColumnLinear, RowLinear

MTP_PREFIX = "head.mtp."
EXPANSION = 4


class FutureHead(nn.Module):
    """A residual MLP. It looks at one token only, so it suits every mixer and every layout."""

    def __init__(self, build: Build[ModelConfig]) -> None:
        super().__init__()
        hidden = build.config.hidden_size
        self.up = ColumnLinear(build, hidden, EXPANSION * hidden, bias=False)
        self.down = RowLinear(build, EXPANSION * hidden, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return x + self.down(F.gelu(self.up.from_stream(x)))


class FutureHeads(nn.ModuleList):
    """They run side by side on the final hidden states, and share the model's projection to the vocabulary."""

    def __init__(self, build: Build[ModelConfig]) -> None:
        super().__init__(FutureHead(build) for _ in range(build.config.mtp_heads))

    def forward(self, x: Tensor) -> Tensor:
        """[tokens, hidden] to [tokens x heads, hidden]. A token's heads lie together, also once ranks join theirs."""
        return torch.stack([head(x) for head in self], dim=1).flatten(0, 1)
