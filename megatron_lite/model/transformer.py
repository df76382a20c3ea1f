"""The transformer block: attention and an MLP, one after the other or side by side."""

from torch import Tensor, nn

from megatron_lite.model.attention import Attention
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.dropout import StreamDropout
from megatron_lite.model.latent_attention import LatentAttention
from megatron_lite.model.linear import matrix_flops
from megatron_lite.model.mlp import MLP
from megatron_lite.model.norms import Norm


class TransformerBlock(nn.Module):
    def __init__(self, build: Build, attention: Attention | LatentAttention) -> None:
        super().__init__()
        config = build.config
        self.side_by_side = config.gpt_j_residual
        self.attention_norm = Norm(build, config.hidden_size)
        self.attention = attention
        self.attention_dropout = StreamDropout(build, "attention")
        self.mlp_norm = None if config.gpt_j_tied else Norm(build, config.hidden_size)
        self.mlp = MLP(build)
        self.mlp_dropout = StreamDropout(build, "mlp")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        normed = self.attention_norm(x)
        y = x + self.attention_dropout(self.attention(normed, context), context)
        if self.mlp_norm is not None:
            normed = self.mlp_norm(x if self.side_by_side else y)
        return y + self.mlp_dropout(self.mlp(normed), context)

    def flops_per_token(self, seq_length: int) -> float:
        return matrix_flops(self) + self.attention.attend.flops_per_token(seq_length)
