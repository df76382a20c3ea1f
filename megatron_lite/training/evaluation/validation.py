"""The loss on held-out data: on batches of a split that reads on, as in GPT-NeoX, and on fixed sets."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from megatron_lite.data import FixedSet, SampleStream
from megatron_lite.data.targets import TextSize, text_size
from megatron_lite.monitoring import Monitor
from megatron_lite.training.batches import BatchLoader
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.job import Job, validated_before
from megatron_lite.training.objectives import Objective
from megatron_lite.training.objectives.language_model import LanguageModelLoss
from megatron_lite.training.passes import Pass
from megatron_lite.training.totals import Sums, Totals
from megatron_lite.utils.notices import notice
from megatron_lite.utils.phases import enter_phase

_ONLY_IN_TRAINING = ("z_loss", "logit_mean")


class Measured(NamedTuple):
    totals: Totals
    text: TextSize
    """Zero unless it was asked for."""

    @property
    def nats(self) -> float:
        return self.totals.metrics["lm_loss"] * self.totals.divisor


class Validation:
    """Every method is collective."""

    def __init__(self, job: Job, engine: Engine, monitor: Monitor) -> None:
        self._job, self._engine, self._monitor = job, engine, monitor
        self._sums = Sums(engine.mesh, engine.device)
        self._bytes_by_set: dict[str, int] = {}

    def validate(self, step: int) -> None:
        job = self._job

        def measure(name: str) -> None:
            if job.valid is not None:
                self.on_split(name, job.valid, step, validated_before(job.args, job.sizes, job.validations, step))
            self.on_fixed_sets(name, step)

        if job.valid is not None or job.valid_sets:
            self._also_with_ema("validation", measure)

    def test(self, step: int) -> None:
        if (stream := self._job.test) is not None:
            self._also_with_ema("test", lambda name: self.on_split(name, stream, step))

    def on_split(self, name: str, stream: SampleStream, step: int, first_sample: int = 0) -> None:
        """`eval_iters` global batches."""
        job, per_text = self._job, self._job.args.evaluation.char_level_ppl
        samples = range(first_sample, first_sample + job.args.run.eval_iters * job.sizes.samples)
        measured = self._measure(name, step, stream, samples, job.objective, per_text)
        own = job.objective.final_metrics(measured.totals.metrics)
        metrics = {key: value for key, value in own.items() if key not in _ONLY_IN_TRAINING}
        if "lm_loss" in metrics:
            metrics["lm_loss_ppl"] = _exp(metrics["lm_loss"])
            if per_text:
                metrics["lm_loss_char_lvl_ppl"] = _exp(measured.nats / max(1, measured.text.characters))
                metrics["bits_per_byte"] = _bits_per_byte(measured.nats, measured.text.utf8_bytes)
            if job.args.data.pack_impl != "packed":  # whose samples cut documents apart
                metrics["loss_per_document"] = measured.nats / max(1.0, measured.totals.documents)
        self._monitor.record_evaluation(step, {name: metrics})

    def on_fixed_sets(self, prefix: str, step: int) -> None:
        """The language-model loss, whatever the run's objective."""
        results = {}
        for name, data in self._job.valid_sets.items():
            label, objective = f"{prefix}/{name}", LanguageModelLoss(self._job.args)
            measured = self._measure(label, step, data, range(len(data)), objective, name not in self._bytes_by_set)
            size = self._bytes_by_set.setdefault(name, measured.text.utf8_bytes)
            loss = measured.totals.metrics["lm_loss"]
            results[label] = {"lm_loss": loss, "bits_per_byte": _bits_per_byte(measured.nats, size)}
        if results:
            self._monitor.record_evaluation(step, results)

    def _also_with_ema(self, name: str, measure: Callable[[str], None]) -> None:
        measure(name)
        if self._engine.average and self._job.args.optimization.validate_ema:
            with self._engine.average.in_model():
                measure(f"{name}_ema")

    def _measure(
        self, name: str, step: int, data: SampleStream | FixedSet, samples: range, objective: Objective, per_text: bool
    ) -> Measured:
        job, engine, dp = self._job, self._engine, self._engine.mesh.dp
        sizes = job.args.batch.eval_sizes(job.sizes)
        loader = BatchLoader(data, sizes, objective, job.tokenizer.eod_id, dp.rank, engine.device, samples.stop)
        divisor, documents, text, starts = 0.0, 0, np.zeros(2, np.int64), samples[:: sizes.samples]
        for number, first in enumerate(starts, 1):
            enter_phase(f"{name} after step {step}")
            self._monitor.show_activity(f"{name} {number}/{len(starts)}")
            local = loader.load(first, starts[number] if number < len(starts) else None)
            forward = Pass(engine, objective, loader.to_device(local))
            engine.forward(forward.micro_batches)
            forward.add_to(self._sums)
            divisor += local.divisor
            documents += local.document_count()
            for micro_batch in local.micro_batches if per_text else ():
                text += text_size(micro_batch.targets.numpy(), job.tokenizer)

        totals = self._sums.all_reduce(divisor, documents=documents)
        if not totals.divisor:
            notice(f"every target of the {name} batches is masked, so their loss of 0 means nothing")
        all_text = torch.from_numpy(text).to(engine.device)
        if per_text and dp.size > 1:
            dist.all_reduce(all_text, group=dp.handle)
        return Measured(totals, TextSize(*all_text.tolist()))


def _exp(loss: float) -> float:
    return math.exp(loss) if loss < 700 else math.inf


def _bits_per_byte(nats: float, utf8_bytes: int) -> float:
    return nats / max(1, utf8_bytes) / math.log(2)
