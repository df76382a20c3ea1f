"""Which optimizer updates each parameter, with which decay and how much state."""

import math

import torch

from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.training.optim.base import MatrixOptimizer, OptimizerStep, State
from megatron_lite.training.optim.matrices import matrices_in
from megatron_lite.training.optim.optimizers import OPTIMIZERS, AdamW, KahanAdamW, Update


class Optimizers:
    """The config's optimizer. If it works on whole matrices, also the AdamW that takes the other parameters."""

    def __init__(self, config: OptimizerConfig, dtype: torch.dtype = torch.float32) -> None:
        self._config, params = config, config.choice.params
        chosen = (KahanAdamW if config.kahan_summation else OPTIMIZERS[config.choice.family])(params)
        self.matrix = chosen if isinstance(chosen, MatrixOptimizer) else None
        self.elementwise = AdamW(params) if self.matrix else chosen
        if self.matrix:
            self.matrix.model_dtype = dtype

    @property
    def state_names(self) -> list[str]:
        matrix_state = self.matrix.state_shapes(1, 1) if self.matrix else ()
        return list(dict.fromkeys((*self.elementwise.state_names, *matrix_state)))

    def takes_whole(self, spec: ParameterSpec) -> bool:
        return self.matrix is not None and spec.role in self.matrix.roles and len(spec.shape) > 1

    def name_for(self, spec: ParameterSpec) -> str:
        family = self._config.choice.family
        family = "adam" if self.matrix and not self.takes_whole(spec) else family
        return {"adam": "AdamW", "muon": "Muon"}.get(family, family)

    def weight_decay(self, spec: ParameterSpec) -> float:
        role = "matrix" if spec.role == "convolution" else spec.role  # the key counts them together
        return 0.0 if role in self._config.no_weight_decay else self._config.weight_decay

    def state_bytes(self, spec: ParameterSpec, master_bytes: int) -> int:
        """What is kept for a trained parameter, over all ranks."""
        if self.matrix is None or not self.takes_whole(spec):
            return master_bytes * len(self.elementwise.state_names) * math.prod(spec.shape)
        states = (self.matrix.state_shapes(*each.region.shape) for each in matrices_in(spec.sharding))
        return 4 * sum(math.prod(shape) for state in states for shape in state.values())

    def new_matrix_state(self, count: int, shape: tuple[int, int], device: torch.device) -> State:
        """Of a stack of `count` matrices."""
        assert self.matrix is not None
        shapes = self.matrix.state_shapes(*shape)
        return {kind: torch.zeros(count, *each, dtype=torch.float32, device=device) for kind, each in shapes.items()}

    def matrix_step(self, spec: ParameterSpec, number: int, update: Update) -> tuple[OptimizerStep, float]:
        """For one of the matrices in a parameter, with its gradient's divisor. muP leaves rate x decay as it is."""
        assert self.matrix is not None
        shape, base = (matrices_in(each)[number].region.shape for each in (spec.sharding, spec.base or spec.sharding))
        factor = self.matrix.mup_factor(shape, base, spec.growth)
        step = update.for_parameters(self.weight_decay(spec) / factor, spec.lr_multiplier * factor)
        return step, update.divisor / spec.growth.outputs
