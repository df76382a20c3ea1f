"""The running average of the weights. It lies beside the master weights, in fp32, sharded and offloaded like them."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch

from megatron_lite.checkpoint import EMA, WEIGHT
from megatron_lite.model import LanguageModel
from megatron_lite.training.engine.zero_shards import ZeroShard


class WeightAverage:
    """Of the trained parameters and the saved buffers. It joins their `ZeroShard`s, and so is saved and loaded."""

    def __init__(self, model: LanguageModel, shards: Mapping[str, ZeroShard], refresh: Callable[[], None]) -> None:
        """`refresh` copies the master weights into the model."""
        self._refresh = refresh
        self._tensors = [each.tensors for name, each in shards.items() if each.gradient or model.specs[name].is_buffer]
        for tensors in self._tensors:
            tensors[EMA] = torch.zeros_like(tensors[WEIGHT], dtype=torch.float32)

    def restart(self) -> None:
        for tensors in self._tensors:
            tensors[EMA].copy_(tensors[WEIGHT])

    def update(self, share: float) -> None:
        for tensors in self._tensors:
            tensors[EMA].lerp_(tensors[WEIGHT].float(), share)

    @contextmanager
    def in_model(self) -> Iterator[None]:
        """Collective. The master weights wait in host memory meanwhile, and come back bit for bit.

        An exception ends the run, so they are not restored then: the other ranks might never join the collective.
        """
        masters = [tensors[WEIGHT].to("cpu", copy=True) for tensors in self._tensors]
        for tensors in self._tensors:
            tensors[WEIGHT].copy_(tensors[EMA])
        self._refresh()
        yield
        for tensors, master in zip(self._tensors, masters, strict=True):
            tensors[WEIGHT].copy_(master)
        self._refresh()
