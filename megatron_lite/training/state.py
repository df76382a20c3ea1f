"""All that a run remembers beside its tensors. It is stored in every checkpoint."""

import uuid
from itertools import groupby
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, computed_field

from megatron_lite.config.schedule import BatchSizes
from megatron_lite.kernels.tuning import Setting
from megatron_lite.monitoring.record_format import Parent
from megatron_lite.training.guards import SpikeHistory
from megatron_lite.training.optim.loss_scale import ScaleState
from megatron_lite.training.optim.schedules import Schedule
from megatron_lite.training.progress import BatchHistory, StepSize


class BatchSegment(NamedTuple):
    """From `step` on, steps read `batch_size` samples each, beginning at `sample`."""

    step: int
    sample: int
    batch_size: int
    seq_length: int = 0  # 0 in the first release's checkpoints


class ReadingOrder(BaseModel):
    """Which samples each step reads."""

    strides: list[BatchSegment]
    """A new one begins when the batch size or the sequence length changes, or a rollback passes over batches."""

    @classmethod
    def from_the_start(cls, sizes: BatchSizes) -> Self:
        return cls(strides=[BatchSegment(1, 0, sizes.samples, sizes.seq_length)])

    @property
    def batches(self) -> BatchHistory:
        """Samples that a rollback passed over are not trained on, so they do not count."""
        runs = groupby(self.strides, key=lambda stride: (stride.batch_size, stride.seq_length))
        return BatchHistory(
            tuple(StepSize(next(run).step - 1, samples, samples * seq_length) for (samples, seq_length), run in runs)
        )

    def stride_of(self, step: int) -> BatchSegment:
        return next(stride for stride in reversed(self.strides) if stride.step <= step)

    def first_sample(self, step: int) -> int:
        """Of the 1-based `step`."""
        stride = self.stride_of(step)
        return stride.sample + (step - stride.step) * stride.batch_size

    def jump(self, step: int, sample: int) -> None:
        """Let `step` and those after it read from `sample` on."""
        self._begin(self.stride_of(step)._replace(step=step, sample=sample))

    def continue_with(self, step: int, sizes: BatchSizes) -> None:
        earlier = self.stride_of(step)
        if (earlier.batch_size, earlier.seq_length) == (sizes.samples, sizes.seq_length):
            return
        # A run that stopped while it replayed after a rollback has yet to pass over the spike's samples.
        gaps = [
            (self.first_sample(stride.step - 1) + earlier.batch_size, stride.sample)
            for stride in self.strides
            if stride.step > step and earlier.seq_length == sizes.seq_length
        ]
        self._begin(BatchSegment(step, self.first_sample(step), sizes.samples, sizes.seq_length))
        for first, end in gaps:
            last = self.strides[-1]
            self.jump(last.step + (first - last.sample) // sizes.samples, end)

    def _begin(self, stride: BatchSegment) -> None:
        self.strides = [*(earlier for earlier in self.strides if earlier.step < stride.step), stride]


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
    step: int = 0
    """Steps taken, skipped ones included."""
    schedule: Schedule
    schedule_start: int = 0
    """The step after which the schedule began: 0, unless `no_load_optim` began it anew."""
    schedule_updates: int = 0
    optimizer: str
    optimizer_updates: int = 0
    """Updates since the optimizer's moments were zero."""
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
