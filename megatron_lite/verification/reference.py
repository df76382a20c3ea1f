"""A training step in one process, on the reference kernels. It shares the layers with the trainer, and nothing else."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.config import NeoXArgs
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.objectives import LANGUAGE_MODEL
from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.kernels import KernelSelector
from megatron_lite.kernels.matmul import set_tf32
from megatron_lite.kernels.operations import OPERATIONS
from megatron_lite.model import Build, Context, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.auxiliary import CHOICES
from megatron_lite.model.float8 import use_float8
from megatron_lite.model.output import ModelOutput
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.parallel.sharding import Sharding
from megatron_lite.plugins.registry import registered
from megatron_lite.training.job import Job
from megatron_lite.training.objectives import Batch, build_objective
from megatron_lite.training.objectives.preference import PreferenceObjective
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
    choices: dict[str, Tensor] = field(default_factory=dict)
    """By layer, the experts that it would have chosen for each token, had it not followed the run."""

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


def reference_batches(job: Job, first_sample: int, sizes: BatchSizes, rows_each: int) -> list[Batch]:
    """A global batch in parts, masked without the trainer's help."""
    loss, batches, end = job.args.loss, [], first_sample + sizes.samples
    if isinstance(job.objective, PreferenceObjective):  # a row for each sequence, however the run packs them
        samples, each = range(first_sample, end), max(1, rows_each // loss.sequences_per_sample)
        parts = (samples[first : first + each] for first in range(0, len(samples), each))
        return [job.objective.read(job.train, part, samples, packs=False) for part in parts]
    for first in range(first_sample, end, rows_each):
        tokens, targets, documents = map(torch.tensor, job.train.rows(first, min(rows_each, end - first)))
        length = sizes.seq_length
        tokens, targets, documents = tokens[:, : length + 1], targets[:, :length], documents[:, :length].contiguous()
        masked = (targets < 0) | torch.isin(targets, torch.tensor(loss.masked_target_ids, dtype=targets.dtype))
        if loss.eod_mask_loss:
            masked |= tokens[:, :-1] == job.tokenizer.eod_id
        batch = Batch(first, tokens[:, :-1].contiguous(), targets.masked_fill(masked, -1), documents)
        batches.append(replace(batch, fields=job.objective.fields(batch)))
    return batches


class Reference:
    """In fp32. With `rounds_to`, it works in the run's own precision instead, which shows what rounding alone does."""

    def __init__(self, args: NeoXArgs, device: torch.device, rounds_to: torch.dtype | None = None) -> None:
        self._args, self._device, self._uses_tf32 = args, device, rounds_to == torch.float32
        self._objective = build_objective(args)
        dtype = rounds_to or torch.float32
        self.model = adapt(LanguageModel(reference_build(args, device, dtype)), args.adaptation)
        if rounds_to and args.precision.float8_recipe:
            as_run = adapt(LanguageModel(Build(args.model)), args.adaptation)
            use_float8(self.model, as_run, args.precision.model_copy(update={"float8_emulate": True}))
        self.model.allocate(device, dtype)

    def forward_backward(
        self, batches: list[Batch], watched: range, token_weight: float, choices: dict[str, Tensor]
    ) -> Result:
        """The mean loss of a global batch, and its gradients. `watched` are the tokens whose activations are kept.

        Each token's loss is multiplied by `token_weight` for the backward pass, which matters only to fp16's range.
        `choices` has the run's experts for each token, by layer.
        """
        count, rows = sum(map(self._objective.count, batches)), sum(len(each.tokens) for each in batches)
        batches = [each.map(lambda tensor: tensor.to(self._device)) for each in batches]
        totals = self._prepass(batches) if self._objective.has_prepass else {}
        result, kept = Result(), defaultdict(list)
        for batch in batches:
            first_row = (batch.first_sample - batches[0].first_sample) * self._args.loss.sequences_per_sample
            first_token = first_row * batch.tokens.shape[1]
            own = watched_part(watched, first_token, batch.tokens.numel())[1]
            mean_weight = token_weight * count * len(batch.tokens) / rows
            tokens = slice(first_token, first_token + batch.tokens.numel())
            replayed = {name: each[tokens].to(self._device) for name, each in choices.items()}
            with _matmul_precision(self._uses_tf32):
                loss, streams = self._pass(
                    replace(batch, totals=totals), token_weight, mean_weight, own, replayed, result
                )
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
        batch: Batch,
        token_weight: float,
        mean_weight: float,
        kept: slice,
        choices: dict[str, Tensor],
        result: Result,
    ) -> tuple[float, dict[tuple[str, str], Tensor]]:
        """Back through one layer at a time, since a reference kernel keeps every state and score.

        `mean_weight` is the factor on the layers' own losses, which are means over this batch.
        """
        *body, (_, head) = layers = list(named_layers(self.model).items())
        inputs, streams = [batch.tokens], {}
        with torch.no_grad():
            for name, layer in body:
                context = self._context(batch, choices.get(name))
                inputs.append(layer(inputs[-1], context))
                if name in choices:
                    own = context.terms[CHOICES].mean.cpu()
                    result.choices[name] = torch.cat([result.choices.get(name, own[:0]), own])
                for buffer, values in self.model.statistics_by_buffer(name, context).items():
                    result.statistics[buffer] = values + result.statistics.get(buffer, 0)
                streams[OUTPUT, name] = inputs[-1][kept].to(torch.float32, copy=True)
                if isinstance(self._objective, PreferenceObjective) and self._objective.packs:
                    streams[OUTPUT, name][batch.documents.flatten()[kept] > 0] = 0  # the run has no such padding

        loss, gradient = 0.0, None
        for name, layer in reversed(layers):
            x, context = inputs.pop(), self._context(batch, choices.get(name))
            x.requires_grad_(x.is_floating_point())
            if layer is head:
                loss, y = self._loss(x, batch, token_weight)
            else:
                y = layer(x, context)
            ends = [
                (y, gradient),
                *((term.mean * mean_weight, None) for term in context.terms.values() if term.is_loss),
            ]
            if ends := [end for end in ends if end[0].requires_grad]:
                torch.autograd.backward([values for values, _ in ends], [each for _, each in ends])
            if (gradient := x.grad) is not None:
                streams[INPUT_GRADIENT, name] = gradient[kept].to(torch.float32, copy=True)
        return loss, streams

    def _loss(self, x: Tensor, batch: Batch, token_weight: float) -> tuple[float, Tensor]:
        """The summed main metric, and the weighted objective. The language model's is written out anew."""
        assert self.model.head is not None
        if self._args.loss.train_impl == LANGUAGE_MODEL:
            logits, targets = self.model.head(x, self._context(batch)).float(), batch.targets.flatten()
            loss = F.cross_entropy(logits, targets, ignore_index=-1, reduction="sum")
            z_loss = (
                self._args.loss.z_loss and self._args.loss.z_loss * logits.logsumexp(-1)[targets >= 0].square().sum()
            )
            return float(loss.detach()), (loss + z_loss + self._future_loss(x, batch)) * token_weight
        metrics: dict[str, Tensor] = {}

        def objective(output: ModelOutput) -> Tensor:
            loss = self._objective.loss(output, batch)
            metrics.update(output.metrics, loss=loss.detach())
            return loss

        weighted = self.model.head(x, replace(self._context(batch), loss=objective, loss_weight=token_weight))
        return float(metrics[self._objective.main_metric]), weighted

    def _future_loss(self, x: Tensor, batch: Batch) -> Tensor:
        """Multi-token prediction, from whole logits and from targets that are shifted here."""
        head, config, total = self.model.head, self._args.model, x.new_zeros((), dtype=torch.float32)
        assert head is not None
        for ahead, future in enumerate(head.mtp or (), 1):
            places = torch.arange(max(0, batch.tokens.shape[1] - 1 - ahead), device=x.device)
            is_inside = batch.documents[:, places] == batch.documents[:, places + 1 + ahead]
            logits = head.logits(future(head.norm(x))).float().unflatten(0, batch.tokens.shape)[:, places]
            targets = batch.targets[:, places + ahead].where(is_inside, -1)
            total = total + F.cross_entropy(logits.transpose(1, 2), targets, ignore_index=-1, reduction="sum")
        return total * config.mtp_loss_weight / max(1, config.mtp_heads)

    @torch.no_grad()
    def _prepass(self, batches: list[Batch]) -> dict[str, Tensor]:
        found: list[dict[str, Tensor]] = []

        def keep(batch: Batch, output: ModelOutput) -> Tensor:
            found.append(self._objective.prepass(output, batch))
            return batch.tokens.new_zeros(())

        assert self.model.head is not None
        self.model.eval()  # as in the run
        for batch in (each.for_prepass or each for each in batches):
            context = replace(self._context(batch), loss=partial(keep, batch))
            self.model.head(self.model.transform(batch.tokens, context), context)
        self.model.train()
        return {name: torch.stack([each[name].float() for each in found]).sum(0) for name in found[0]}

    def _context(self, batch: Batch, choices: Tensor | None = None) -> Context:
        (rows, length), documents = batch.tokens.shape, batch.documents if self._args.loss.document_masking else None
        return Context((rows, length), documents, keeps_choices=True, replayed_choices=choices)


def watched_part(watched: range, first: int, count: int) -> tuple[int, slice]:
    """Of `count` tokens from number `first` on: how many watched tokens precede them, and which of them are watched."""
    before = -(-first // watched.step)
    return before, slice(before * watched.step - first, max(0, min(count, watched.stop - first)), watched.step)


class ReferenceOptimizer:
    """The textbook formulas, or a plugin's own on whole tensors.

    The run rounds its moments to `state_dtype`, and the results of Muon's matmuls to `iteration_dtype`.
    """

    def __init__(self, config: OptimizerConfig, state_dtype: torch.dtype, iteration_dtype: torch.dtype) -> None:
        self._config, self._state_dtype, self._iteration_dtype, self.updates = config, state_dtype, iteration_dtype, 0
        self.rounding: dict[str, float] = {}
        """For each of Muon's parameters, the summed effect of that rounding on its last update."""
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
            chosen, factor = self._optimizers.name_for(spec), clip * spec.growth.outputs
            widening = 1.0 if chosen == "Muon" else spec.growth.inputs  # under muP, Muon has its own rule
            step = OptimizerStep(rate * spec.lr_multiplier / widening, decay * widening, self.updates)
            if chosen in ("Muon", *registered("optimizer")):
                before, update = weight.clone(), self._muon_update if chosen == "Muon" else self._plugin_update
                update(name, spec, weight, gradient * factor, step)
                sizes[name] = float(before.sub_(weight).abs_().sum())
                continue
            old = [self._moments.get((name, index), gradient.new_zeros(())).float() for index in range(2)]
            direction, new = self._direction(gradient * factor, *old)
            for index, moment in enumerate(new):
                self._moments[name, index] = moment if spec.fp32 else moment.to(self._state_dtype)
            change = direction.add(weight, alpha=step.weight_decay).mul_(step.lr)
            weight.sub_(change)
            sizes[name] = float(change.abs_().sum())
        return sizes

    def _muon_update(
        self, name: str, spec: ParameterSpec, weight: Tensor, gradient: Tensor, step: OptimizerStep
    ) -> None:
        settings: Any = self._config.choice.params
        beta, lr = settings.momentum, step.lr * (settings.muon_lr / settings.lr if settings.muon_lr else 1)
        mean = self._moments[name, 0] = beta * self._moments.get((name, 0), 0) + (1 - beta) * gradient.double()
        direction = beta * mean + (1 - beta) * gradient if settings.nesterov else mean
        self.rounding[name] = 0.0
        base = spec.base or spec.sharding
        base_shapes = (each.shape for each in _matrices(base, torch.empty(base.shape, device="meta")))
        matrices, directions = (_matrices(spec.sharding, each) for each in (weight, direction))
        for matrix, own, (rows, columns) in zip(matrices, directions, base_shapes, strict=True):
            is_original = settings.adjust_lr_fn == "original"
            scale = max(1, rows / columns) ** 0.5 if is_original else 0.2 * max(rows, columns) ** 0.5
            scale *= (len(matrix) / rows) ** 0.5 / (matrix.shape[1] / columns) ** 0.5
            exact, rounded = (_newton_schulz(own, settings, each) for each in (torch.float64, self._iteration_dtype))
            matrix.copy_(matrix - lr * (scale * exact + step.weight_decay * matrix))
            self.rounding[name] += lr * scale * float((rounded - exact).abs().sum())

    def _plugin_update(
        self, name: str, spec: ParameterSpec, weight: Tensor, gradient: Tensor, step: OptimizerStep
    ) -> None:
        optimizers = self._optimizers
        if optimizers.takes_whole(spec):
            assert optimizers.matrix is not None
            weights, gradients = (_matrices(spec.sharding, each) for each in (weight, gradient))
            shapes = ((len(each), each.shape[1]) for each in weights)
            states = self._states.get(name) or [optimizers.new_matrix_state(1, each, weight.device) for each in shapes]
            for matrix, own_gradient, state in zip(weights, gradients, states, strict=True):
                optimizers.matrix.update_stack(matrix[None], own_gradient[None], state, step)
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


class ReferenceAverage:
    """The mean of the weights after each update, in which one counts (1 - its decay) x the decays of all later ones."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor, float]] = {}

    def add(self, name: str, weight: Tensor, decay: float) -> Tensor:
        weighted, total = self._sums.get(name, (0.0, 0.0))
        weighted, total = (1 - decay) * weight.double() + decay * weighted, 1 - decay + decay * total
        self._sums[name] = weighted, total
        return weighted / total


def _matrices(sharding: Sharding, logical: Tensor) -> list[Tensor]:
    """Views of each fused part, and of each matrix in a stack."""
    parts, axis = sharding.parts, sharding.axis or 0
    found = list(logical.split(list(parts), axis)) if parts else [logical]
    while found[0].dim() > 2:
        found = [inner for each in found for inner in each]
    return [each for each in found if each.numel()]


def _newton_schulz(matrix: Tensor, settings: Any, rounds_to: torch.dtype) -> Tensor:
    """X becomes a X + (b A + c A A) X, where A = X X^T. The sums are in fp32 unless `rounds_to` is wider."""

    def stored(values: Tensor) -> Tensor:
        return values.to(rounds_to).to(torch.promote_types(rounds_to, torch.float32))

    (a, b, c), is_tall = settings.ns_coefficients, len(matrix) > matrix.shape[1]
    X = stored((matrix.T if is_tall else matrix) / max(float(matrix.norm()), 1e-7))
    for _ in range(settings.ns_steps):
        A = stored(X @ X.T)
        X = stored(a * X + stored(b * A + c * (A @ A)) @ X)
    return X.T if is_tall else X


@contextmanager
def _matmul_precision(uses_tf32: bool) -> Iterator[None]:
    before = torch.backends.cuda.matmul.allow_tf32
    set_tf32(uses_tf32)
    try:
        yield
    finally:
        set_tf32(before)
