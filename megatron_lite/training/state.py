"""All that a run remembers beside its tensors. It is stored in every checkpoint."""

import uuid
from typing import Any, Literal, NamedTuple

from pydantic import BaseModel, Field

from megatron_lite.kernels.tuning import Setting
from megatron_lite.notices import notice
from megatron_lite.training.guards import SpikeHistory
from megatron_lite.training.loss_scale import ScaleState
from megatron_lite.training.schedules import Schedule


class Stride(NamedTuple):
    """From `step` on, steps read `batch_size` samples each, beginning at `sample`."""

    step: int
    sample: int
    batch_size: int


class ReadingOrder(BaseModel):
    """Which samples each step reads."""

    strides: list[Stride]
    """A new one begins when the batch size changes, or a rollback passes over batches."""

    def stride_of(self, step: int) -> Stride:
        return next(stride for stride in reversed(self.strides) if stride.step <= step)

    def first_sample(self, step: int) -> int:
        """Of the 1-based `step`."""
        stride = self.stride_of(step)
        return stride.sample + (step - stride.step) * stride.batch_size

    def begin_stride(self, stride: Stride) -> None:
        self.strides = [*(earlier for earlier in self.strides if earlier.step < stride.step), stride]

    def continue_with(self, step: int, batch_size: int) -> None:
        if (earlier := self.stride_of(step).batch_size) != batch_size:
            notice(f"the global batch changes from {earlier:,} to {batch_size:,} samples at step {step:,}")
            self.begin_stride(Stride(step, self.first_sample(step), batch_size))


class TrainState(BaseModel):
    version: Literal[1] = 1
    run_id: str = Field(default_factory=lambda: uuid.uuid4().hex[:16])
    step: int = 0
    """Steps taken, skipped ones included."""
    schedule: Schedule
    schedule_updates: int = 0
    optimizer: str
    optimizer_updates: int = 0
    """Updates since the optimizer's moments were zero."""
    world_size: int
    order: ReadingOrder
    stream: dict[str, Any] | None = None
    loss_scale: ScaleState | None = None
    spikes: SpikeHistory = Field(default_factory=SpikeHistory)
    kernel_settings: dict[str, Setting] = Field(default_factory=dict)
    """The block sizes that timing chose. They decide the order of sums, so a resumed run keeps them."""
