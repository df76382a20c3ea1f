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
        self.side_by_side, self.chain = config.gpt_j_residual, build.chain
        self.attention_norm = Norm(build, config.hidden_size)
        self.attention = attention
        self.attention_dropout = StreamDropout(build, "attention")
        self.mlp_norm = None if config.gpt_j_tied else Norm(build, config.hidden_size)
        self.mlp = MLP(build)
        self.mlp_dropout = StreamDropout(build, "mlp")

    def forward(self, x: Tensor, context: Context) -> Tensor:
        def attend(normed: Tensor) -> Tensor:
            return self.attention_dropout(self.attention(normed, context), context)

        def feed_forward(normed: Tensor) -> Tensor:
            return self.mlp_dropout(self.mlp(normed), context)

        if self.mlp_norm is None:
            return self.chain(self.attention_norm, lambda normed: x + attend(normed) + feed_forward(normed), x)
        y = x + self.chain(self.attention_norm, attend, x)
        return y + self.chain(self.mlp_norm, feed_forward, x if self.side_by_side else y)

    def flops_per_token(self, seq_length: int) -> float:
        return matrix_flops(self) + self.attention.attend.flops_per_token(seq_length)
