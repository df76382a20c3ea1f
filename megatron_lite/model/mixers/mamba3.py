"""The Mamba-3 mixer (Lahoti et al. 2026), with a single input and output. Tensor parallelism splits it by heads."""

import math

import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config.layers.mamba3 import Mamba3Config
from megatron_lite.kernels.trapezoidal_scan.reference import State
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import ones
from megatron_lite.model.linear import ColumnLinear, RowLinear, matmul_flops
from megatron_lite.model.mixers.recurrent import COUNTED_CHUNK, initial_dt_bias, scan_state, whole_groups
from megatron_lite.model.norms import Norm
from megatron_lite.model.parameters import declare
from megatron_lite.model.sublayer import Sublayer

_SLOWEST_DECAY = 1e-4


class Mamba3(Sublayer):
    def __init__(self, build: Build[Mamba3Config]) -> None:
        super().__init__()
        config = build.config
        hidden, inner, heads = config.hidden_size, config.inner_size, config.heads
        self.tp, self.groups, self.angles = build.tp, config.mamba3_groups, config.angles
        self.head_size, self.state_size = config.mamba3_head_size, config.mamba3_state_size
        states = self.groups * self.state_size

        parts = (inner, inner, states, states, heads, heads, heads, self.angles)  # z, x, B, C, dt, A, trapezoid, angles
        self.in_proj = ColumnLinear(build, hidden, *parts, bias=False)
        self.dt_bias = declare((heads,), initial_dt_bias, "bias", axis=0)
        self.B_norm, self.C_norm = (Norm(build, self.state_size, "rmsnorm", in_branch=True) for _ in "BC")
        self.B_bias, self.C_bias = (declare((heads, self.state_size), ones, "bias", axis=0) for _ in "BC")
        self.D = declare((heads,), ones, "state", axis=0, fp32=True)
        self.out_proj = RowLinear(build, inner, hidden, bias=False)

        needs = {"head_size": self.head_size, "state_size": self.state_size, "angles": self.angles}
        self.scan = build.kernels.select("trapezoidal_scan", fused=True, **needs)
        # As in Mamba-2, but each head has a B and a C of its own.
        self.scan_flops = COUNTED_CHUNK * (heads * self.state_size + inner) + 4 * inner * self.state_size

    def forward(self, x: Tensor, context: Context) -> Tensor:
        inner, _, states, _, heads, _, _, angles = self.in_proj.local_parts
        cp, projected = context.cp, self.in_proj.from_stream(x).unflatten(0, context.shape)
        z, x, BC, by_head, turns = projected.split([inner, inner, 2 * states, 3 * heads, angles], dim=-1)
        BC, by_head, turns = map(cp.copied, (BC, by_head, turns))
        z, x = (each.unflatten(-1, (heads, self.head_size)) for each in (z, x))
        B, C = whole_groups(BC.unflatten(-1, (2, states)), self.groups, self.tp).unbind(2)
        dt, A, trapezoid = by_head.float().chunk(3, dim=-1)

        steps = F.softplus(dt + self.dt_bias)
        log_decay = -F.softplus(A).clamp_min(_SLOWEST_DECAY) * steps
        frequencies = math.pi * whole_groups(turns, 1, self.tp).squeeze(2).float().tanh()  # all heads share them
        y = self.scan(
            *map(cp.to_heads, (x, z, steps, log_decay, trapezoid.sigmoid())),
            *(cp.gather(frequencies), cp.to_heads(self.B_norm(B)), cp.to_heads(self.C_norm(C))),
            *map(cp.own_heads, (self.B_bias, self.C_bias, self.D.float())),
            *(context.recent_documents(), self._state(context, steps)),
        )
        return self.out_proj(cp.to_tokens(y).flatten(2))

    def flops_per_token(self, seq_length: int) -> float:
        return matmul_flops(self) + self.scan_flops

    def _state(self, context: Context, steps: Tensor) -> State | None:
        if context.state is None:
            return None
        p, n = self.head_size, self.state_size
        shapes = {"scan": (p, n), "weight": (), "x": (p,), "B": (n,), "phase": (self.angles,)}
        return State._make(
            scan_state(context, steps, steps.shape[2], *each, name=name) for name, each in shapes.items()
        )
