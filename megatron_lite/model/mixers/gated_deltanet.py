"""The Gated DeltaNet mixer (Yang, Kautz and Hatamizadeh 2024). Tensor parallelism splits it by heads."""

import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.layers.gated_deltanet import GatedDeltaNetConfig
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import ones
from megatron_lite.model.linear import ColumnLinear, RowLinear, matmul_flops
from megatron_lite.model.mixers.recurrent import COUNTED_CHUNK, CausalConv, initial_A_log, initial_dt_bias, scan_state
from megatron_lite.model.parameters import declare
from megatron_lite.model.sublayer import Sublayer


class GatedDeltaNet(Sublayer):
    def __init__(self, build: Build[GatedDeltaNetConfig]) -> None:
        super().__init__()
        config = build.config
        hidden, heads = config.hidden_size, config.value_heads
        self.key_size, self.value_size = config.deltanet_key_head_size, config.value_head_size
        self.largest_beta = 2.0 if config.deltanet_negative_eigenvalues else 1.0
        keys, values = config.key_heads * self.key_size, heads * self.value_size

        self.in_proj = ColumnLinear(build, hidden, keys, keys, values, values, heads, heads, bias=False)  # q k v z b a
        self.conv = CausalConv(build, keys, keys, values, width=config.deltanet_conv_width, bias=False)
        self.dt_bias = declare((heads,), initial_dt_bias, "bias", axis=0)
        self.A_log = declare((heads,), initial_A_log, "state", axis=0, fp32=True)
        self.norm = _HeadNorm(build)
        self.out_proj = RowLinear(build, values, hidden, bias=False)

        needs = {"key_size": self.key_size, "value_size": self.value_size, "sharers": heads // config.key_heads}
        self.delta_rule = build.kernels.select("gated_delta_rule", fused=True, **needs)
        # The causal half of a chunk's four matmuls, then reading the state twice and writing it.
        self.scan_flops = 2 * COUNTED_CHUNK * (keys + values) + 6 * values * self.key_size

    def forward(self, x: Tensor, context: Context) -> Tensor:
        keys, _, values, _, heads, _ = self.in_proj.local_parts
        projected = self.in_proj.from_stream(x).unflatten(0, context.shape)
        qkv, z, b, a = projected.split([2 * keys + values, values, heads, heads], dim=-1)
        q, k, v = self.conv(qkv, context).split([keys, keys, values], dim=-1)
        q, k = (each.unflatten(-1, (-1, self.key_size)) for each in (q, k))

        beta = self.largest_beta * b.float().sigmoid()
        log_decay = -self.A_log.float().exp() * F.softplus(a.float() + self.dt_bias)
        state = scan_state(context, beta, heads, self.value_size, self.key_size)
        inputs = map(context.cp.to_heads, (q, k, v.unflatten(-1, (heads, -1)), log_decay, beta))
        y = context.cp.to_tokens(self.delta_rule(*inputs, context.recent_documents(), state))
        return self.out_proj(self.norm(y, z))

    def flops_per_token(self, seq_length: int) -> float:
        return matmul_flops(self) + self.conv.flops_per_token + self.scan_flops


class _HeadNorm(nn.Module):
    """An RMS norm of each head, with one weight for all of them, and then the gate. Mamba-2 gates first."""

    def __init__(self, build: Build[GatedDeltaNetConfig]) -> None:
        super().__init__()
        self.tp, self.eps = build.tp, build.config.deltanet_norm_epsilon
        self.weight = declare((build.config.value_head_size,), ones, "norm")
        self.kernel = build.kernels.select("gated_norm", group_size=build.config.value_head_size, gate_last=True)

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        """y: [batch, length, heads, head size]. gate, and the result: [batch, length, heads x head size]."""
        heads = y.shape[2]
        weight = self.tp.all_reduce_grad(self.weight).repeat(heads)
        return self.kernel(y.flatten(2), gate, weight, None, heads, self.eps, False, gate_last=True)
