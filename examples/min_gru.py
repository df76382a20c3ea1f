"""A mixer of your own: minGRU (Feng et al. 2024), a gated recurrence with one number of state per channel.

megatron-lite train examples/min_gru.yml --plugin examples/min_gru.py
"""

from typing import Annotated

import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor

import megatron_lite as ml


class MinGRUConfig(ml.MixerConfig):
    """Each field is a config key, which can be set for all layers or for one."""

    min_gru_expansion: PositiveInt = 2
    """The recurrence's width, as a multiple of `hidden_size`."""

    min_gru_forget_bias: Annotated[float, ml.SAME_FUNCTION] = 1.0
    """The forget gate's initial bias. It only sets initial values, so a resumed run may change it."""

    masks_documents = True
    is_recurrent = True

    @property
    def width(self) -> int:
        return self.min_gru_expansion * self.hidden_size

    def tensor_parallel_sizes(self) -> dict[str, int]:
        return {"the width of min_gru": self.width}


class MinGRU(ml.Sublayer):
    """h[t] = f[t] h[t - 1] + (1 - f[t]) candidate[t]. Each tensor-parallel rank has a shard of the channels."""

    def __init__(self, build: ml.Build[MinGRUConfig]) -> None:
        super().__init__()
        config, width = build.config, build.config.width
        self.in_proj = ml.ColumnLinear(build, config.hidden_size, width, width, bias=False)  # gate, candidate
        self.forget_bias = ml.declare((width,), lambda x, _: x.fill_(config.min_gru_forget_bias), "bias", axis=0)
        self.out_proj = ml.RowLinear(build, width, config.hidden_size, bias=False)

    def forward(self, x: Tensor, context: ml.Context) -> Tensor:
        """[tokens, hidden] to the same."""
        projected = self.in_proj.from_stream(x).unflatten(0, context.shape)  # [batch, length, 2 x local width]
        gate, candidate = projected.float().chunk(2, dim=-1)
        forget = (gate + self.forget_bias).sigmoid()
        update = (1 - forget) * candidate
        if (documents := context.recent_documents(history=1)) is not None:  # a new document forgets everything
            forget = forget * (documents[:, 1:] == documents[:, :-1]).unsqueeze(-1)

        decay, h = scan(forget, update)
        if context.state is not None:  # decoding: go on from the tokens of earlier calls
            h = h + decay * context.state.get("h", 0.0)
            context.state["h"] = h[:, -1:].clone()
        return self.out_proj(h.to(x.dtype))


def scan(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The running product of a, and h[t] = a[t] h[t - 1] + b[t], in log2(length) steps. [batch, length, channels]."""
    shift = 1
    while shift < a.shape[1]:
        b = b + a * F.pad(b, (0, 0, shift, -shift))
        a = a * F.pad(a, (0, 0, shift, -shift), value=1.0)
        shift *= 2
    return a, b


ml.register_mixer("min_gru", MinGRU, MinGRUConfig)
