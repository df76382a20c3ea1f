"""What recurrent mixers share: a short convolution, a state for decoding, groups of heads, and initial values."""

import math

import torch
from torch import Generator, Tensor, nn

from megatron_lite.config.layers.shared import SharedKeys
from megatron_lite.model.build import Build
from megatron_lite.model.context import Context
from megatron_lite.model.initialization import uniform
from megatron_lite.model.parameters import declare
from megatron_lite.parallel.tensor import TensorParallel

COUNTED_CHUNK = 64
"""The tokens in a chunk of a scan, for counting its FLOPs."""


class CausalConv(nn.Module):
    """A short depthwise convolution over past tokens, and its SiLU."""

    def __init__(self, build: Build[SharedKeys], *parts: int, width: int, bias: bool, fused: bool = True) -> None:
        super().__init__()
        init = uniform(width**-0.5)
        self.history = width - 1
        self.flops_per_token = 2 * width * sum(parts)
        self.weight = declare((sum(parts), width), init, "convolution", axis=0, parts=parts)
        self.bias = declare((sum(parts),), init, "bias", axis=0, parts=parts) if bias else None
        self.kernel = build.kernels.select("causal_conv", fused, width=width, bias=bias)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        """[batch, length, channels] to the same."""
        if context.cp.size > 1:
            return self._on_own_tokens(x, context)
        if context.state is None:
            return self.kernel(x, self.weight, self.bias, context.documents)
        if "conv" not in context.state:
            context.state["conv"] = x.new_zeros(len(x), self.history, x.shape[2])
        x = torch.cat([context.state["conv"], x], dim=1)
        context.state["conv"].copy_(x[:, context.shape[1] :])
        return self.kernel(x, self.weight, self.bias, context.recent_documents(self.history))[:, self.history :]

    def _on_own_tokens(self, x: Tensor, context: Context) -> Tensor:
        """Only the first few outputs need the rank before. They are computed apart, so that no copy of x is kept."""
        history, documents = self.history, context.recent_documents(self.history)

        def convolve(inputs: Tensor, skipped: int) -> Tensor:
            first = context.cp.rank * x.shape[1] + skipped
            own = None if documents is None else documents[:, first : first + inputs.shape[1]]
            return self.kernel(inputs, self.weight, self.bias, own)

        y = convolve(x, history)
        if not history:
            return y
        start = convolve(torch.cat([context.cp.tokens_before(x, history), x[:, :history]], dim=1), 0)
        return torch.cat([start[:, history:], y[:, history:]], dim=1)


def scan_state(context: Context, like: Tensor, *shape: int, name: str = "scan") -> Tensor | None:
    """The recurrent state when decoding, which is zero where a document starts."""
    if context.state is None:
        return None
    if name not in context.state:
        context.state[name] = like.new_zeros(context.shape[0], *shape)
    elif context.documents is not None and context.position is None:  # the scan sees no boundary before its first token
        starts = context.documents[:, context.past] != context.documents[:, context.past - 1]
        if not starts.is_cpu or starts.any():
            context.state[name].masked_fill_(starts.view(-1, *[1] * len(shape)), 0)
    return context.state[name]


def whole_groups(channels: Tensor, groups: int, tp: TensorParallel) -> Tensor:
    """[..., this rank's channels] to [..., the groups that its heads use, a group's channels]."""
    sharers = tp.size // groups
    if sharers > 1:  # each rank has only a slice of its group
        slices = tp.all_gather(channels[None]).chunk(groups)[tp.rank // sharers]
        channels = torch.cat(slices.unbind(), dim=-1)
    return channels.unflatten(-1, (max(1, groups // tp.size), -1))


def initial_dt_bias(values: Tensor, generator: Generator) -> Tensor:
    """Such that its softplus, the step size, is log-uniform between 0.001 and 0.1."""
    step = values.uniform_(math.log(0.001), math.log(0.1), generator=generator).exp()
    return values.copy_(step.expm1().log())


def initial_A_log(values: Tensor, generator: Generator) -> Tensor:
    return values.uniform_(1, 16, generator=generator).log_()
