"""Normalisation, over a width that one rank holds whole or that tensor parallelism has split."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.model import ModelConfig
from megatron_lite.kernels.tensors import widened
from megatron_lite.model.build import Build, declare
from megatron_lite.model.initialization import ones, zeros


class Norm(nn.Module):
    """The config's norm, or the given `kind`, over the last axis.

    It acts on the residual stream, unless `in_branch` says that each rank applies it to heads of its own.
    """

    def __init__(
        self, build: Build, width: int, kind: str | None = None, in_branch: bool = False, axis: int | None = None
    ) -> None:
        super().__init__()
        self.kind = kind or build.config.norm
        self.eps = _epsilon(self.kind, build.config)
        self.tensor, self.in_branch = build.tensor, in_branch
        has_gain = self.kind != "non_parametric_layernorm"
        has_bias = self.kind == "layernorm" and build.config.use_bias_in_norms
        shape = (1,) if self.kind == "scalenorm" else (width,)
        self.weight = declare(shape, ones, "norm", axis=axis) if has_gain else None
        self.bias = declare(shape, zeros, "norm", axis=axis) if has_bias else None
        if self.kind == "rmsnorm":
            self.rms_norm = build.kernels.select("rms_norm")

    def forward(self, x: Tensor) -> Tensor:
        share = self.tensor.shared if self.in_branch else self.tensor.on_stream
        weight = None if self.weight is None else share(self.weight)
        if self.kind == "rmsnorm":
            return self.rms_norm(x, weight, self.eps)
        if self.kind == "scalenorm" and weight is not None:
            return (F.normalize(widened(x), dim=-1, eps=self.eps) * weight).to(x.dtype)
        return F.layer_norm(x, x.shape[-1:], weight, None if self.bias is None else share(self.bias), self.eps)


class SplitNorm(Norm):
    """A norm over channels that are split among the ranks, with statistics for each of `groups` equal runs."""

    def __init__(self, build: Build, width: int, groups: int = 1, kind: str | None = None) -> None:
        super().__init__(build, width, kind, axis=0)
        self.groups = groups

    def forward(self, x: Tensor) -> Tensor:
        if self.kind == "rmsnorm" and self.groups == self.tensor.size:
            return self.rms_norm(x, self.weight, self.eps)
        grouped = widened(x).unflatten(-1, (max(1, self.groups // self.tensor.size), -1))
        if self.kind != "rmsnorm":
            grouped = grouped - self._mean(grouped)
        y = (grouped * (self._mean(grouped.square()) + self.eps).rsqrt()).flatten(-2)
        y = y if self.weight is None else y * self.weight
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _mean(self, grouped: Tensor) -> Tensor:
        mean = grouped.mean(-1, keepdim=True)
        sharers = self.tensor.size // self.groups
        if sharers <= 1:
            return mean
        own = self.tensor.rank // sharers
        by_group = F.pad(mean, (own, self.groups - own - 1))
        return torch.narrow(self.tensor.total(by_group), -1, own, 1) / sharers


def _epsilon(kind: str, config: ModelConfig) -> float:
    return {"rmsnorm": config.rms_norm_epsilon, "scalenorm": config.scalenorm_epsilon}.get(
        kind, config.layernorm_epsilon
    )
