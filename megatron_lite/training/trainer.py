"""What a training step, an evaluation and a rollback consist of."""

import gc
import math
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NoReturn

import torch
from torch import Tensor

from megatron_lite.checkpoint import EMA, Checkpoint, CheckpointStore, Description, Start
from megatron_lite.checkpoint.folder import step_name
from megatron_lite.kernels import tuning
from megatron_lite.monitoring import Monitor
from megatron_lite.monitoring.expert_load import ExpertLoad
from megatron_lite.training.batches import BatchLoader, MicroBatch
from megatron_lite.training.diagnosis import first_bad_layer
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.evaluation.tasks import TaskEvaluation
from megatron_lite.training.evaluation.validation import Validation
from megatron_lite.training.guards import MAX_NOT_FINITE_AT_THE_END
from megatron_lite.training.job import Job, stage_starts, stage_steps
from megatron_lite.training.objectives.preference import PreferenceObjective
from megatron_lite.training.optim.ema import EmaState, ema_coefficient
from megatron_lite.training.optim.loss_scale import starting_scale
from megatron_lite.training.optim.optimizers import Update
from megatron_lite.training.passes import Pass
from megatron_lite.training.probes import Probes
from megatron_lite.training.reference_model import ReferenceModel
from megatron_lite.training.reference_origin import ReferenceOrigin
from megatron_lite.training.resume import stored_state
from megatron_lite.training.sources import source_metrics
from megatron_lite.training.state import TrainState
from megatron_lite.training.tensor_sources import state_source
from megatron_lite.training.totals import Sums, Totals, from_all_ranks
from megatron_lite.utils.errors import ConfigError, DataError, TrainingError
from megatron_lite.utils.notices import is_first_rank, notice
from megatron_lite.utils.phases import enter_phase

_ROLLED_BACK = ("step", "schedule_updates", "optimizer_updates", "ema", "loss_scale", "spikes", "before_spike")
_OWN_METRICS = {"learning_rate", "grad_norm", "tokens", "loss_scale"}


class Trainer:
    """Every method is collective, and every rank comes to the same decisions."""

    state: TrainState

    def __init__(
        self,
        job: Job,
        engine: Engine,
        start: Start | None,
        store: CheckpointStore,
        monitor: Monitor,
        stop_requested: Callable[[], str | None],
    ) -> None:
        self.job, self.args, self.engine = job, job.args, engine
        self._start, self._store, self._monitor, self._stop_requested = start, store, monitor, stop_requested
        self._loader = self._new_loader()
        self._sums = Sums(engine.mesh, engine.device)
        self._probes = Probes(job.args, engine, monitor)
        self._expert_load = ExpertLoad()
        self._stage_steps = stage_steps(job.args, job.state.order)
        self.validation = Validation(job, engine, monitor)
        self.tasks = TaskEvaluation(job, engine, monitor, stop_requested)
        self._reference: ReferenceModel | None = None
        if isinstance(job.objective, PreferenceObjective) and job.objective.uses_reference:
            self._reference = ReferenceModel(job, job.objective, engine, monitor, stop_requested)
        self.stopped_by: str | None = None
        self._start_is_abandoned = False
        self._restore(start, job.state.model_copy(deep=True))

    def prepare_reference(self, step: int) -> None:
        """Before that step's batch, or the validation after it, is read."""
        if self._reference is not None:
            self._reference.prepare(self.state, step)

    def take_weights_as_reference(self) -> None:
        """For `verify`, which sets other weights before the first step."""
        if self._reference is not None:
            self.save()
            self._store.wait()
            self.state.reference = ReferenceOrigin.of(self.args, Checkpoint.open(self.args.checkpoint.save or ""))

    def train_step(self) -> None:
        self.prepare_reference(self.state.step + 1)
        state, began = self.state, time.perf_counter()
        step = state.step + 1
        sizes = state.order.stride_of(step).sizes(self.job.sizes)
        self._monitor.begin_step(step, sizes)
        samples = range(first := state.order.first_sample(step), first + sizes.samples)
        if step in self._stage_steps:
            self._monitor.record_data_stage(step, self._stage_steps.index(step) + 1)
        with self._monitor.timers("batch generator"):
            upcoming = state.order.first_sample(step + 1) if step < self.job.total_steps else None
            local = self._loader.load(samples.start, upcoming)
        scale = state.loss_scale.scale if state.loss_scale else 1.0
        forward = Pass(self.engine, self.job.objective, self._loader.to_device(local, self.args.run.seed))
        forward.weigh_for_training(sizes, scale, local.divisor)
        batch = forward.micro_batches

        self._probes.before_step(step, batch)
        self.engine.forward_backward(batch)
        forward.add_to(self._sums)
        squares = self.engine.squared_gradient_norms()
        wants_to_stop = self._stop_requested() is not None
        totals = self._sums.all_reduce(local.divisor, squared_norms=squares.values(), wants_to_stop=wants_to_stop)
        if not totals.divisor:
            notice("a batch has every target masked. Such a step learns nothing, and its loss is logged as 0")
        divisor = scale * (totals.divisor or 1.0) / sizes.tokens
        norm = totals.gradient_norm / divisor
        probed = self._probes.before_update(step, divisor) | source_metrics(
            self.job.train, samples, forward, self.engine
        )
        probed |= self._expert_load.metrics(step, totals.loads)

        if self._accepts(step, totals.metrics[self.job.objective.main_metric], norm, batch, squares):
            if limit := self.args.optimization.gradient_clipping:
                divisor *= max(1.0, (norm + 1e-6) / limit)
            self.engine.step(Update(state.schedule.rate(state.schedule_updates), divisor, state.optimizer_updates))
            state.schedule_updates += 1
            state.optimizer_updates += 1
            if self.engine.average and state.ema:
                coefficient = ema_coefficient(self.args.optimization, self.job.budget, step)
                self.engine.average.update(state.ema.record(coefficient))
        else:
            self.engine.step(None)
        state.step = step

        if (interval := self.args.run.gc_interval) and step % interval == 0:
            gc.collect()
        seconds, phase = time.perf_counter() - began, state.schedule.phase(state.schedule_updates)
        self._monitor.record_step(step, self._metrics(totals, norm) | probed, seconds, phase)
        if totals.stop_requests:
            self.stopped_by = next(reason for reason in from_all_ranks(self._stop_requested()) if reason)

    def save(self) -> None:
        state = self.state
        enter_phase(f"saving step {state.step}")
        state.stream = self.job.train.state(state.order.first_sample(state.step + 1))
        state.kernel_settings = {key: each for rank in from_all_ranks(tuning.choices()) for key, each in rank.items()}
        self._monitor.flush()  # a checkpoint must never be ahead of the metrics
        description = Description.of_run(self.args, self.job.tokenizer, state.model_dump(mode="json"))
        with self.tasks.saving(state.step):
            self._store.save(state.step, self.engine.named_shards(), description, keep=self.begins_annealing)
        if self._monitor.callbacks.watch_saves:
            self._store.wait()
            folder = Path(self.args.checkpoint.save or "", step_name(state.step))
            self._monitor.callbacks.call("on_save", state.step, folder)
        try:
            if is_first_rank():
                self.job.corpus.check_files()
        except DataError:
            self._store.wait()  # every read was checked, so this checkpoint is sound
            raise

    def conclude(self, stopped_by: str | None) -> None:
        enter_phase("finishing the last checkpoint")
        self._store.wait()
        self.tasks.finish()
        self._monitor.conclude(stopped_by)

    @property
    def begins_annealing(self) -> bool:
        return self.state.schedule_updates == self.state.schedule.anneal_start

    @property
    def spike_lasts(self) -> bool:
        return self.state.spikes.in_a_row >= (self.args.guards.rollback_after_spikes or math.inf)

    def roll_back(self) -> None:
        """Return to the newest checkpoint from before the spike, or to the start, and leave out the spike's batches."""
        failed = self.state
        assert failed.before_spike is not None
        first_bad = failed.before_spike.step + 1
        if failed.spikes.rollbacks >= self.args.guards.max_rollbacks:
            raise TrainingError(
                f"Steps {first_bad:,} to {failed.step:,} are spikes, and max_rollbacks is used up. "
                "Look at their data with `megatron-lite batch`, or lower the learning rate."
            )
        enter_phase("rolling back")
        bad_samples = [failed.order.first_sample(first_bad), failed.order.first_sample(failed.step + 1)]
        state = failed.model_copy(update=dict(failed.before_spike) | {"before_spike": None})
        # If there is nothing to return to, the tensors in memory are those from before the spike.
        if target := self._rollback_target(failed.before_spike.step):
            start, earlier = target
            state = failed.model_copy(update={name: getattr(earlier, name) for name in _ROLLED_BACK})
            self._restore(start, state)
        state.spikes.rollbacks = failed.spikes.rollbacks + 1
        state.order.jump(first_bad, bad_samples[1])
        self.job.train.move_stages(stage_starts(self.args, state.order))
        self.state, self._loader = state, self._new_loader()  # the batch that was read ahead may be of another mix
        self._start_is_abandoned |= state.step < self.job.state.step
        self._store.go_back_to(state.step)
        self._monitor.record_rollback(failed.step, state.step, bad_samples)

    def _new_loader(self) -> BatchLoader:
        job, engine = self.job, self.engine
        return BatchLoader(
            *(job.train, job.sizes, job.objective, job.tokenizer.eod_id, engine.mesh.dp.rank, engine.device),
            sizes_at=lambda sample: self.state.order.stride_at(sample).sizes(job.sizes),
        )

    def _rollback_target(self, last_good_step: int) -> tuple[Start | None, TrainState] | None:
        checkpoint, at_start, changed_at = self._store.newest(last_good_step), self.job.state, self.state.changed_at
        can_restart = at_start.step <= last_good_step and not self._start_is_abandoned
        if can_restart and (checkpoint is None or checkpoint.step <= at_start.step):
            return self._start, at_start.model_copy(deep=True)
        if checkpoint is None or (changed_at is not None and checkpoint.step <= changed_at):
            return None
        state = stored_state(checkpoint)
        if not checkpoint.optimizer_kinds:
            state.optimizer_updates = 0
        return Start(checkpoint, weights_only=False, restart=True), state

    def _restore(self, start: Start | None, state: TrainState) -> None:
        enter_phase("loading the weights")
        in_fp16 = self.engine.dtype == torch.float16
        state.loss_scale = starting_scale(self.args.precision.fp16, state.loss_scale) if in_fp16 else None
        has_ema = start and not start.weights_only and EMA in start.checkpoint.kinds
        state.ema = (state.ema if has_ema else EmaState()) if self.engine.average else None
        self.engine.load(state_source(self.args, self.engine.model, start, state))
        if self.engine.average and state.ema == EmaState():
            self.engine.average.restart()
        tuning.adopt(state.kernel_settings)
        self.state = state

    def _accepts(
        self, step: int, loss: float, norm: float, batch: list[MicroBatch], squares: dict[str, Tensor]
    ) -> bool:
        """Whether to apply this step's update. Raises if the run cannot go on."""
        state, guards, is_finite = self.state, self.args.guards, math.isfinite(loss + norm)
        fp16, spikes = self.args.precision.fp16, state.spikes
        culprit = partial(first_bad_layer, self.engine, batch, squares)
        if not is_finite and state.loss_scale is None and not guards.skips:
            raise TrainingError(
                f"At step {step:,} the {'gradient' if math.isfinite(loss) else 'loss'} is not finite: {culprit()}. "
                "Nothing was updated or saved. Lower the learning rate, or set skip_spikes: true to skip such steps."
            )
        before_spike = state.before_spike or (state.snapshot() if guards.skips else None)
        # A dynamic loss scale overflows the gradient on purpose, to find its limit.
        is_expected = state.loss_scale is not None and not fp16.loss_scale and math.isfinite(loss)
        spikes.not_finite_in_a_row = 0 if is_finite or is_expected else spikes.not_finite_in_a_row + 1
        is_last = step == self.job.total_steps
        ends_in_nan = is_last and spikes.not_finite_in_a_row >= min(step, MAX_NOT_FINITE_AT_THE_END)

        if state.loss_scale is not None:
            if not state.loss_scale.record(not is_finite, fp16) or ends_in_nan:
                remedy = "a dynamic scale (loss_scale: 0), bfloat16" if fp16.loss_scale else "bfloat16"
                raise TrainingError(
                    f"Step {step:,} overflows fp16 at loss scale {state.loss_scale.scale:g}, which makes "
                    f"{state.loss_scale.overflows_in_a_row} in a row: {culprit()}. "
                    f"Use {remedy}, or a lower learning rate."
                )
            if not is_finite:
                self._monitor.record_skip(step, "overflow", loss, norm)
                return False
        if guards.skips and spikes.judge(loss, norm, guards):
            state.before_spike, where = before_spike, None if is_finite else culprit()
            self._monitor.record_skip(step, "spike", loss, norm, where)
            if not self.spike_lasts and (ends_in_nan or spikes.skipping_is_futile(guards)):
                self._give_up_skipping(step, where)
            return False
        state.before_spike, spikes.in_a_row = None, 0
        return True

    def _give_up_skipping(self, step: int, bad_layer: str | None) -> NoReturn:
        first = self.state.last_good_step + 1
        cause = f", and the last is not finite: {bad_layer}" if bad_layer else ""
        raise TrainingError(
            f"Steps {first:,} to {step:,} were all skipped as spikes{cause}. Resume from a checkpoint before step "
            f"{first:,} (`iteration`) with a lower learning rate, or look at their data with `megatron-lite batch`."
        )

    def _metrics(self, totals: Totals, norm: float) -> dict[str, float]:
        state = self.state
        metrics = {
            "train/learning_rate": state.schedule.rate(state.schedule_updates),
            "train/grad_norm": norm,
            "train/tokens": int(self.job.budget.batches.amount(state.step, "tokens")),
            "runtime/peak_memory_bytes": int(totals.peak_memory_bytes),
        }
        if state.loss_scale:
            metrics["train/loss_scale"] = state.loss_scale.scale
        if taken := _OWN_METRICS.intersection(totals.metrics):
            raise ConfigError(f"a layer or the objective logs '{min(taken)}', which the trainer does too. Rename it")
        own = self.job.objective.final_metrics(totals.metrics)
        return {f"train/{name}": value for name, value in own.items()} | metrics
