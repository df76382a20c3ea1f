"""Causal self-attention. Tensor parallelism splits it by heads, and context parallelism its core."""

from collections.abc import Iterator

from torch import Tensor, nn

from megatron_lite.config.layers.attention import AttentionConfig
from megatron_lite.kernels.attention.sdpa import static_attention
from megatron_lite.model.build import Build, Constant
from megatron_lite.model.context import Context
from megatron_lite.model.linear import ColumnLinear, RowLinear, matmul_flops
from megatron_lite.model.mixers.rotary import Rotary
from megatron_lite.model.norms import Norm, SplitNorm
from megatron_lite.model.positions import alibi_slopes
from megatron_lite.model.sublayer import AdapterSite, Sublayer


class CoreAttention(nn.Module):
    """softmax(scale q k^T) v, with the config's window, ALiBi and dropout."""

    def __init__(self, build: Build[AttentionConfig], head_size: int, value_size: int) -> None:
        super().__init__()
        config, tp = build.config, build.tp
        self.scale, self.window = config.softmax_scale, config.sliding_window_width
        self.dropout = config.attention_dropout
        self.flops_per_key = 2 * config.heads * (head_size + value_size)
        slopes = alibi_slopes(config.heads).chunk(tp.size)[tp.rank]
        self.slopes = Constant(slopes) if config.pos_emb == "alibi" else None
        self.kernel = build.kernels.select(
            "attention",
            config.prefers_flash_attn,
            head_size=head_size,
            value_head_size=value_size,
            window=self.window,
            alibi=self.slopes is not None,
            dropout=self.dropout,
        )

    def forward(self, q: Tensor, k: Tensor, v: Tensor, context: Context) -> Tensor:
        """q: [batch, length, heads, d]. k, v: [batch, past + length, kv heads, d], or a static cache."""
        cp = context.cp
        slopes = None if self.slopes is None else cp.own_heads(self.slopes.values)
        if context.position is not None:
            return static_attention(q, k, v, context.position, self.scale, self.window, slopes, context.documents)
        y = self.kernel(
            *map(cp.to_heads, (q, k, v)),
            scale=self.scale,
            window=self.window,
            alibi_slopes=slopes,
            dropout=self.dropout if self.training else 0.0,
            documents=context.documents,
            packing=context.packing,
        )
        return cp.to_tokens(y)

    def flops_per_token(self, seq_length: int) -> float:
        """Counts only the keys that a query sees."""
        reach = seq_length if self.window is None else min(seq_length, self.window + 1)
        return self.flops_per_key * (reach - reach * (reach - 1) / (2 * seq_length))


class Attention(Sublayer):
    def __init__(self, build: Build[AttentionConfig]) -> None:
        super().__init__()
        config = build.config
        self.head_size = config.head_width
        q_width, kv_width = config.heads * self.head_size, config.kv_heads * self.head_size
        widths = [q_width, kv_width, kv_width] + [q_width] * config.attention_output_gate

        self.qkv = ColumnLinear(build, config.hidden_size, *widths, bias=config.use_bias_in_attn_linear)
        self.qk_norm = QueryKeyNorm(build) if config.use_qk_layernorm or config.qk_norm != "none" else None
        self.rotary = Rotary(build, config.rotary_width, self.head_size) if config.rotary_width else None
        self.core = CoreAttention(build, self.head_size, self.head_size)
        self.out = RowLinear(build, q_width, config.hidden_size, bias=config.has_output_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        parts = self.qkv.from_stream(x).unflatten(0, context.shape).split(self.qkv.local_parts, dim=-1)
        q, k, v, *gate = (part.unflatten(-1, (-1, self.head_size)) for part in parts)
        if self.qk_norm is not None:
            q, k = self.qk_norm(q, k)
        if self.rotary is not None:
            q, k = self.rotary(q, k, context)
        if context.state is not None:
            k, v = context.remember("keys", k), context.remember("values", v)
        y = self.core(q, k, v, context)
        return self.out((y * gate[0].sigmoid() if gate else y).flatten(2))

    def flops_per_token(self, seq_length: int) -> float:
        return matmul_flops(self) + self.core.flops_per_token(seq_length)

    def adapter_sites(self) -> Iterator[AdapterSite]:
        targets = ("query", "key", "value", "query")[: len(self.qkv.local_parts)]  # the last is the gate's
        yield from (AdapterSite("qkv", part, (target,)) for part, target in enumerate(targets))
        yield AdapterSite("out", targets=("projection",))


class QueryKeyNorm(nn.Module):
    """Takes and returns q and k as [batch, length, heads, head size]."""

    def __init__(self, build: Build[AttentionConfig]) -> None:
        super().__init__()
        config, size = build.config, build.config.head_width
        self.form = "neox" if config.use_qk_layernorm else config.qk_norm
        if self.form == "neox":  # its LayerNorm spans all heads, while its RMSNorm takes them one by one
            self.both = SplitNorm(build, config.heads * size, groups=config.heads if config.norm == "rmsnorm" else 1)
        elif self.form == "head":
            self.q, self.k = Norm(build, size, in_branch=True), Norm(build, size, in_branch=True)
        else:
            self.q, self.k = SplitNorm(build, config.heads * size), SplitNorm(build, config.kv_heads * size)

    def forward(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.form == "head":
            return self.q(q), self.k(k)
        q_norm, k_norm = (self.both, self.both) if self.form == "neox" else (self.q, self.k)
        return q_norm(q.flatten(2)).view_as(q), k_norm(k.flatten(2)).view_as(k)
