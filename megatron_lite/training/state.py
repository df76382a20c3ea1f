"""All that a run remembers beside its tensors. It is stored in every checkpoint."""

import uuid
from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate, groupby, pairwise
from operator import attrgetter
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, computed_field

from megatron_lite.config.periods import Position
from megatron_lite.config.schedule import BatchConfig, BatchSizes
from megatron_lite.kernels.tuning import Setting
from megatron_lite.monitoring.record_format import Parent
from megatron_lite.training.guards import SpikeHistory
from megatron_lite.training.optim.ema import EmaState
from megatron_lite.training.optim.loss_scale import ScaleState
from megatron_lite.training.optim.schedules import Schedule
from megatron_lite.training.progress import BatchHistory, StepSize, scheduled_sizes
from megatron_lite.training.reference_origin import ReferenceOrigin

_NO_SCHEDULES = BatchConfig()


class BatchSegment(NamedTuple):
    """From `step` on, steps read `batch_size` samples each, beginning at `sample`."""

    step: int
    sample: int
    batch_size: int
    seq_length: int = 0  # 0 in the first release's checkpoints
    dropped: int = 0
    """The tokens of each sample beyond `seq_length`, which a curriculum cuts off."""

    def sizes(self, configured: BatchSizes) -> BatchSizes:
        return configured.resized(self.batch_size, self.seq_length)


class ReadingOrder(BaseModel):
    """Which samples each step reads, and how much of them it trains on. It covers future steps too."""

    strides: list[BatchSegment]
    """A new one begins when the batch size or the sequence length changes, or a rollback passes over batches."""

    @classmethod
    def from_the_start(cls, sizes: BatchSizes, config: BatchConfig = _NO_SCHEDULES) -> Self:
        order = cls(strides=[])
        order._lay_out(0, _segments(config, sizes, {"steps": 1, "samples": 0, "tokens": 0}))
        return order

    @property
    def batches(self) -> BatchHistory:
        """Samples that a rollback passed over are not trained on, so they do not count."""
        return BatchHistory(
            tuple(
                StepSize(each.step - 1, *(each.batch_size * n for n in (1, each.seq_length, each.dropped)))
                for each in _changes(self.strides)
            )
        )

    def stride_of(self, step: int) -> BatchSegment:
        return self.strides[bisect_right(self.strides, step, key=attrgetter("step")) - 1]

    def stride_at(self, sample: int) -> BatchSegment:
        """That of the step which reads this sample."""
        return self.strides[bisect_right(self.strides, sample, key=attrgetter("sample")) - 1]

    def first_sample(self, step: int) -> int:
        """Of the 1-based `step`."""
        stride = self.stride_of(step)
        return stride.sample + (step - stride.step) * stride.batch_size

    def jump(self, step: int, sample: int) -> None:
        """Let `step` and those after it read from `sample` on. They keep their sizes."""
        self._lay_out(sample, self._segments_from(step))

    def continue_with(self, step: int, sizes: BatchSizes, config: BatchConfig = _NO_SCHEDULES) -> None:
        """Let `step` and those after it have the config's sizes."""
        batches, earlier = self.batches, self.stride_of(step)
        samples, tokens = int(batches.amount(step - 1, "samples")), int(batches.amount(step - 1, "tokens"))
        wanted = _segments(config, sizes, {"steps": step, "samples": samples, "tokens": tokens})
        if wanted == self._segments_from(step):
            return
        # A run that stopped while it replayed after a rollback has yet to pass over the spike's samples.
        ends = [
            (before.sample + (each.step - before.step) * before.batch_size, each)
            for before, each in pairwise(self.strides)
        ]
        gaps = [(first, each.sample) for first, each in ends if each.step > step and first != each.sample]
        self._lay_out(self.first_sample(step), wanted)
        for first, end in gaps if earlier.seq_length + earlier.dropped == sizes.seq_length else ():
            stride = self.stride_at(first)
            self.jump(stride.step + (first - stride.sample) // stride.batch_size, end)

    def _segments_from(self, step: int) -> list[BatchSegment]:
        return _changes(
            [self.stride_of(step)._replace(step=step), *(each for each in self.strides if each.step > step)]
        )

    def _lay_out(self, sample: int, segments: list[BatchSegment]) -> None:
        """From the first of the segments on, they read one sample after the other."""
        lengths = ((later.step - each.step) * each.batch_size for each, later in pairwise(segments))
        firsts = accumulate(lengths, initial=sample)
        self.strides = [
            *(earlier for earlier in self.strides if earlier.step < segments[0].step),
            *(each._replace(sample=first) for each, first in zip(segments, firsts, strict=True)),
        ]


def _segments(config: BatchConfig, sizes: BatchSizes, position: Position) -> list[BatchSegment]:
    return _changes(
        BatchSegment(step, 0, own.samples, own.seq_length, sizes.seq_length - own.seq_length)
        for step, own in scheduled_sizes(config, sizes, position)
    )


def _changes(segments: Iterable[BatchSegment]) -> list[BatchSegment]:
    """Those at which the size of a step changes, without their samples."""
    runs = groupby(segments, key=attrgetter("batch_size", "seq_length", "dropped"))
    return [next(run)._replace(sample=0) for _, run in runs]


class BeforeSpike(BaseModel):
    """The state after the last step before a spike. A spike's steps make no update, so the tensors are still its."""

    step: int
    spikes: SpikeHistory
    loss_scale: ScaleState | None


class TrainState(BaseModel):
    version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    parent: Parent | None = None
    """What a branch or a fine-tune began from."""
    reference: ReferenceOrigin | None = None
    """The first weights of a run that learns from preferences."""
    step: int = 0
    """Steps taken, skipped ones included."""
    schedule: Schedule
    schedule_start: int = 0
    """The step after which the schedule began: 0, unless `no_load_optim` began it anew."""
    schedule_updates: int = 0
    optimizer: str
    optimizer_updates: int = 0
    """Updates since the optimizer's moments were zero."""
    ema: EmaState | None = None
    world_size: int
    order: ReadingOrder
    stream: dict[str, Any] | None = None
    held_out: dict[str, list[dict[str, Any]]] | None = None
    """The validation and test datasets, as the corpus describes them."""
    changed_at: int | None = None
    """The last step after which a resume changed the batch, the data or the optimizer. No rollback goes past it."""
    loss_scale: ScaleState | None = None
    spikes: SpikeHistory = Field(default_factory=SpikeHistory)
    before_spike: BeforeSpike | None = None
    """Set while a spike lasts."""
    kernel_settings: dict[str, Setting] = Field(default_factory=dict)
    """The block sizes that timing chose. They decide the order of sums, so a resumed run keeps them."""

    @computed_field  # type: ignore[prop-decorator]
    @property
    def last_good_step(self) -> int:
        """The step before the spike, or the overflows, that the run is in. Pruning keeps a checkpoint up to it."""
        if self.before_spike:
            return self.before_spike.step
        return self.step - (self.loss_scale.overflows_in_a_row if self.loss_scale else 0)

    def mark_change(self) -> None:
        """Earlier steps cannot be replayed any more, so a spike that goes on counts from here."""
        self.changed_at, self.before_spike, self.spikes.in_a_row = self.step, None, 0

    def snapshot(self) -> BeforeSpike:
        return BeforeSpike(step=self.step, spikes=self.spikes, loss_scale=self.loss_scale).model_copy(deep=True)
