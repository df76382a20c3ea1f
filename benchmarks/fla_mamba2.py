"""Mamba-2 on the Triton kernels of fla-core.

fla's own Mamba-2 layer calls mamba-ssm or else plain PyTorch, so it would time nothing of fla. The scan is gated linear
attention with one decay for each head: C is the query, B the key, and x times the step size the value.
"""

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.modules.norm import RMSNorm, RMSNormGated
from fla.ops.simple_gla import chunk_simple_gla
from torch import Tensor, nn

from megatron_lite.config.conditions import KeyView


class Mixer(nn.Module):
    def __init__(self, config: KeyView) -> None:
        super().__init__()
        inner, heads, self.groups = config.inner_size, config.heads, config.mamba2_groups
        states = self.groups * config.mamba2_state_size
        self.projected, self.convolved = [inner, inner + 2 * states, heads], [inner, states, states]
        self.in_proj = nn.Linear(config.hidden_size, sum(self.projected), bias=False)
        self.conv = nn.Linear(config.mamba_conv_width, sum(self.convolved))  # holds a weight and a bias of these shapes
        self.dt_bias = nn.Parameter(torch.full((heads,), -4.0))
        self.A_log = nn.Parameter(torch.linspace(1, 16, heads).log())
        self.D = nn.Parameter(torch.ones(heads))
        self.norm = RMSNormGated(inner, config.rms_norm_epsilon, group_size=inner // self.groups)
        self.out_proj = nn.Linear(inner, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        z, xBC, dt = self.in_proj(hidden).split(self.projected, dim=-1)
        xBC, _ = causal_conv1d(xBC, self.conv.weight, self.conv.bias, activation="silu")
        x, B, C = xBC.split(self.convolved, dim=-1)
        heads, steps = len(self.D), F.softplus(dt.float() + self.dt_bias)
        x = x.unflatten(-1, (heads, -1))
        B, C = (each.unflatten(-1, (self.groups, -1)).repeat_interleave(heads // self.groups, dim=2) for each in (B, C))
        y, _ = chunk_simple_gla(C, B, x * steps.to(x.dtype)[..., None], g=-self.A_log.float().exp() * steps, scale=1.0)
        return self.out_proj(self.norm(torch.addcmul(y, x, self.D[:, None]).flatten(2), z))


class Backbone(nn.Module):
    def __init__(self, config: KeyView) -> None:
        super().__init__()
        self.embedding = nn.Embedding(config.vocab_size, config.hidden_size)
        nn.init.normal_(self.embedding.weight, std=0.02)
        self.mixers = nn.ModuleList(Mixer(config) for _ in range(config.num_layers))
        norms = (RMSNorm(config.hidden_size, eps=config.rms_norm_epsilon) for _ in range(config.num_layers + 1))
        self.norms = nn.ModuleList(norms)

    def forward(self, tokens: Tensor) -> Tensor:
        branch, residual = self.embedding(tokens), None
        for norm, mixer in zip(self.norms, self.mixers, strict=False):
            normed, residual = norm(branch, residual, prenorm=True)  # the addition is fused into the norm
            branch = mixer(normed)
        return self.norms[-1](branch, residual)
