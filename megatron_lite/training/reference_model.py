"""The log-probabilities of DPO's and KTO's reference, which is the weights that the run began from.

The run's own engine computes them before they are needed, and they are cached. A resumed run that lacks some puts the
reference's weights in place of its own for that time, so there is never a second model.
"""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

import torch.distributed as dist
from torch import Tensor

from megatron_lite.checkpoint import WEIGHT
from megatron_lite.checkpoint.merging import is_adapter
from megatron_lite.checkpoint.ranks import Ranks
from megatron_lite.data import SampleStream
from megatron_lite.data.preferences.reference_cache import ReferenceCache
from megatron_lite.data.preferences.sequences import Sequence
from megatron_lite.model import Context
from megatron_lite.model.output import ModelOutput
from megatron_lite.monitoring import Monitor
from megatron_lite.parallel.sharding import Shard
from megatron_lite.training.batches import MicroBatch
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.job import Job, validated_before
from megatron_lite.training.objectives import Batch
from megatron_lite.training.objectives.preference import PreferenceObjective, sequence_log_probs
from megatron_lite.training.state import ReadingOrder, TrainState
from megatron_lite.training.tensor_sources import state_source
from megatron_lite.training.totals import from_all_ranks
from megatron_lite.utils.errors import TrainingError
from megatron_lite.utils.notices import say
from megatron_lite.utils.phases import enter_phase

_SECONDS_BETWEEN_WRITES = 30


class ReferenceModel:
    """Every method is collective, and all ranks hold the same values."""

    def __init__(
        self,
        job: Job,
        objective: PreferenceObjective,
        engine: Engine,
        monitor: Monitor,
        stop_requested: Callable[[], str | None],
    ) -> None:
        self._job, self._objective, self._engine, self._monitor = job, objective, engine, monitor
        self._stop_requested, self._ranks = stop_requested, Ranks(dist.group.WORLD)
        self._cache: ReferenceCache | None = None  # on the first rank
        self._order: ReadingOrder | None = None
        self._covered = range(0)
        """The steps whose batches and validations have their values, under that order."""
        self._unwritten: dict[int, float] = {}
        self._written_at = time.monotonic()

    def prepare(self, state: TrainState, step: int) -> None:
        """Give the objective all that the run reads from `step` on. A request to stop cuts that short."""
        last = max(step, self._job.total_steps)
        read_ahead = min(step + 1, last)
        if self._order is None:
            self._objective.reference.update(self._ranks.on_first(partial(self._open_cache, state)))
        elif self._order == state.order and step in self._covered and read_ahead in self._covered:
            return

        with ExitStack() as stack:
            is_loaded = must_stop = False
            for current in range(step, last + 1):
                enter_phase(f"the reference's log-probabilities for step {current}")
                for missing in filter(None, map(self._missing, self._batches_of(current, state))):
                    if not is_loaded:
                        stack.enter_context(self._reference_weights(state))
                        stack.callback(self._write)
                        say(f"Computing the log-probabilities of the reference, {state.reference} ...")
                        is_loaded = True
                    self._monitor.show_activity(f"reference {current}/{last}")
                    must_stop = self._compute(missing)
                if must_stop and current > read_ahead:
                    break
        self._order, self._covered = state.order.model_copy(deep=True), range(step, current + 1)

    def _open_cache(self, state: TrainState) -> dict[int, float]:
        args, origin = self._job.args, state.reference
        assert origin is not None
        weights = origin.model_dump(exclude={"checkpoint"})
        rounding = [str(self._engine.dtype), args.precision.float8_recipe, args.precision.float8_filter]
        key = [weights, {key: str(value) for key, value in args.model.function().items()}, rounding]
        self._cache = ReferenceCache(self._job.train.sources[0].cache, key, str(origin))
        return self._cache.read()

    def _batches_of(self, step: int, state: TrainState) -> Iterator[list[Sequence]]:
        """The sequences of each pass that the step makes, or the evaluations after it."""
        job, size = self._job, self._job.sizes.samples
        batches: list[tuple[SampleStream, range]] = []
        if step > state.step:
            first = state.order.first_sample(step)
            batches.append((job.train, range(first, first + state.order.stride_of(step).batch_size)))
        evaluations = [(job.test, 0)] if step >= job.total_steps else []
        if job.is_validation_step(step):
            evaluations.append((job.valid, validated_before(job.args, job.sizes, job.validations, step)))
        for stream, first in evaluations:
            firsts = range(first, first + job.args.run.eval_iters * size, size)
            batches += [(stream, range(each, each + size)) for each in firsts if stream is not None]
        for stream, samples in batches:
            yield from self._objective.sequences(stream, samples, samples)[:2]

    def _missing(self, sequences: list[Sequence]) -> list[Sequence]:
        by_digest = {each.digest: each for each in sequences}
        return [each for digest, each in by_digest.items() if digest not in self._objective.reference]

    def _compute(self, sequences: list[Sequence]) -> bool:
        """In the micro-batches of training. Returns whether any rank is asked to stop."""
        engine, dp, size = self._engine, self._engine.mesh.dp, self._job.sizes.micro * self._objective.per_example
        # All ranks make as many passes, of as many sequences.
        sequences = sequences + [min(sequences, key=lambda each: len(each.tokens))] * (
            -len(sequences) % (size * dp.size)
        )
        own = [sequences[first : first + size] for first in range(dp.rank * size, len(sequences), dp.size * size)]
        found: list[Tensor] = []

        def keep(batch: Batch, output: ModelOutput) -> Tensor:
            found.append(sequence_log_probs(output, batch))
            return batch.tokens.new_zeros(())

        micro_batches, masks = [], self._job.args.loss.document_masking
        for group in own:
            batch = self._objective.collate(group).map(lambda tensor: tensor.to(engine.device))
            context = Context((len(batch.tokens), batch.tokens.shape[1]), batch.documents if masks else None)
            micro_batches.append(MicroBatch(batch, replace(context, loss=partial(keep, batch))))
        engine.forward(micro_batches)

        values = {  # only the last pipeline stage has any
            sequence.digest: value
            for group, log_probs in zip(own, found, strict=False)
            for sequence, value in zip(group, log_probs.tolist(), strict=True)
        }
        results = from_all_ranks((values if engine.mesh.counts_rows else {}, self._stop_requested() is not None))
        values = {digest: value for each, _ in results for digest, value in each.items()}
        if not all(map(math.isfinite, values.values())):
            raise TrainingError(
                "The reference model's log-probabilities are not finite. Check the weights that the run starts from, "
                "and in place of fp16 use bfloat16."
            )
        self._objective.reference.update(values)
        self._unwritten |= values
        if time.monotonic() > self._written_at + _SECONDS_BETWEEN_WRITES:
            self._write()
        return any(must_stop for _, must_stop in results)

    def _write(self) -> None:
        if self._cache is not None and self._unwritten:
            self._cache.add(self._unwritten)
        self._unwritten, self._written_at = {}, time.monotonic()

    @contextmanager
    def _reference_weights(self, state: TrainState) -> Iterator[None]:
        """Meanwhile the host keeps this rank's shards of the trained weights that they replace."""
        args, engine, origin = self._job.args, self._engine, state.reference
        assert origin is not None
        if state.step == 0:
            yield
            return
        base_is_frozen = not args.adaptation.trains_embeddings
        start = None if base_is_frozen else self._ranks.on_first(partial(origin.find, args))
        read = state_source(origin.as_begun(args), engine.model, start, state)
        buffers = {name: buffer.clone() for name, buffer in engine.model.plain_buffers().items()}
        trained: dict[str, list[Tensor]] = {}

        def put_in(name: str, kind: str, shards: list[Shard]) -> None:
            if kind == WEIGHT and (is_adapter(name) or not base_is_frozen):
                trained[name] = [shard.data.to("cpu", copy=True) for shard in shards]
                read(name, kind, shards)  # an adapter as it began adds nothing

        def put_back(name: str, kind: str, shards: list[Shard]) -> None:
            for shard, values in zip(shards, trained.get(name, ()) if kind == WEIGHT else (), strict=False):
                shard.data.copy_(values)

        enter_phase("loading the reference's weights", bounded=False)
        engine.load(put_in)
        yield
        engine.load(put_back)
        for name, buffer in engine.model.plain_buffers().items():
            buffer.copy_(buffers[name])
