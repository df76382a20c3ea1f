"""Load this rank's part of a global batch. Step k covers the same samples in every layout."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config.schedule import BatchSizes
from megatron_lite.data import FixedSet, SampleStream
from megatron_lite.data.targets import mask_targets, truncated
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.model import Context
from megatron_lite.model.initialization import derived_seed
from megatron_lite.training.objectives import Batch, Objective
from megatron_lite.training.objectives.preference import PreferenceObjective


class MicroBatch(NamedTuple):
    data: Batch
    context: Context

    def with_rows(self, data: Batch) -> "MicroBatch":
        shape, documents = (
            (len(data.tokens), data.tokens.shape[1]),
            None if self.context.documents is None else data.documents,
        )
        return MicroBatch(data, replace(self.context, shape=shape, documents=documents, packing=None))


class LocalBatch(NamedTuple):
    """One data-parallel rank's micro-batches, on the host."""

    micro_batches: list[Batch]
    packings: list[PackedSequences | None]
    divisor: float
    """Its part of the objective's."""

    def document_count(self) -> int:
        """Of those that have a target."""
        rows = (row for each in self.micro_batches for row in zip(each.documents, each.targets, strict=True))
        return sum(len(documents[targets >= 0].unique()) for documents, targets in rows)


class BatchLoader:
    def __init__(
        self,
        stream: SampleStream | FixedSet,
        sizes: BatchSizes,
        objective: Objective,
        eod_id: int,
        dp_rank: int,
        device: torch.device,
        end: int | None = None,
        sizes_at: Callable[[int], BatchSizes] | None = None,
    ) -> None:
        """With `end`, the last batch stops at the micro-batch in which some rank reaches that sample.

        `sizes_at` gives a batch's sizes by its first sample, where they follow a schedule.
        """
        self._end, self._sizes_at = end, sizes_at or (lambda _: sizes)
        self._stream, self._sizes, self._objective, self._loss = stream, sizes, objective, objective.config.loss
        self._eod_id, self._dp_rank, self._device = eod_id, dp_rank, device
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="batch-reader")
        self._ahead: tuple[int, Future[LocalBatch]] | None = None

    def load(self, first_sample: int, upcoming: int | None = None) -> LocalBatch:
        """The batch that begins at `first_sample`. The one at `upcoming` is read meanwhile."""
        ahead, self._ahead = self._ahead, None
        batch = ahead[1].result() if ahead and ahead[0] == first_sample else self._read(first_sample)
        if upcoming is not None:
            self._ahead = (upcoming, self._reader.submit(self._read, upcoming))
        return batch

    def to_device(self, batch: LocalBatch, seed: int | None = None) -> list[MicroBatch]:
        """`seed` is the run's, from which each micro-batch gets its dropout masks."""
        step_begins = batch.micro_batches[0].first_sample - self._dp_rank * self._sizes.micro
        moved = []
        for index, (on_host, packing) in enumerate(zip(batch.micro_batches, batch.packings, strict=True)):
            data = on_host.map(lambda tensor: tensor.to(self._device, non_blocking=True))
            context = Context(
                shape=(len(data.tokens), data.tokens.shape[1]),
                documents=data.documents if self._loss.document_masking else None,
                seed=None if seed is None else torch.tensor(derived_seed(seed, step_begins, index, self._dp_rank)),
                packing=None if packing is None else packing.to(self._device),
            )
            moved.append(MicroBatch(data, context))
        return moved

    def _read(self, first_sample: int) -> LocalBatch:
        micro, accumulation, dp_size, length = self._sizes_at(first_sample)
        if self._end is not None:
            accumulation = min(accumulation, -(-(self._end - first_sample) // (micro * dp_size)))
        starts = (first_sample + (index * dp_size + self._dp_rank) * micro for index in range(accumulation))
        global_batch = range(first_sample, first_sample + micro * accumulation * dp_size)
        batches = [self._micro_batch(start, length, global_batch) for start in starts]
        packings = [PackedSequences.of(each.documents) if self._loss.document_masking else None for each in batches]
        divisor = sum(self._objective.count(each) for each in batches)
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):  # this thread would otherwise open a context on the first GPU
                batches = [each.map(Tensor.pin_memory) for each in batches]
                packings = [each and PackedSequences(each.offsets.pin_memory(), each.extent) for each in packings]
        return LocalBatch(batches, packings, divisor)

    def _micro_batch(self, first_sample: int, length: int, global_batch: range) -> Batch:
        if isinstance(self._objective, PreferenceObjective) and isinstance(self._stream, SampleStream):
            return self._objective.read(
                self._stream, range(first_sample, first_sample + self._sizes.micro), global_batch
            )
        tokens, targets, documents = truncated(self._stream.rows(first_sample, self._sizes.micro), length)
        tokens = np.ascontiguousarray(tokens[:, :-1])
        mask_targets(tokens, targets, self._loss, self._eod_id)
        batch = Batch(first_sample, torch.from_numpy(tokens), torch.from_numpy(targets), torch.from_numpy(documents))
        return replace(batch, fields=self._objective.fields(batch), target_count=int((targets >= 0).sum()))
