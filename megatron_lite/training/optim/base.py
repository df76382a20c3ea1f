"""The base classes of optimizers. An optimizer is only its formula: the engine stores, shards and saves the state."""

from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from megatron_lite.model.parameters import Growth, ParameterRole
from megatron_lite.parallel.sharding import Shape

State = dict[str, Tensor]

_CHUNK = 1 << 22  # elements; bounds the fp32 temporaries of a bf16 update


class OptimizerStep(NamedTuple):
    lr: float
    """The schedule's rate, times the parameter's `lr_multiplier`."""
    weight_decay: float
    """0 for the roles in `no_weight_decay`."""
    number: int
    """1 for the first update after the state was zero."""


class Optimizer:
    """Works element by element, so it can be given any flat shard, also one that spans several parameters."""

    state_names: ClassVar[tuple[str, ...]] = ()
    """The tensors that it keeps beside the weights. They start at zero."""
    upcasts: ClassVar[bool] = True
    """Whether `update` gets the weights and the state in fp32, even where `pure_bf16` stores them in bf16."""

    def __init__(self, params: Any) -> None:
        self.params = params
        """The checked keys of `optimizer.params`."""

    def update(self, weight: Tensor, gradient: Tensor, state: State, step: OptimizerStep) -> None:
        """Change `weight` and `state` in place. The gradient is the global batch's, unscaled and clipped, in fp32."""
        raise NotImplementedError

    def update_all(self, weights: list[Tensor], states: list[State], divisor: float, step: OptimizerStep) -> None:
        """From each weight's `grad / divisor`. A fused kernel overrides this instead of `update`."""
        for tensor, state in zip(weights, states, strict=True):
            assert tensor.grad is not None
            chunks = (each.view(-1).split(_CHUNK) for each in (tensor.grad, tensor, *state.values()))
            for gradient, *stored in zip(*chunks, strict=True):
                working = [each.float() for each in stored] if self.upcasts else stored
                self.update(working[0], gradient.float() / divisor, dict(zip(state, working[1:], strict=True)), step)
                if working[0] is not stored[0]:
                    torch._foreach_copy_(stored, working)


class MatrixOptimizer(Optimizer):
    """Works on whole matrices: `update` gets one [outputs, inputs] at a time, in fp32, whatever the layout.

    Each part of a fused projection is a matrix, and so is each of a stack. Other parameters go to AdamW.
    """

    roles: ClassVar[tuple[ParameterRole, ...]] = ("matrix",)
    """Of the parameters that it takes."""
    model_dtype = torch.float32
    """That of the run's own matmuls."""

    def state_shapes(self, outputs: int, inputs: int) -> dict[str, Shape]:
        """Of one matrix's state. Override it for state that is not of the matrix's own shape."""
        return dict.fromkeys(self.state_names, (outputs, inputs))

    def update_stack(self, weights: Tensor, gradients: Tensor, state: State, step: OptimizerStep) -> None:
        """Matrices of one shape, [matrices, outputs, inputs]. Override it in place of `update` to batch the matmuls."""
        for index, (weight, gradient) in enumerate(zip(weights, gradients, strict=True)):
            self.update(weight, gradient, {kind: values[index] for kind, values in state.items()}, step)

    def mup_factor(self, shape: tuple[int, int], base: tuple[int, int], growth: Growth) -> float:
        """On the rate of a matrix that has the shape `base` in muP's base model. By default, Adam's."""
        return 1 / growth.inputs

    def flops(self, outputs: int, inputs: int) -> int:
        """Of the matmuls in one matrix's update, for `plan`."""
        return 0
