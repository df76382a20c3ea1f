"""Which optimizer updates each parameter, with which decay and how much state."""

import math

import torch
from torch import Tensor

from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.training.optim.base import MatrixOptimizer, OptimizerStep, State, matrices_in
from megatron_lite.training.optim.optimizers import OPTIMIZERS, AdamW, KahanAdamW


class Optimizers:
    """The config's optimizer. If it works on whole matrices, also the AdamW that takes the other parameters."""

    def __init__(self, config: OptimizerConfig) -> None:
        self._config, params = config, config.choice.params
        chosen = (KahanAdamW if config.kahan_summation else OPTIMIZERS[config.choice.family])(params)
        self.matrix = chosen if isinstance(chosen, MatrixOptimizer) else None
        self.elementwise = AdamW(params) if self.matrix else chosen

    @property
    def state_names(self) -> list[str]:
        matrix_state = self.matrix.state_shapes(1, 1) if self.matrix else ()
        return list(dict.fromkeys((*self.elementwise.state_names, *matrix_state)))

    def takes_whole(self, spec: ParameterSpec) -> bool:
        return self.matrix is not None and spec.role in self.matrix.roles and len(spec.shape) > 1

    def name_for(self, spec: ParameterSpec) -> str:
        family = self._config.choice.family
        return "AdamW" if family == "adam" or (self.matrix and not self.takes_whole(spec)) else family

    def weight_decay(self, spec: ParameterSpec) -> float:
        role = "matrix" if spec.role == "convolution" else spec.role  # the key counts them together
        return 0.0 if role in self._config.no_weight_decay else self._config.weight_decay

    def state_size(self, spec: ParameterSpec) -> int:
        """The elements that are kept for a trained parameter, over all ranks."""
        if not self.takes_whole(spec):
            return len(self.elementwise.state_names) * math.prod(spec.shape)
        states = self.new_matrix_states(spec, torch.device("meta"))
        return sum(each.numel() for state in states for each in state.values())

    def new_matrix_states(self, spec: ParameterSpec, device: torch.device) -> list[State]:
        """One for each matrix in the parameter."""
        assert self.matrix is not None
        matrices = _matrices(spec, torch.empty(spec.shape, device="meta"))
        return [
            {name: torch.zeros(shape, dtype=torch.float32, device=device) for name, shape in shapes.items()}
            for shapes in (self.matrix.state_shapes(*each.shape) for each in matrices)
        ]

    def update_matrices(
        self, spec: ParameterSpec, weight: Tensor, gradient: Tensor, states: list[State], step: OptimizerStep
    ) -> None:
        """`weight` and `gradient` are the parameter's logical tensors."""
        assert self.matrix is not None
        for matrix, own_gradient, state in zip(_matrices(spec, weight), _matrices(spec, gradient), states, strict=True):
            self.matrix.update(matrix, own_gradient, state, step)


def _matrices(spec: ParameterSpec, tensor: Tensor) -> list[Tensor]:
    return list(matrices_in(tensor, spec.sharding.axis, spec.sharding.parts))
