"""Linear layers, named by how tensor parallelism splits them."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.kernels.products import fastest_cpu_products
from megatron_lite.model.build import Build, declare
from megatron_lite.model.initialization import Initializer, zeros


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. For the few rows of a decoding batch, a CPU is faster with the factors swapped."""
    is_eager_inference = not torch.is_grad_enabled() and not torch.compiler.is_compiling()
    if not (is_eager_inference and x.is_cpu and x.dim() == 2 and 1 <= len(x) <= 16):
        return F.linear(x, weight, bias)
    if len(x) > 1:
        with fastest_cpu_products():
            y = (weight @ x.T).T.contiguous()
    else:  # MKL leaves a matrix times a vector to one thread, but shares out a batch of them
        shares = math.gcd(len(weight), torch.get_num_threads())
        y = torch.bmm(weight.unflatten(0, (shares, -1)), x.T.expand(shares, -1, -1)).view(1, -1)
    return y if bias is None else y + bias


class Linear(nn.Module):
    """Whole on every rank. It acts on the residual stream."""

    def __init__(
        self,
        build: Build,
        inputs: int,
        *outputs: int,
        bias: bool,
        init: Initializer | None = None,
        axis: int | None = None,
    ) -> None:
        super().__init__()
        self.tensor = build.tensor
        self.product: Callable[..., Tensor] = product  # float8 replaces it
        self.flops_per_token = 2 * inputs * sum(outputs)
        parts = outputs if axis == 0 else None
        self.weight = declare((sum(outputs), inputs), init or build.input_init, "matrix", axis=axis, parts=parts)
        self.bias = declare((sum(outputs),), zeros, "bias", axis=0 if parts else None, parts=parts) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        bias = None if self.bias is None else self.tensor.on_stream(self.bias)
        return self.product(x, self.tensor.on_stream(self.weight), bias)


class ColumnLinear(Linear):
    """Each rank computes its share of the outputs. Several `outputs` make a fused projection, each part split alone."""

    def __init__(self, build: Build, inputs: int, *outputs: int, bias: bool, init: Initializer | None = None) -> None:
        super().__init__(build, inputs, *outputs, bias=bias, init=init, axis=0)
        self.local_parts = [part // build.tensor.size for part in outputs]

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.weight, self.bias)

    def from_stream(self, x: Tensor) -> Tensor:
        """Begin a branch: project `x` as the residual stream holds it."""
        return self(self.tensor.enter(x))


class RowLinear(Linear):
    """Ends a branch: each rank holds a share of the inputs, and the sum of their results joins the residual stream."""

    def __init__(self, build: Build, inputs: int, outputs: int, bias: bool, init: Initializer | None = None) -> None:
        super().__init__(build, inputs, outputs, bias=bias, init=init or build.output_init, axis=1)

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs / ranks] to [tokens, outputs]."""
        x = x.flatten(0, -2)
        if self.tensor.size == 1:
            return self.product(x, self.weight, self.bias)
        y = self.tensor.leave(self.product(x, self.weight))
        return y if self.bias is None else y + self.tensor.on_stream(self.bias)


class InnerRowLinear(RowLinear):
    """The same split in the middle of a branch, where every rank goes on with the whole sum."""

    def forward(self, x: Tensor) -> Tensor:
        y = self.tensor.total(self.product(x, self.weight))
        return y if self.bias is None else y + self.tensor.shared(self.bias)


def matrix_flops(module: nn.Module) -> int:
    """Forward FLOPs per token of all the linear layers in a module, over all ranks."""
    return sum(each.flops_per_token for each in module.modules() if isinstance(each, Linear))
