"""Document boundaries in the form that variable-length attention takes."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from megatron_lite.kernels.tensors import document_starts


class PackedSequences(NamedTuple):
    """The documents of a flattened batch. No shape depends on their number, so a compiled layer serves every batch."""

    offsets: Tensor
    """int32 [tokens + 1], on the batch's device: the cumulative lengths from 0, then padding."""
    extent: Tensor
    """The number of documents and the longest one's length. On the CPU, where reading them waits for no GPU."""

    @classmethod
    def of(cls, documents: Tensor) -> "PackedSequences":
        """From document numbers [batch, length]. If those are on a GPU, the host has to wait for it."""
        return cls(*_pack(documents))

    def to(self, device: torch.device) -> "PackedSequences":
        return PackedSequences(self.offsets.to(device, non_blocking=True), self.extent)


@torch.library.custom_op("megatron_lite::pack_documents", mutates_args=())
def _pack(documents: Tensor) -> tuple[Tensor, Tensor]:
    starts, tokens = document_starts(documents.cpu()), documents.numel()
    starts[:, 0] = True
    firsts = starts.flatten().nonzero().flatten().int()
    offsets = F.pad(firsts, (0, tokens + 1 - len(firsts)), value=tokens)
    return offsets.to(documents.device), torch.tensor([len(firsts), int(offsets.diff().max())], device="cpu")


@_pack.register_fake
def _(documents: Tensor) -> tuple[Tensor, Tensor]:
    return documents.new_empty(documents.numel() + 1, dtype=torch.int32), torch.empty(
        2, dtype=torch.int64, device="cpu"
    )
