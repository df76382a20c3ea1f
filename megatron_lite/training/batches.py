"""Deal a step's samples to this rank. Step k covers the same samples in every layout."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_lite.config.optimization import LossConfig
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.data import IGNORED, SampleStream
from megatron_lite.kernels.attention.packing import PackedSequences
from megatron_lite.model import Context, Objective
from megatron_lite.model.initialization import derived_seed


class MicroBatch(NamedTuple):
    tokens: Tensor
    context: Context


class LocalBatch(NamedTuple):
    """One replica's part of a global batch. The tensors are [micro-batches, rows, length], on the host."""

    first_sample: int
    tokens: Tensor
    targets: Tensor
    documents: Tensor
    target_count: int
    packings: tuple[PackedSequences, ...] = ()
    """With document masking, one for each micro-batch."""

    def document_count(self) -> int:
        """Of those that have a target."""
        rows = zip(self.documents.flatten(0, 1), self.targets.flatten(0, 1), strict=True)
        return sum(len(documents[targets >= 0].unique()) for documents, targets in rows)


def mask_targets(inputs: np.ndarray, targets: np.ndarray, loss: LossConfig, eod_id: int) -> None:
    if loss.eod_mask_loss:
        targets[inputs == eod_id] = IGNORED
    targets[np.isin(targets, loss.masked_target_ids)] = IGNORED


class BatchLoader:
    def __init__(
        self, stream: SampleStream, sizes: BatchSizes, loss: LossConfig, eod_id: int, replica: int, device: torch.device
    ) -> None:
        self._stream, self._sizes, self._loss = stream, sizes, loss
        self._eod_id, self._replica, self._device = eod_id, replica, device
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="batch-reader")
        self._ahead: tuple[int, Future[LocalBatch]] | None = None

    def share(self, first_sample: int, upcoming: int | None = None) -> LocalBatch:
        """The batch that begins at `first_sample`. The one at `upcoming` is read meanwhile."""
        ahead, self._ahead = self._ahead, None
        share = ahead[1].result() if ahead and ahead[0] == first_sample else self._read(first_sample)
        if upcoming is not None:
            self._ahead = (upcoming, self._reader.submit(self._read, upcoming))
        return share

    def micro_batches(self, share: LocalBatch, loss_weight: float = 1.0, seed: int | None = None) -> list[MicroBatch]:
        tokens, targets, documents = (each.to(self._device, non_blocking=True) for each in share[1:4])
        batch = []
        for index in range(len(tokens)):
            own_seed = derived_seed(seed, share.first_sample, index, self._replica)
            context = Context(
                shape=(self._sizes.micro, self._sizes.seq_length),
                documents=documents[index] if self._loss.document_masking else None,
                objective=Objective(targets[index], loss_weight, self._loss.z_loss),
                seed=None if seed is None else torch.tensor(own_seed),
                packing=share.packings[index].to(self._device) if share.packings else None,
            )
            batch.append(MicroBatch(tokens[index], context))
        return batch

    def _read(self, first_sample: int) -> LocalBatch:
        micro, accumulation, replicas, _ = self._sizes
        starts = (first_sample + (index * replicas + self._replica) * micro for index in range(accumulation))
        rows = [self._stream.rows(start, micro) for start in starts]
        tokens, targets, documents = (np.stack(each) for each in zip(*rows, strict=True))
        tokens = np.ascontiguousarray(tokens[..., :-1])
        mask_targets(tokens, targets, self._loss, self._eod_id)
        tensors = [torch.from_numpy(each) for each in (tokens, targets, documents)]
        packings = tuple(map(PackedSequences.of, tensors[2])) if self._loss.document_masking else ()
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):  # this thread would otherwise open a context on the first GPU
                tensors = [each.pin_memory() for each in tensors]
                packings = tuple(PackedSequences(offsets.pin_memory(), extent) for offsets, extent in packings)
        return LocalBatch(first_sample, tensors[0], tensors[1], tensors[2], int((targets >= 0).sum()), packings)
