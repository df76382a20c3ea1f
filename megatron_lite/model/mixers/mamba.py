"""The Mamba mixer (Gu and Dao 2023). Tensor parallelism splits it by inner channels."""

from typing import Any

import torch
from torch import Generator, Tensor, nn

from megatron_lite.config.layers.mamba import MambaConfig
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import ones, uniform
from megatron_lite.model.linear import ColumnLinear, InnerRowLinear, RowLinear, matmul_flops
from megatron_lite.model.mixers.recurrent import CausalConv, initial_dt_bias, scan_state
from megatron_lite.model.norms import Norm
from megatron_lite.model.parameters import declare
from megatron_lite.model.sublayer import Sublayer


class Mamba(Sublayer):
    def __init__(self, build: Build[MambaConfig]) -> None:
        super().__init__()
        config = build.config
        hidden, inner, bias = config.hidden_size, config.inner_size, config.mamba_use_bias_in_linears
        rank, state, fp32 = config.dt_rank, config.mamba_state_size, config.mamba_selective_fp32_params
        self.tp, self.projected_sizes = build.tp, [rank, state, state]
        conv: dict[str, Any] = {"width": config.mamba_conv_width, "bias": config.mamba_use_bias_in_conv}
        fuse_all = config.mamba_inner_func_fusion if build.fusion is None else build.fusion

        self.in_proj = ColumnLinear(build, hidden, inner, inner, bias=bias)
        self.conv = CausalConv(build, inner, **conv, fused=fuse_all or config.mamba_causal_conv_fusion)
        # Each rank's channels give only a part of delta, B and C. Without their sum, TP would be another model.
        self.x_proj = InnerRowLinear(build, inner, rank + 2 * state, bias=bias, init=build.input_init)
        self.has_norms = config.has_inner_norms
        if self.has_norms:
            norms = (Norm(build, size, config.mamba_dt_bc_norm, in_branch=True) for size in self.projected_sizes)
            self.dt_norm, self.B_norm, self.C_norm = norms
        self.dt_proj = ColumnLinear(build, rank, inner, bias=False, init=uniform(rank**-0.5))
        self.dt_bias = declare((inner,), initial_dt_bias, "bias", axis=0)
        self.A_log = declare((inner, state), _initial_A_log, "state", axis=0, fp32=fp32)
        self.D = declare((inner,), ones, "state", axis=0, fp32=fp32)
        self.out_proj = RowLinear(build, inner, hidden, bias=bias)

        select = build.kernels.select
        self.scan = select("selective_scan", fuse_all or config.mamba_selective_scan_fusion, state_size=state)
        as_one = fuse_all and not bias and not self.has_norms
        is_split = self.tp.size * build.layout.context_size > 1
        self.inner = select("mamba_inner", fused=True, reduce=is_split, state_size=state, **conv) if as_one else None
        # Per state value: the decay (multiply and exponential), the update (three) and the read-out (two).
        self.scan_flops = 7 * inner * state

    def forward(self, x: Tensor, context: Context) -> Tensor:
        cp, xz = context.cp, self.in_proj.from_stream(x).unflatten(0, context.shape)
        A, D, dt_bias = map(cp.own_heads, (-self.A_log.float().exp(), self.D.float(), self.dt_bias.float()))
        if self.inner is not None and context.state is None:
            # The one kernel holds the projections too, so context parallelism splits it as tensor parallelism does.
            xz, own = cp.to_heads(xz.unflatten(-1, (2, -1)), axis=3).flatten(2), cp.own_heads
            conv = own(self.conv.weight), None if self.conv.bias is None else own(self.conv.bias)
            matrices = own(self.x_proj.weight, 1), own(self.dt_proj.weight), own(self.out_proj.weight, 1)
            reduce = (lambda y: cp.all_reduce(self.tp.all_reduce(y))) if self.tp.size * cp.size > 1 else None
            y = self.inner(xz, *conv, *matrices, A, D, dt_bias, context.documents, reduce)
            return self.tp.reduce_from_region(cp.reduce_scatter(y).flatten(0, 1))

        u, z = xz.chunk(2, dim=-1)
        u = self.conv(cp.copied(u), context)
        delta, B, C = self.x_proj(u).split(self.projected_sizes, dim=-1)
        if self.has_norms:
            delta, B, C = self.dt_norm(delta), self.B_norm(B), self.C_norm(C)
        u, delta, z = map(cp.to_heads, (u, self.dt_proj(delta), z))
        state = scan_state(context, A, *A.shape)
        y = self.scan(u, delta, A, cp.gather(B), cp.gather(C), D, z, dt_bias, context.recent_documents(), state)
        return self.out_proj(cp.to_tokens(y))

    def flops_per_token(self, seq_length: int) -> float:
        return matmul_flops(self) + self.conv.flops_per_token + self.scan_flops

    def fused_linears(self) -> dict[nn.Module, str]:
        inside = () if self.inner is None else (self.x_proj, self.dt_proj, self.out_proj)
        return dict.fromkeys(inside, "mamba_inner_func_fusion")

    def unfuse(self) -> None:
        self.inner = None


def _initial_A_log(values: Tensor, generator: Generator) -> Tensor:
    return values.copy_(torch.arange(1, values.shape[1] + 1).log())
