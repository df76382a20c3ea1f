"""The one object that the trainer reports to. Every rank calls it, and the first one writes."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model import LanguageModel
from megatron_lite.monitoring.callbacks import Callbacks
from megatron_lite.monitoring.console import Console
from megatron_lite.monitoring.dashboards import Dashboards
from megatron_lite.monitoring.energy import EnergyMeter, hosts_of_ranks
from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.monitoring.log_folder import abandon_files_after, make_way
from megatron_lite.monitoring.metrics_file import MetricsFile
from megatron_lite.monitoring.probe_files import write_probe
from megatron_lite.monitoring.profiler import Profiler
from megatron_lite.monitoring.record import RunRecord
from megatron_lite.monitoring.throughput import device_peak_tflops, speed_metrics
from megatron_lite.monitoring.timers import Timers
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.phases import current_phase, enter_phase

RECORD_SECONDS = 30  # how stale run.json may get when nothing happens


class _Outputs:
    def __init__(self, facts: RunFacts, device: torch.device, nodes: int) -> None:
        folder = self.folder = Path(facts.args.logging.log_dir)
        try:
            make_way(folder, facts.own_logs)
            self.record = RunRecord(folder, facts, device, nodes)
            self.record.write("running", facts.step, seconds=0, energy=None)
            abandon_files_after(folder, facts.step)
            self.metrics = MetricsFile(folder, facts.step, facts.args.evaluation.eval_launcher == "inline")
        except OSError as error:
            raise ConfigError(f"log_dir {folder} cannot be written ({error.strerror}). Choose another.") from None
        self.dashboards = Dashboards(facts, self.metrics.abandoned_steps())
        self.console = Console(facts)
        self.record_written = -math.inf


class Monitor:
    def __init__(self, args: NeoXArgs, device: torch.device, take_events: Callable[[], list[dict[str, Any]]]) -> None:
        self.timers = Timers(device, args.logging.wall_clock_breakdown)
        self._device, self._take_events = device, take_events
        self._out: _Outputs | None = None
        self._status, self._step, self._schedule_phase = "running", 0, ""
        self._began, self._instruments = time.monotonic(), ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._surviving_a_full_disk():
            self._instruments.close()
        if self._out is None:
            return
        self._out.console.close()
        if error is not None:
            self._status = "failed"
            self._out.record.add_event("failed", step=self._step, error=type(error).__name__)
        self._update_record(now=True)
        with self._surviving_a_full_disk():
            self._out.metrics.close()
        self._out.dashboards.close()

    def begin(self, facts: RunFacts, model: LanguageModel) -> None:
        self._facts, self._step, self._sizes = facts, facts.step, facts.sizes
        self._peak = facts.args.logging.peak_theoretical_tflops or device_peak_tflops(self._device, facts.dtype)
        hosts = hosts_of_ranks()
        self._energy = EnergyMeter(facts.args.logging, hosts, self._device)
        self._profiler = Profiler(facts, self._device)
        self._instruments.callback(self._energy.close)
        self._instruments.callback(self._profiler.finish)
        self._out = _Outputs(facts, self._device, len(set(hosts))) if dist.get_rank() == 0 else None
        model.on_progress = self._advance
        self.callbacks = Callbacks(facts.args, model)
        self.callbacks.call("on_start", facts.step)

    def begin_step(self, step: int, sizes: BatchSizes) -> None:
        enter_phase(f"step {step}")
        self._sizes = sizes
        with self._surviving_a_full_disk():
            self._profiler.begin_step(step)

    def show_activity(self, text: str) -> None:
        if self._out:
            self._out.console.show_activity(text)

    def record_step(self, step: int, metrics: dict[str, float], seconds: float, schedule_phase: str) -> None:
        self._step, timers, facts = step, self.timers.take(), self._facts
        with self._surviving_a_full_disk():
            self._profiler.end_step(step)
        if step % facts.args.logging.log_interval == 0:
            self._energy.add_up(fresh=False)
        sizes, flops = self._sizes, facts.flops_at(self._sizes.seq_length)
        tokens = round(sizes.samples * metrics.get("train/tokens_per_example", sizes.seq_length))
        metrics = (
            metrics | speed_metrics(seconds, sizes.samples, tokens, flops, dist.get_world_size(), self._peak) | timers
        )
        if facts.args.batch.is_scheduled:
            metrics |= {"train/batch_size": sizes.samples, "train/seq_length": sizes.seq_length}
        if facts.args.batch.curriculum_learning:
            metrics["runtime/flops_per_token"] = flops.model
        metrics = self.callbacks.with_their_metrics("on_step", step, metrics)
        if self._out is None:
            return
        self.record_metrics(step, metrics)
        self._out.console.finish_step(step, metrics)
        if schedule_phase != self._schedule_phase:
            self._schedule_phase = schedule_phase
            self.record_event("schedule_phase", step=step, phase=schedule_phase)
        self._update_record()

    def record_evaluation(self, step: int, results: dict[str, dict[str, float]]) -> None:
        """`results` are by dataset, such as `test` or `validation/wiki`."""
        named = {f"{name}/{key}": value for name, metrics in results.items() for key, value in metrics.items()}
        self.record_metrics(step, self.callbacks.with_their_metrics("on_evaluation", step, named))
        for name, metrics in results.items():
            figures = [f"loss {metrics.get(self._facts.main_metric, metrics.get('lm_loss')):.4f}"]
            figures += [f"perplexity {metrics['lm_loss_ppl']:,.2f}"] if "lm_loss_ppl" in metrics else []
            figures += [f"{metrics['bits_per_byte']:.4f} bits per byte"] if "bits_per_byte" in metrics else []
            say(" | ".join([f"{name} at step {step:,}", *figures]))

    def record_data_stage(self, step: int, number: int) -> None:
        say(f"stage {number} of data_stages begins at step {step:,}")
        self.record_event("data_stage", step=step, stage=number)

    def record_metrics(self, step: int, metrics: dict[str, float]) -> None:
        if self._out:
            with self._surviving_a_full_disk():
                self._out.metrics.write(step, metrics)
            self._out.dashboards.write(step, metrics)

    def record_probe(self, step: int, probe: dict[str, Any]) -> None:
        if self._out:
            with self._surviving_a_full_disk():
                write_probe(self._out.folder, step, probe)

    def record_skip(self, step: int, reason: str, loss: float, norm: float, where: str | None = None) -> None:
        layer = f"; {where}" if where else ""
        say(f"step {step:,} is skipped: {reason} (loss {loss:.4g}, gradient norm {norm:.4g}){layer}")
        self.record_event("step_skipped", step=step, reason=reason, loss=loss, grad_norm=norm, layer=where)

    def record_rollback(self, step: int, back_to: int, samples: list[int]) -> None:
        first, end = samples
        say(f"the spike lasts: going back to step {back_to:,}, and passing over samples {first:,} to {end - 1:,}")
        self._step = back_to
        self.record_event("rollback", step=step, back_to=back_to, samples_passed_over=samples)
        if self._out:
            with self._surviving_a_full_disk():
                self._out.metrics.rewind(back_to)
                abandon_files_after(self._out.folder, back_to)
            self._out.dashboards.rewind(back_to)

    def record_event(self, event: str, **details: Any) -> None:
        if self._out:
            self._out.record.add_event(event, **details)
            self._update_record(now=True)

    def flush(self) -> None:
        self._energy.add_up(fresh=True)
        if self._out:
            with self._surviving_a_full_disk():
                self._out.metrics.flush()

    def conclude(self, stopped_by: str | None) -> None:
        self.callbacks.call("on_end", self._step, stopped_by)
        self._energy.add_up(fresh=True)
        self._status = "stopped" if stopped_by else "finished"
        self.record_event(self._status, step=self._step, **({"reason": stopped_by} if stopped_by else {}))
        say(f"stopped at step {self._step:,} by {stopped_by}" if stopped_by else f"finished at step {self._step:,}")

    def _advance(self, fraction_of_micro_batch: float) -> None:
        enter_phase(current_phase().name)  # a slow step that moves is not a hang
        if self._out:
            self._out.console.advance_step(fraction_of_micro_batch / self._sizes.accumulation)

    def _update_record(self, now: bool = False) -> None:
        assert self._out is not None
        events = self._take_events()
        for event in events:
            self._out.record.add_event(**event)
        if now or events or time.monotonic() - self._out.record_written > RECORD_SECONDS:
            self._out.record_written = time.monotonic()
            with self._surviving_a_full_disk():
                self._out.record.write(self._status, self._step, time.monotonic() - self._began, self._energy.total)

    @contextmanager
    def _surviving_a_full_disk(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            notice(f"{self._facts.args.logging.log_dir} cannot be written ({error.strerror}); training goes on")
