"""Linear layers, named by how tensor parallelism splits them."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megatron_lite.config.layers.shared import SharedKeys
from megatron_lite.kernels.matmul import linear
from megatron_lite.model.build import Build
from megatron_lite.model.initialization import Initializer, zeros
from megatron_lite.model.parameters import ParameterRole, declare
from megatron_lite.parallel.tensor import TensorParallel


class Matmuls:
    """The three matmuls of a linear layer, on [tokens, channels]. float8 overrides them."""

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The layer, differentiably."""
        return linear(x, weight, bias)

    def output(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return F.linear(x, weight, bias)

    def input_gradient(self, gradient: Tensor, weight: Tensor) -> Tensor:
        return gradient @ weight

    def weight_gradient(self, gradient: Tensor, x: Tensor) -> Tensor:
        return gradient.T @ x


class LinearFunction(torch.autograd.Function):
    """A linear layer whose backward pass is written out.

    If `x` is `tp.copy_to_region(stream)`, its gradient goes to `stream` directly: the ranks sum it while each computes
    its weight gradient.
    """

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        matmuls: Matmuls,
        stream: Tensor | None,
        tp: TensorParallel | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)  # ZeRO-3 can free the parameter itself, but not a view of it
        ctx.matmuls, ctx.tp = matmuls, tp
        return matmuls.output(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias, _, for_stream, _ = ctx.needs_input_grad
        grad_x = ctx.matmuls.input_gradient(gradient, weight) if for_x or for_stream else None
        wait = ctx.tp.start_input_grad_reduce(grad_x) if for_stream else None
        grad_weight = ctx.matmuls.weight_gradient(gradient, x) if for_weight else None
        grad_bias = gradient.sum(0) if for_bias else None
        return grad_x if for_x else None, grad_weight, grad_bias, None, None if wait is None else wait(), None


class Linear(nn.Module):
    """Replicated on every tensor-parallel rank. It acts on the residual stream."""

    def __init__(
        self,
        build: Build[SharedKeys],
        inputs: int,
        *outputs: int,
        bias: bool,
        init: Initializer | None = None,
        axis: int | None = None,
        role: ParameterRole = "matrix",
        lr_multiplier: float = 1.0,
    ) -> None:
        super().__init__()
        self.tp = build.tp
        self.matmuls = Matmuls()
        self.matmul_flops = 2 * inputs * sum(outputs)
        parts = outputs if axis == 0 else None
        shape, init = (sum(outputs), inputs), init or build.input_init
        self.role = role
        self.weight = declare(shape, init, role, axis=axis, parts=parts, lr_multiplier=lr_multiplier)
        self.bias = declare((sum(outputs),), zeros, "bias", axis=0 if parts else None, parts=parts) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return self.matmuls(x, self.weight, self.bias)


class ColumnLinear(Linear):
    """Column-parallel: each rank has a shard of the outputs. Several `outputs` are fused, each sharded separately."""

    def __init__(
        self,
        build: Build[SharedKeys],
        inputs: int,
        *outputs: int,
        bias: bool,
        init: Initializer | None = None,
        **spec: Any,
    ) -> None:
        super().__init__(build, inputs, *outputs, bias=bias, init=init, axis=0, **spec)
        self.local_parts = [part // build.tp.size for part in outputs]

    def forward(self, x: Tensor, stream: Tensor | None = None) -> Tensor:
        if stream is None:
            return self.matmuls(x, self.weight, self.bias)
        return LinearFunction.apply(x.detach(), self.weight, self.bias, self.matmuls, stream, self.tp)

    def from_stream(self, x: Tensor) -> Tensor:
        """Copy the residual stream `x` to the tensor-parallel region and project it. x: [tokens, inputs]."""
        overlaps = self.tp.size > 1 and self.weight.requires_grad and torch.is_grad_enabled()
        # Hooks get the copied tensor. Its own backward collective runs only if one of them differentiates through it.
        return self(self.tp.copy_to_region(x), stream=x if overlaps else None)


class RowLinear(Linear):
    """Row-parallel: each rank has a shard of the inputs, and the outputs are reduced into the residual stream."""

    def __init__(
        self,
        build: Build[SharedKeys],
        inputs: int,
        outputs: int,
        bias: bool,
        init: Initializer | None = None,
        **spec: Any,
    ) -> None:
        super().__init__(build, inputs, outputs, bias=bias, init=init or build.output_init, axis=1, **spec)

    def forward(self, x: Tensor) -> Tensor:
        """[..., inputs / ranks] to [tokens, outputs]."""
        x = x.flatten(0, -2)
        if self.tp.size == 1:
            return self.matmuls(x, self.weight, self.bias)
        y = self.tp.reduce_from_region(self.matmuls(x, self.weight))
        return y if self.bias is None else y + self.bias


class InnerRowLinear(RowLinear):
    """Row-parallel inside the tensor-parallel region: the outputs are all-reduced, so every rank has the sum."""

    def forward(self, x: Tensor) -> Tensor:
        y = self.tp.all_reduce(self.matmuls(x, self.weight))
        return y if self.bias is None else y + self.tp.all_reduce_grad(self.bias)


def matmul_flops(module: nn.Module) -> int:
    """Forward FLOPs per token of all the linear layers in a module, over all ranks."""
    return sum(vars(each).get("matmul_flops", 0) for each in module.modules())


matrix_flops = matmul_flops  # its name in release 0.1
