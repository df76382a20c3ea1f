"""A training step in one process, on the reference kernels. It shares the layers with the trainer, and nothing else."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config import NeoXArgs
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.data.samples import Rows
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.matmul import set_tf32
from megatron_lite.kernels.operations import OPERATIONS
from megatron_lite.model import Build, Context, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.float8 import use_float8
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.plugins.registry import registered
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.optim.base import OptimizerStep, State

OUTPUT, INPUT_GRADIENT, GRADIENT = "output", "input_gradient", "gradient"


@dataclass
class Result:
    loss: float = 0.0
    tensors: dict[tuple[str, str], Tensor] = field(default_factory=dict)
    """By kind and name: each parameter's gradient, and some tokens of each layer's output and input gradient."""
    statistics: dict[str, Tensor] = field(default_factory=dict)
    """For the update of each saved buffer."""

    @property
    def gradient_norm(self) -> float:
        return sum(norm(each) ** 2 for (kind, _), each in self.tensors.items() if kind == GRADIENT) ** 0.5


def norm(values: Tensor) -> float:
    """Summed in pieces, since one long fp32 sum loses digits on a CPU."""
    pieces = [torch.linalg.vector_norm(each, dtype=torch.float32) for each in values.flatten().split(1 << 18)]
    return float(torch.stack(pieces).double().norm())


def reference_build(args: NeoXArgs, device: torch.device, dtype: torch.dtype) -> Build[ModelConfig]:
    forced = dict.fromkeys(OPERATIONS, "reference")
    return Build(args.model, KernelSelector(device, dtype, args.loss.document_masking, forced), fusion=False)


def named_layers(model: LanguageModel) -> dict[str, Any]:
    names = {module: name for name, module in model.named_modules()}
    return {names[layer]: layer for layer in model.layers}


def targets_of(rows: Rows, args: NeoXArgs, eod_id: int) -> Tensor:
    """-1 where nothing is to be predicted."""
    targets = torch.tensor(rows.targets)
    masked = (targets < 0) | torch.isin(targets, torch.tensor(args.loss.masked_target_ids, dtype=targets.dtype))
    if args.loss.eod_mask_loss:
        masked |= torch.tensor(rows.tokens[:, :-1]) == eod_id
    return targets.masked_fill(masked, -1)


class Reference:
    """In fp32. With `rounds_to`, it works in the run's own precision instead, which shows what rounding alone does."""

    def __init__(self, args: NeoXArgs, device: torch.device, rows: int, rounds_to: torch.dtype | None = None) -> None:
        self._args, self._device, self._rows, self._uses_tf32 = args, device, rows, rounds_to == torch.float32
        dtype = rounds_to or torch.float32
        self.model = adapt(LanguageModel(reference_build(args, device, dtype)), args.adaptation)
        if rounds_to and args.precision.float8_recipe:
            as_run = adapt(LanguageModel(Build(args.model)), args.adaptation)
            use_float8(self.model, as_run, args.precision.model_copy(update={"float8_emulate": True}))
        self.model.allocate(device, dtype)

    def forward_backward(self, rows: Rows, targets: Tensor, watched: range, token_weight: float) -> Result:
        """The mean loss of a global batch, and its gradients. `watched` are the tokens whose activations are kept.

        Each token's loss is multiplied by `token_weight` for the backward pass, which matters only to fp16's range.
        """
        count, length = max(1, int((targets >= 0).sum())), targets.shape[1]
        tokens, documents = torch.tensor(rows.tokens[:, :-1]), torch.tensor(rows.documents)
        result, kept = Result(), defaultdict(list)
        for first in range(0, len(tokens), self._rows):
            part = [each[first : first + self._rows].to(self._device) for each in (tokens, targets, documents)]
            own = watched_part(watched, first * length, part[0].numel())[1]
            with _matmul_precision(self._uses_tf32):
                loss, streams = self._pass(*part, token_weight=token_weight, kept=own, statistics=result.statistics)
            result.loss += loss / count
            for (kind, name), values in streams.items():
                kept[kind, name].append(values if kind == OUTPUT else values / (token_weight * count))
            for name, weight in self.model.weights.items():
                if weight.requires_grad:
                    total = result.tensors.get((GRADIENT, name))
                    gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
                    gradient, weight.grad = gradient.float().div_(token_weight * count), None
                    result.tensors[GRADIENT, name] = gradient if total is None else total.add_(gradient)
        result.tensors |= {key: torch.cat(parts) for key, parts in kept.items()}
        return result

    def update_buffers(self, statistics: dict[str, Tensor]) -> dict[str, float]:
        """Returns the summed size of each one's changes."""
        before = {name: self.model.weights[name].clone() for name in statistics}
        self.model.update_buffers(statistics)
        return {name: float((self.model.weights[name] - old).abs().sum()) for name, old in before.items()}

    def _pass(
        self,
        tokens: Tensor,
        targets: Tensor,
        documents: Tensor,
        *,
        token_weight: float,
        kept: slice,
        statistics: dict[str, Tensor],
    ) -> tuple[float, dict[tuple[str, str], Tensor]]:
        """Back through one layer at a time, since a reference kernel keeps every state and score."""
        context = Context((len(tokens), tokens.shape[1]), documents if self._args.loss.document_masking else None)
        *body, (_, head) = layers = list(named_layers(self.model).items())
        inputs, streams = [tokens], {}
        with torch.no_grad():
            for name, layer in body:
                own = replace(context, terms={}, statistics={})
                inputs.append(layer(inputs[-1], own))
                for buffer, values in self.model.statistics_by_buffer(name, own).items():
                    statistics[buffer] = values + statistics.get(buffer, 0)
                streams[OUTPUT, name] = inputs[-1][kept].to(torch.float32, copy=True)

        loss, gradient = 0.0, None
        for name, layer in reversed(layers):
            x = inputs.pop()
            y = layer(x.requires_grad_(x.is_floating_point()), context)
            if layer is head:
                logits, counted = y.float(), targets.flatten() >= 0
                y = F.cross_entropy(logits, targets.flatten(), ignore_index=-1, reduction="sum")
                loss = float(y.detach())
                if self._args.loss.z_loss:
                    y = y + self._args.loss.z_loss * (logits.logsumexp(-1).square() * counted).sum()
                y = y * token_weight
            if y.requires_grad:
                y.backward(gradient)
            if (gradient := x.grad) is not None:
                streams[INPUT_GRADIENT, name] = gradient[kept].to(torch.float32, copy=True)
        return loss, streams


def watched_part(watched: range, first: int, count: int) -> tuple[int, slice]:
    """Of `count` tokens from number `first` on: how many watched tokens precede them, and which of them are watched."""
    before = -(-first // watched.step)
    return before, slice(before * watched.step - first, max(0, min(count, watched.stop - first)), watched.step)


class ReferenceOptimizer:
    """The textbook formulas, or a plugin's own on whole tensors. The run rounds its moments to `state_dtype`."""

    def __init__(self, config: OptimizerConfig, state_dtype: torch.dtype) -> None:
        self._config, self._state_dtype, self.updates = config, state_dtype, 0
        self._moments: dict[tuple[str, int], Tensor] = {}
        self._optimizers = Optimizers(config)
        self._states: dict[str, list[State]] = {}

    def step(self, model: LanguageModel, gradients: dict[str, Tensor], rate: float) -> dict[str, float]:
        """Update the weights in place. Returns the summed size of each one's changes."""
        config, sizes = self._config, {}
        total = sum(norm(each) ** 2 for each in gradients.values()) ** 0.5
        clip = min(1.0, config.gradient_clipping / (total + 1e-6)) if config.gradient_clipping else 1.0
        self.updates += 1
        for name, gradient in gradients.items():
            weight, spec = model.weights[name].data, model.specs[name]
            decay = 0.0 if spec.role.replace("convolution", "matrix") in config.no_weight_decay else config.weight_decay
            step = OptimizerStep(rate * spec.lr_multiplier, decay, self.updates)
            if self._optimizers.name_for(spec) in registered("optimizer"):
                before = weight.clone()
                self._plugin_update(name, spec, weight, gradient * clip, step)
                sizes[name] = float(before.sub_(weight).abs_().sum())
                continue
            old = [self._moments.get((name, index), gradient.new_zeros(())).float() for index in range(2)]
            direction, new = self._direction(gradient * clip, *old)
            for index, moment in enumerate(new):
                self._moments[name, index] = moment if spec.fp32 else moment.to(self._state_dtype)
            change = direction.add(weight, alpha=decay).mul_(step.lr)
            weight.sub_(change)
            sizes[name] = float(change.abs_().sum())
        return sizes

    def _plugin_update(
        self, name: str, spec: ParameterSpec, weight: Tensor, gradient: Tensor, step: OptimizerStep
    ) -> None:
        optimizers = self._optimizers
        if optimizers.takes_whole(spec):
            states = self._states.get(name) or optimizers.new_matrix_states(spec, weight.device)
            optimizers.update_matrices(spec, weight, gradient, states, step)
        else:
            kinds = optimizers.elementwise.state_names
            states = self._states.get(name) or [{kind: torch.zeros_like(weight) for kind in kinds}]
            weight.grad = gradient
            optimizers.elementwise.update_all([weight], states, 1.0, step)
            for values in () if spec.fp32 else states[0].values():
                values.copy_(values.to(self._state_dtype))
        self._states[name] = states

    def _direction(self, gradient: Tensor, mean: Tensor, square: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The direction of the step, and the new moments."""
        settings = self._config.choice.params
        match "adam" if self._optimizers.matrix else self._config.choice.family:
            case "adam":
                first, second = settings.betas or (0.9, 0.999)
                mean, square = first * mean + (1 - first) * gradient, second * square + (1 - second) * gradient**2
                root = (square / (1 - second**self.updates)).sqrt_().add_(settings.eps or 1e-8)
                return mean / (1 - first**self.updates) / root, [mean, square]
            case "lion":
                first, second = settings.betas or (0.9, 0.99)
                return (first * mean + (1 - first) * gradient).sign(), [second * mean + (1 - second) * gradient]
            case "sgd":
                mean = (settings.momentum or 0.0) * mean + gradient
                return mean, [mean]
        raise NotImplementedError(f"the reference has no {self._config.choice.family}")


@contextmanager
def _matmul_precision(uses_tf32: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    set_tf32(uses_tf32)
    try:
        yield
    finally:
        set_tf32(before)
