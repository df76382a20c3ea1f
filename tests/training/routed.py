"""A plugin that uses all that a parameter can declare, and an optimizer that works element by element."""

import torch
import torch.nn.functional as F
from torch import nn

import megatron_lite as ml

ROUTES, WIDTH = 16, 48


def zeros(values, generator):
    values.zero_()


class Routed(ml.Sublayer):
    """Each token is scaled by the score of one route. A bias steers the choice towards the routes used least."""

    def __init__(self, build):
        super().__init__()
        hidden = build.config.hidden_size
        self.router = ml.Linear(build, hidden, ROUTES, bias=False, role="router")
        self.up = ml.ColumnLinear(build, hidden, WIDTH, bias=False, lr_multiplier=0.25)
        self.down = ml.RowLinear(build, WIDTH, hidden, bias=False)
        self.gain = ml.declare((hidden,), lambda x, _: x.fill_(1), "norm", lr_multiplier=3.0)
        self.bias = ml.declare_buffer((ROUTES,), zeros, lambda bias, load: bias.add_(load.mean() - load, alpha=2e-3))
        self.offset = ml.declare_buffer((WIDTH,), zeros, lambda mean, total: mean.lerp_(total / 128, 0.5), axis=0)
        self.tokens_seen = ml.declare_buffer((1,), zeros, torch.Tensor.add_)

    def forward(self, x, context):
        scores = self.router(x).sigmoid()
        chosen = F.one_hot((scores + self.bias).argmax(-1), ROUTES)
        inner = F.gelu(self.up.from_stream(x))
        context.add_statistics("bias", chosen.sum(0))
        context.add_statistics("offset", inner.sum(0))
        context.add_statistics("tokens_seen", chosen.sum().view(1))
        return self.down(inner - self.offset.to(x.dtype)) * (scores * chosen).sum(-1, keepdim=True) * self.gain


class Centred(ml.Sublayer):
    """Plain PyTorch, with buffers that training changes and one that it does not."""

    def __init__(self, build):
        super().__init__()
        self.linear = nn.Linear(build.config.hidden_size, build.config.hidden_size)
        self.register_buffer("mean", torch.zeros(build.config.hidden_size))
        self.register_buffer("passes", torch.tensor(0))
        self.register_buffer("started", torch.tensor(False))
        self.register_buffer("signs", torch.randn(build.config.hidden_size).sign())

    def forward(self, x, context):
        y = self.linear(x) * self.signs
        if self.training:
            self.mean, self.passes = self.mean.lerp(y.detach().mean(0), 0.5), self.passes + 1
            self.started.fill_(True)
        return y - self.mean


class RMSPropParams(ml.OptimizerParams):
    decay: float = 0.9


class RMSProp(ml.Optimizer):
    state_names = ("square",)

    def update(self, weight, gradient, state, step):
        square = state["square"].lerp_(gradient.square(), 1 - self.params.decay)
        weight.sub_(gradient / (square.sqrt() + 1e-3) + step.weight_decay * weight, alpha=step.lr)


ml.register_ffn("routed", Routed)
ml.register_ffn("centred", Centred)
ml.register_optimizer("rms_prop", RMSProp, RMSPropParams)
