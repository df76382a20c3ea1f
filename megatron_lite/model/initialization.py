"""Initial values. A tensor is always drawn whole, from the seed and its name, so that no layout can change it."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor, nn

from megatron_lite.config.layers.shared import InitMethod, SharedKeys
from megatron_lite.parallel.sharding import Shape

Initializer = Callable[[Tensor, Generator], object]
"""Fills an fp32 tensor of the logical shape."""


def derived_seed(*parts: object) -> int:
    """A seed that depends on each part, and is the same in every process."""
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def initial_values(name: str, shape: Shape, init: Initializer, seed: int) -> Tensor:
    values = torch.empty(shape, dtype=torch.float32, device="cpu")
    init(values, Generator().manual_seed(derived_seed(seed, name)))
    return values


@dataclass(frozen=True)
class MethodInit:
    """One of the config's methods, for a matrix [outputs, inputs], or a stack of them, with `depth` layers before."""

    method: InitMethod
    config: SharedKeys
    depth: int
    factor: float = 1.0

    def __call__(self, values: Tensor, generator: Generator) -> None:
        factor = self.factor * (self.config.mup_init_scale if self.config.use_mup else 1.0)
        for matrix in values.view(-1, *values.shape[-2:]):
            self._draw(matrix, generator)
        if factor != 1:
            values.mul_(factor)

    def deviation(self, shape: Shape) -> float:
        """Of the method's own values, before any truncation."""
        layers, width, sigma = self.config.num_layers, self.config.hidden_size, self.config.init_method_std
        outputs, inputs = shape[-2:]
        return {
            "normal": sigma,
            "scaled_normal": sigma / math.sqrt(2 * layers),
            "single_residual_scaled_normal": sigma / math.sqrt(layers),
            "small_init": math.sqrt(2 / (5 * width)),
            "wang_init": 2 / (layers * math.sqrt(width)),
            **dict.fromkeys(("xavier_normal", "xavier_uniform"), math.sqrt(2 / (inputs + outputs))),
            **dict.fromkeys(("orthogonal", "scaled_orthogonal"), self._gain / math.sqrt(max(inputs, outputs))),
            "fan_in_normal": 1 / math.sqrt(inputs),
            "depth_scaled_fan_in_normal": 1 / math.sqrt(inputs * 2 * (self.depth + 1)),
        }[self.method]

    def with_deviation(self, shape: Shape, deviation: float) -> "MethodInit":
        return replace(self, factor=deviation / self.deviation(shape))

    @property
    def _gain(self) -> float:
        return math.sqrt(2 if self.method == "orthogonal" else 2 / self.config.num_layers)

    def _draw(self, matrix: Tensor, generator: Generator) -> None:
        deviation = self.deviation(matrix.shape)
        if self.method == "xavier_uniform":
            nn.init.xavier_uniform_(matrix, generator=generator)
        elif self.method in ("orthogonal", "scaled_orthogonal"):
            nn.init.orthogonal_(matrix, self._gain, generator)
        elif self.config.init_truncation is None:
            matrix.normal_(0, deviation, generator=generator)
        else:
            limit = self.config.init_truncation * deviation
            nn.init.trunc_normal_(matrix, 0, deviation, -limit, limit, generator)


def zeros(values: Tensor, generator: Generator) -> Tensor:
    return values.zero_()


def ones(values: Tensor, generator: Generator) -> Tensor:
    return values.fill_(1)


def uniform(bound: float) -> Initializer:
    return lambda values, generator: values.uniform_(-bound, bound, generator=generator)
