"""The Mamba block (Gu and Dao 2023). Tensor parallelism splits it by inner channels."""

import math

import torch
from torch import Generator, Tensor, nn

from megatron_lite.model.build import Build, declare
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import ones, uniform
from megatron_lite.model.linear import ColumnLinear, InnerRowLinear, RowLinear, matrix_flops
from megatron_lite.model.norms import Norm


class CausalConv(nn.Module):
    """A short depthwise convolution over past tokens, and its SiLU."""

    def __init__(self, build: Build, *parts: int, fused: bool) -> None:
        super().__init__()
        width, has_bias = build.config.mamba_conv_width, build.config.mamba_use_bias_in_conv
        init = uniform(width**-0.5)
        self.history = width - 1
        self.flops_per_token = 2 * width * sum(parts)
        self.weight = declare((sum(parts), width), init, "matrix", axis=0, parts=parts)
        self.bias = declare((sum(parts),), init, "bias", axis=0, parts=parts) if has_bias else None
        self.kernel = build.kernels.select("causal_conv", fused, width=width, bias=has_bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, channels] to the same."""
        if context.state is None:
            return self.kernel(x, self.weight, self.bias, context.documents)
        if "conv" not in context.state:
            context.state["conv"] = x.new_zeros(len(x), self.history, x.shape[2])
        x = torch.cat([context.state["conv"], x], dim=1)
        context.state["conv"].copy_(x[:, context.shape[1] :])
        return self.kernel(x, self.weight, self.bias, context.recent_documents(self.history))[:, self.history :]


class MambaMixer(nn.Module):
    def __init__(self, build: Build) -> None:
        super().__init__()
        config, fusion = build.config, build.kernel_config
        hidden, inner, bias = config.hidden_size, config.mamba_width, config.mamba_use_bias_in_linears
        rank, state, fp32 = math.ceil(hidden / 16), config.mamba_state_size, config.mamba_selective_fp32_params
        self.tensor, self.projected_sizes = build.tensor, [rank, state, state]
        fuse_all = fusion.mamba_inner_func_fusion

        self.in_proj = ColumnLinear(build, hidden, inner, inner, bias=bias)
        self.conv = CausalConv(build, inner, fused=fuse_all or fusion.mamba_causal_conv_fusion)
        # Each rank's channels give only a part of delta, B and C. Without their sum, TP would be another model.
        self.x_proj = InnerRowLinear(build, inner, rank + 2 * state, bias=bias, init=build.input_init)
        self.dt_proj = ColumnLinear(build, rank, inner, bias=False, init=uniform(rank**-0.5))
        self.dt_bias = declare((inner,), initial_dt_bias, "bias", axis=0)
        self.A_log = declare((inner, state), _initial_A_log, "state", axis=0, fp32=fp32)
        self.D = declare((inner,), ones, "state", axis=0, fp32=fp32)
        self.out_proj = RowLinear(build, inner, hidden, bias=bias)

        select = build.kernels.select
        self.scan = select("selective_scan", fuse_all or fusion.mamba_selective_scan_fusion, state_size=state)
        needs = {"width": config.mamba_conv_width, "bias": config.mamba_use_bias_in_conv, "state_size": state}
        as_one = fuse_all and not bias
        self.inner = select("mamba_inner", fused=True, reduce=self.tensor.size > 1, **needs) if as_one else None
        # Per state value: the decay (product and exponential), the update (three) and the read-out (two).
        self.other_flops = self.conv.flops_per_token + 7 * inner * state

    def forward(self, x: Tensor, context: Context) -> Tensor:
        xz = self.in_proj.from_stream(x).unflatten(0, context.shape)
        A, D, dt_bias = -self.A_log.float().exp(), self.D.float(), self.dt_bias.float()
        if self.inner is not None and context.state is None:
            matrices = (self.x_proj.weight, self.dt_proj.weight, self.out_proj.weight)
            reduce = self.tensor.total if self.tensor.size > 1 else None
            y = self.inner(xz, self.conv.weight, self.conv.bias, *matrices, A, D, dt_bias, context.documents, reduce)
            return self.tensor.leave(y.flatten(0, 1))

        u, z = xz.chunk(2, dim=-1)
        u = self.conv(u, context)
        delta, B, C = self.x_proj(u).split(self.projected_sizes, dim=-1)
        state = scan_state(context, A, *A.shape)
        return self.out_proj(
            self.scan(u, self.dt_proj(delta), A, B, C, D, z, dt_bias, context.recent_documents(), state)
        )


class MixerBlock(nn.Module):
    """x + mixer(norm(x)), with no MLP."""

    def __init__(self, build: Build, mixer: nn.Module) -> None:
        super().__init__()
        self.norm = Norm(build, build.config.hidden_size)
        self.mixer = mixer

    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x + self.mixer(self.norm(x), context)

    def flops_per_token(self, seq_length: int) -> float:
        assert isinstance(self.mixer.other_flops, int)
        return matrix_flops(self) + self.mixer.other_flops


def scan_state(context: Context, like: Tensor, *shape: int) -> Tensor | None:
    """The recurrent state when decoding, which is zero where a document starts."""
    if context.state is None:
        return None
    if "scan" not in context.state:
        context.state["scan"] = like.new_zeros(context.shape[0], *shape)
    elif context.documents is not None and context.position is None:  # the scan sees no boundary before its first token
        starts = context.documents[:, context.past] != context.documents[:, context.past - 1]
        if not starts.is_cpu or starts.any():
            context.state["scan"].masked_fill_(starts.view(-1, *[1] * len(shape)), 0)
    return context.state["scan"]


def initial_dt_bias(values: Tensor, generator: Generator) -> Tensor:
    """Such that its softplus, the step size, is log-uniform between 0.001 and 0.1."""
    step = values.uniform_(math.log(0.001), math.log(0.1), generator=generator).exp()
    return values.copy_(step.expm1().log())


def _initial_A_log(values: Tensor, generator: Generator) -> Tensor:
    return values.copy_(torch.arange(1, values.shape[1] + 1).log())
