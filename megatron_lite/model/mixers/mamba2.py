"""The Mamba-2 mixer (Dao and Gu 2024). Tensor parallelism splits it by heads."""

from torch import Tensor

from megatron_lite.config.layers.mamba import Mamba2Config
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import ones
from megatron_lite.model.linear import ColumnLinear, RowLinear, matmul_flops
from megatron_lite.model.mixers.recurrent import CausalConv, initial_A_log, initial_dt_bias, scan_state, whole_groups
from megatron_lite.model.norms import SplitNorm
from megatron_lite.model.parameters import declare
from megatron_lite.model.sublayer import Sublayer


class Mamba2(Sublayer):
    def __init__(self, build: Build[Mamba2Config]) -> None:
        super().__init__()
        config = build.config
        hidden, inner, heads = config.hidden_size, config.inner_size, config.heads
        bias, fp32 = config.mamba_use_bias_in_linears, config.mamba_selective_fp32_params
        self.tp, self.groups, self.chunk_size = build.tp, config.mamba2_groups, config.mamba2_chunk_size
        self.head_size, self.state_size = config.mamba2_head_size, config.mamba2_state_size
        states = self.groups * self.state_size

        self.in_proj = ColumnLinear(build, hidden, inner, inner, states, states, heads, bias=bias)  # z, x, B, C, dt
        self.conv = CausalConv(
            build, inner, states, states, width=config.mamba_conv_width, bias=config.mamba_use_bias_in_conv
        )
        self.dt_bias = declare((heads,), initial_dt_bias, "bias", axis=0)
        self.A_log = declare((heads,), initial_A_log, "state", axis=0, fp32=fp32)
        self.D = declare((heads,), ones, "state", axis=0, fp32=fp32)
        self.norm = SplitNorm(build, inner, self.groups, "rmsnorm", gated=True)
        self.out_proj = RowLinear(build, inner, hidden, bias=bias)

        needs = {"head_size": self.head_size, "state_size": self.state_size, "chunk_size": self.chunk_size}
        self.ssd = build.kernels.select("ssd", fused=True, groups=max(1, self.groups // self.tp.size), **needs)
        # The causal half of a chunk's two matmuls, then writing and reading the state.
        self.scan_flops = self.chunk_size * (states + inner) + 4 * inner * self.state_size

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inner, _, states, _, heads = self.in_proj.local_parts
        projected = self.in_proj.from_stream(x).unflatten(0, context.shape)
        z, xBC, dt = projected.split([inner, inner + 2 * states, heads], dim=-1)
        x, BC = self.conv(xBC, context).split([inner, 2 * states], dim=-1)
        B, C = whole_groups(BC.unflatten(-1, (2, states)), self.groups, self.tp).unbind(2)

        cp = context.cp
        A, D, dt_bias = map(cp.own_heads, (-self.A_log.float().exp(), self.D.float(), self.dt_bias.float()))
        state = scan_state(context, A, heads, self.head_size, self.state_size)
        x, dt, B, C = map(cp.to_heads, (x.unflatten(-1, (heads, self.head_size)), dt, B, C))
        y = self.ssd(x, dt, A, B, C, D, dt_bias, self.chunk_size, context.recent_documents(), state)
        return self.out_proj(self.norm(cp.to_tokens(y).flatten(2), z))

    def flops_per_token(self, seq_length: int) -> float:
        return matmul_flops(self) + self.conv.flops_per_token + self.scan_flops
