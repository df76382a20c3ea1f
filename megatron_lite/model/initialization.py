"""Initial values. A tensor is always drawn whole, from the seed and its name, so that no layout can change it."""

import hashlib
import math
from collections.abc import Callable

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


def initializer(method: InitMethod, config: SharedKeys, depth: int) -> Initializer:
    """One of the config's methods, for a matrix of shape [outputs, inputs] that has `depth` layers before it."""
    layers, width, sigma = config.num_layers, config.hidden_size, config.init_method_std

    def fill(matrix: Tensor, generator: Generator) -> object:
        outputs, inputs = matrix.shape
        if method == "xavier_uniform":
            return nn.init.xavier_uniform_(matrix, generator=generator)
        if method in ("orthogonal", "scaled_orthogonal"):
            return nn.init.orthogonal_(matrix, math.sqrt(2 if method == "orthogonal" else 2 / layers), generator)
        deviation = {
            "normal": sigma,
            "scaled_normal": sigma / math.sqrt(2 * layers),
            "single_residual_scaled_normal": sigma / math.sqrt(layers),
            "small_init": math.sqrt(2 / (5 * width)),
            "wang_init": 2 / (layers * math.sqrt(width)),
            "xavier_normal": math.sqrt(2 / (inputs + outputs)),
            "fan_in_normal": 1 / math.sqrt(inputs),
            "depth_scaled_fan_in_normal": 1 / math.sqrt(inputs * 2 * (depth + 1)),
        }[method]
        if config.init_truncation is None:
            return matrix.normal_(0, deviation, generator=generator)
        limit = config.init_truncation * deviation
        return nn.init.trunc_normal_(matrix, 0, deviation, -limit, limit, generator)

    return fill


def zeros(values: Tensor, generator: Generator) -> Tensor:
    return values.zero_()


def ones(values: Tensor, generator: Generator) -> Tensor:
    return values.fill_(1)


def uniform(bound: float) -> Initializer:
    return lambda values, generator: values.uniform_(-bound, bound, generator=generator)
