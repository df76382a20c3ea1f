"""Hold each training step to the reference.

The reference begins every step from the run's weights, and its optimizer is given the run's gradients. So no rounding
error is carried from one comparison into the next: two Adam runs that were left to themselves would drift apart.
"""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_lite.checkpoint import EMA
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.model.auxiliary import CHOICES
from megatron_lite.monitoring.metrics_file import METRICS_FILE, read_metrics
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.objectives.preference import PreferenceObjective
from megatron_lite.training.optim.ema import ema_coefficient
from megatron_lite.training.optim.optimizers import Update
from megatron_lite.training.totals import from_all_ranks
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.errors import TrainingError, UserError
from megatron_lite.utils.phases import enter_phase
from megatron_lite.verification import shards
from megatron_lite.verification.layers import check_registered_layers
from megatron_lite.verification.reference import (
    GRADIENT,
    INPUT_GRADIENT,
    OUTPUT,
    Reference,
    ReferenceAverage,
    ReferenceOptimizer,
    Result,
    named_layers,
    norm,
    reference_batches,
    watched_part,
)
from megatron_lite.verification.schedules import samples_of_step
from megatron_lite.verification.sizing import Sizing
from megatron_lite.verification.tolerances import Measurement, precision_of

_WATCHED_TOKENS = 1024


def train_until_update(trainer: Trainer) -> None:
    """fp16 skips steps until its loss scale is low enough. The trainer raises if none is."""
    updates = trainer.state.optimizer_updates
    while trainer.state.optimizer_updates == updates:
        trainer.train_step()


def logged(trainer: Trainer, name: str) -> float:
    """On rank 0: a metric of the last step, as the user would read it."""
    *_, line = read_metrics(Path(trainer.args.logging.log_dir) / METRICS_FILE)
    return math.nan if line[name] is None else line[name]


class StepCheck:
    """Every method is collective. Rank 0 runs the reference, and each rank checks its own copies."""

    def __init__(self, trainer: Trainer, sizing: Sizing) -> None:
        self._trainer, self._engine, args = trainer, trainer.engine, trainer.args
        self._whole = adapt(LanguageModel(Build(args.model)), args.adaptation)
        self._streams: dict[tuple[str, str], Tensor] = {}
        self._batch: list[MicroBatch] = []
        self._found: list[Measurement] = []
        self._step, self._scale = 0, 1.0

        self._device = self._engine.device if sizing.reference_device == "cuda" else torch.device("cpu")
        self._reference_rows = sizing.reference_rows
        self._references: list[Reference] = []
        if dist.get_rank() == 0:
            is_exact = precision_of(args, self._engine.dtype, self._engine.device) == "fp32"
            for rounds_to in [None] if is_exact else [None, self._engine.dtype]:
                self._references.append(Reference(args, self._device, rounds_to))
        has_bf16_moments = args.precision.pure_bf16 and self._engine.dtype == torch.bfloat16
        self._master_dtype = torch.bfloat16 if has_bf16_moments else torch.float32
        self._optimizer = ReferenceOptimizer(args.optimization, self._master_dtype, self._iteration_dtype())
        self._average = ReferenceAverage()
        self._reference_loss = self._reference_norm = self._rounded_loss = self._rounded_norm = math.nan
        self._update_sizes: dict[str, float] = {}

    def run(self, steps: int) -> tuple[list[Measurement], str | None]:
        """This rank's measurements, and the error that ended the training early, if any."""
        self._follow_weights()
        if self._references:
            enter_phase("checking the plugins' layers", bounded=False)
            self._found += check_registered_layers(self._references[0].model, self._trainer.job.sizes.seq_length)
        for self._step in range(1, steps + 1):
            try:
                with self._comparing_before_each_update():
                    train_until_update(self._trainer)
            except TrainingError as error:
                self._compare_backward_pass()  # the gradients are still there, and show where it began
                return self._found, str(error)
            if self._references:
                names = self._trainer.job.objective.main_metric, "grad_norm"
                loss, total = (logged(self._trainer, f"train/{name}") for name in names)
                expected = self._reference_loss
                self._note("loss", "", abs(loss - expected), 1.0, abs(self._rounded_loss - expected))
                expected = self._reference_norm
                self._note("grad_norm", "", abs(total - expected), expected, abs(self._rounded_norm - expected))
            self._follow_weights()
        return self._found, None

    def _iteration_dtype(self) -> torch.dtype:
        """Of Muon's matmuls. TF32 has the digits of fp16."""
        if self._engine.dtype != torch.float32:
            return torch.bfloat16
        uses_tf32 = self._engine.device.type == "cuda" and self._trainer.args.precision.allow_tf32
        return torch.float16 if uses_tf32 else torch.float32

    @property
    def _samples(self) -> tuple[int, BatchSizes]:
        return samples_of_step(self._trainer.args, self._trainer.job.sizes, self._trainer.state.step + 1)

    @property
    def _watched(self) -> range:
        """Some tokens of the step's first micro-batches."""
        sizes = self._samples[1]
        first_tokens = sizes.tokens // sizes.accumulation * self._trainer.args.loss.sequences_per_sample
        return range(0, first_tokens, first_tokens // _WATCHED_TOKENS | 1)

    @contextmanager
    def _comparing_before_each_update(self) -> Iterator[None]:
        engine, forward_backward, step = self._engine, self._engine.forward_backward, self._engine.step

        def watched_forward_backward(batch: list[MicroBatch]) -> None:
            self._batch = [MicroBatch(data, replace(context, keeps_choices=True)) for data, context in batch]
            scaling = self._trainer.state.loss_scale
            self._scale = scaling.scale if scaling else 1.0
            with self._recording_streams():
                forward_backward(self._batch)

        def compared_step(update: Update | None) -> None:
            if update is not None:
                self._compare_backward_pass()
            step(update)

        vars(engine).update(forward_backward=watched_forward_backward, step=compared_step)
        try:
            yield
        finally:
            del vars(engine)["forward_backward"], vars(engine)["step"]

    @contextmanager
    def _recording_streams(self) -> Iterator[None]:
        """Keep each layer's first output and input gradient. An operator in `keep` would upset a recomputation."""
        self._streams.clear()

        def keep(name: str, layer: Any, inputs: tuple[Tensor, ...], output: Any) -> None:
            if (OUTPUT, name) not in self._streams:
                self._streams[OUTPUT, name] = output
                if inputs[0].requires_grad:
                    hooks.callback(inputs[0].register_hook(partial(keep_gradient, name)).remove)

        def keep_gradient(name: str, gradient: Tensor) -> None:
            if (INPUT_GRADIENT, name) not in self._streams:
                self._streams[INPUT_GRADIENT, name] = gradient.clone()

        with ExitStack() as hooks:
            for name, layer in named_layers(self._engine.model).items():
                hooks.callback(layer.register_forward_hook(partial(keep, name)).remove)
            yield

    def _compare_backward_pass(self) -> None:
        trainer, engine, (first_sample, sizes) = self._trainer, self._engine, self._samples
        enter_phase(f"the reference's step {self._step}", bounded=False)
        batches = reference_batches(trainer.job, first_sample, sizes, self._reference_rows)
        if not (count := sum(map(trainer.job.objective.count, batches))):
            raise UserError(
                f"a batch of {sizes.samples} x {sizes.seq_length} tokens has no target, so there is nothing to check"
            )
        token_weight = self._scale * engine.mesh.dp_cp.size / sizes.tokens  # as the trainer weighs a token's loss
        choices = self._choices()
        results = [each.forward_backward(batches, self._watched, token_weight, choices) for each in self._references]
        if results:
            for name, chosen in choices.items():
                exact, rounded = (each.choices[name] for each in (results[0], results[-1]))
                self._note("routing", name, _unshared(chosen, exact), chosen.numel(), _unshared(rounded, exact))
            self._reference_loss, self._reference_norm = results[0].loss, results[0].gradient_norm
            self._rounded_loss, self._rounded_norm = results[-1].loss, results[-1].gradient_norm

        names, tp = list(named_layers(self._whole)), engine.model.tp
        for kind, layers, divisor in ((OUTPUT, names[:-1], 1.0), (INPUT_GRADIENT, names[1:], token_weight * count)):
            for name in layers:
                blocks = self._stream_blocks(self._streams.get((kind, name)))
                owned = blocks if tp.sequence_parallel or tp.rank == 0 else []
                whole = shards.joined(engine, (len(self._watched), trainer.args.model.hidden_size), owned)
                self._compare(kind, name, whole, blocks, divisor, results)
        self._streams.clear()

        gradients = {}
        for name, spec in self._whole.specs.items():
            if self._whole.weights[name].requires_grad:
                blocks = shards.gradient_shards(engine, name)
                whole = shards.joined_parameter(engine, name, spec.sharding.shape, blocks)
                whole = self._compare(GRADIENT, name, whole, blocks, self._scale * count / sizes.tokens, results)
                if results:
                    gradients[name] = whole
        if results:
            rate = trainer.job.state.schedule.rate(self._optimizer.updates)
            self._update_sizes = self._optimizer.step(self._references[0].model, gradients, rate)
            for reference, result in reversed(list(zip(self._references, results, strict=True))):
                self._update_sizes |= reference.update_buffers(result.statistics)
            torch.cuda.empty_cache()  # NCCL and Triton cannot take memory from PyTorch's cache
        enter_phase(f"the update of step {self._step}")

    def _choices(self) -> dict[str, Tensor]:
        """By layer, the experts that the run chose for each token of the global batch."""
        own = {
            (depth, data.first_sample): values.cpu()
            for data, context in self._batch
            for (depth, name, _), values in (context.auxiliary.values if context.auxiliary else {}).items()
            if name == CHOICES and self._engine.mesh.counts_rows
        }
        parts = sorted(item for each in from_all_ranks(own) for item in each.items())
        by_depth = groupby(parts, key=lambda item: item[0][0])
        return {f"blocks.{depth}": torch.cat([values for _, values in items]) for depth, items in by_depth}

    def _stream_blocks(self, stream: Tensor | None) -> list[Shard]:
        if stream is None:
            return []
        sizes, tp, mesh = self._samples[1], self._engine.model.tp, self._engine.mesh
        objective, rows = self._trainer.job.objective, sizes.micro * self._trainer.args.loss.sequences_per_sample
        if isinstance(objective, PreferenceObjective) and objective.packs:
            return list(self._packed_stream_blocks(stream.detach(), rows, sizes.seq_length))
        numbers = torch.arange(sizes.dp_size * rows * sizes.seq_length)
        numbers = numbers.view(sizes.dp_size, rows, mesh.cp.size, -1)[mesh.dp.rank, :, mesh.cp.rank]
        run = math.gcd(numbers.shape[1], len(stream))  # tokens that are neighbours in the global batch too
        blocks = []
        for first, values in zip(tp.local_tokens(numbers.flatten())[::run].tolist(), stream.split(run), strict=True):
            before, own = watched_part(self._watched, first, run)
            blocks.append(Shard((before, 0), values.detach()[own]))
        return blocks

    def _packed_stream_blocks(self, stream: Tensor, rows: int, length: int) -> Iterator[Shard]:
        """The run has its sequences in one row, of which this rank holds a stretch. The reference pads each."""
        tp, mesh = self._engine.model.tp, self._engine.mesh
        offset = len(stream) * (mesh.cp.rank * tp.size + tp.rank if tp.sequence_parallel else mesh.cp.rank)
        for row, (begin, end) in enumerate(self._batch[0].data.fields["spans"].tolist(), mesh.dp.rank * rows):
            if (first := max(begin, offset)) < (last := min(end, offset + len(stream))):
                before, own = watched_part(self._watched, row * length + first - begin, last - first)
                yield Shard((before, 0), stream[first - offset : last - offset][own])

    def _compare(
        self, kind: str, name: str, whole: Tensor, own: list[Shard], divisor: float, results: list[Result]
    ) -> Tensor:
        """Compare this rank's copy with the owner's, and that with the reference. Returns it, divided."""
        if own:
            errors = [norm(block.data.to(whole) - whole[block.slices]) for block in own]
            self._note(kind, name, math.hypot(*errors) / divisor)
        if results:
            whole, expected = whole.div_(divisor).to(self._device), results[0].tensors.pop((kind, name))
            rounding = norm(results[1].tensors.pop((kind, name)) - expected) if results[1:] else 0.0
            self._note(kind, name, norm(whole - expected), norm(expected), rounding)
        return whole

    @torch.no_grad()
    def _follow_weights(self) -> None:
        """Check the update if there was one, and hand the run's weights to the reference."""
        engine = self._engine
        for name, spec in self._whole.specs.items():
            enter_phase("comparing the weights")
            masters = shards.master_shards(engine, name)
            whole = shards.joined_parameter(engine, name, spec.sharding.shape, masters)
            for copy in (masters, shards.working_shards(engine, name)) if self._step else ():
                errors = [_excess(block.data.to(whole), whole[block.slices], block.data.dtype) for block in copy]
                self._note("copies", name, sum(errors))
            if self._references and self._step:
                expected, size = self._references[0].model.weights[name], self._update_sizes.get(name, 0.0)
                dtype = torch.float32 if spec.fp32 else self._master_dtype
                error = _excess(whole.to(self._device), expected, dtype)
                if spec.update is None:
                    self._note("update", name, error, size, self._optimizer.rounding.get(name, 0.0))
                else:  # each reference has summed its own statistics
                    rounding = _excess(self._references[-1].model.weights[name], expected, dtype)
                    self._note("buffer", name, error, size, rounding)
                self._note("copies", name, 0.0, size)
            if engine.average and self._step and (spec.is_buffer or self._whole.weights[name].requires_grad):
                self._compare_average(name, whole)
            for reference in self._references:
                reference.model.weights[name].copy_(whole)

    def _compare_average(self, name: str, weight: Tensor) -> None:
        trainer, engine = self._trainer, self._engine
        whole = shards.joined_parameter(engine, name, weight.shape, shards.master_shards(engine, name, EMA))
        if self._references:
            decay = 1 - ema_coefficient(trainer.args.optimization, trainer.job.budget, trainer.state.step)
            expected = self._average.add(name, weight.cpu(), decay)
            # Each update rounds the average once more.
            error = _excess(whole.cpu(), expected, torch.float32, roundings=self._step)
            self._note("ema", name, error, self._update_sizes.get(name, 0.0))

    def _note(self, check: str, name: str, error: float, size: float = 0.0, rounding: float = 0.0) -> None:
        self._found.append(Measurement(check, name, self._step, dist.get_rank(), error, size, rounding))


def _unshared(choices: Tensor, others: Tensor) -> int:
    """How many of the tokens' choices are not among the others, in whatever order."""
    return int((choices[..., None] != others[:, None]).all(-1).sum())


def _excess(values: Tensor, expected: Tensor, dtype: torch.dtype, roundings: int = 1) -> float:
    """The summed differences, beyond what storing the values as `dtype` accounts for."""
    limits = torch.finfo(dtype)
    allowed = expected.abs().add_(limits.tiny).mul_(roundings * limits.eps)
    return float((values - expected).abs_().sub_(allowed).clamp_(min=0).sum())
