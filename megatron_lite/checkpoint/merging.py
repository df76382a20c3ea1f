"""A checkpoint's weights as those of a plain model, with any low-rank adapters merged into their matrices."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_lite.checkpoint.reader import Checkpoint
from megatron_lite.config.adaptation import AdaptationConfig

if TYPE_CHECKING:
    from torch import Tensor


def is_adapter(name: str) -> bool:
    return ".lora." in name


def adapter_rows(checkpoint: Checkpoint, name: str) -> dict[int, str]:
    """The adapters of one weight, by the first row that each adds to."""
    prefix = f"{name.removesuffix('.weight')}.lora."
    adapters = {stored.rpartition(".")[0] for stored in checkpoint.shapes if stored.startswith(prefix)}
    return {int(adapter.removeprefix(prefix)): adapter for adapter in adapters}


def merged_weight(checkpoint: Checkpoint, name: str) -> Tensor:
    """In the dtype in which it was stored, or in fp32 if it has an adapter."""
    weight = checkpoint.read(name)
    for first, adapter in adapter_rows(checkpoint, name).items():
        lora = AdaptationConfig.from_resolved(checkpoint.config).lora
        assert lora is not None
        weight, A, B = weight.float(), checkpoint.read(f"{adapter}.A"), checkpoint.read(f"{adapter}.B")
        weight[first : first + len(B)].addmm_(B.float(), A.float(), alpha=lora.scale)
    return weight
