"""Step callbacks: a plugin's code that is told what the run does, and may log metrics of its own."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import MappingProxyType
from typing import SupportsFloat

import torch.distributed as dist
from torch import nn

from megatron_lite.config import NeoXArgs
from megatron_lite.plugins.registry import register, require_subclass
from megatron_lite.utils.errors import UserError


class Callback:
    """Every rank makes one and calls its methods at the same points, so they may use collectives."""

    def __init__(self, config: NeoXArgs, model: nn.Module) -> None:
        self.config = config
        self.model = model
        """This rank's pipeline stage and shard."""
        self.rank: int = dist.get_rank()

    def on_start(self, step: int) -> None:
        """The weights are loaded. `step` is 0, or that of the checkpoint."""

    def on_step(self, step: int, metrics: Mapping[str, float]) -> Mapping[str, SupportsFloat] | None:
        """After each step's update. What rank 0 returns is logged with `metrics`."""
        return None

    def on_evaluation(self, step: int, metrics: Mapping[str, float]) -> Mapping[str, SupportsFloat] | None:
        """After the loss on the validation or the test data was measured. What rank 0 returns is logged too."""
        return None

    def on_save(self, step: int, folder: Path) -> None:
        """The checkpoint in `folder` is complete. Overriding this makes training wait for a background save."""

    def on_end(self, step: int, stopped_by: str | None) -> None:
        """The run has finished, or has stopped in good order. A run that fails does not call it."""


_CALLBACKS: dict[str, type[Callback]] = {}


def register_callback(name: str, callback: type[Callback]) -> None:
    """Have every training run call it, after the callbacks that were registered before."""
    require_subclass(callback, Callback, name)
    register("callback", name, callback, _CALLBACKS)


@contextmanager
def callbacks_suspended() -> Iterator[None]:
    saved = dict(_CALLBACKS)
    _CALLBACKS.clear()
    try:
        yield
    finally:
        _CALLBACKS.update(saved)


class Callbacks:
    """All of one run's."""

    def __init__(self, config: NeoXArgs, model: nn.Module) -> None:
        self._instances = {name: callback(config, model) for name, callback in _CALLBACKS.items()}

    @property
    def watch_saves(self) -> bool:
        return any(type(each).on_save is not Callback.on_save for each in self._instances.values())

    def call(self, method: str, *arguments: object) -> None:
        for callback in self._instances.values():
            getattr(callback, method)(*arguments)

    def with_their_metrics(self, method: str, step: int, metrics: dict[str, float]) -> dict[str, float]:
        for name, callback in self._instances.items():
            added = getattr(callback, method)(step, MappingProxyType(metrics)) or {}
            if taken := sorted(added.keys() & {"step", *metrics}):
                raise UserError(f"the callback '{name}' returns {taken[0]}, which is logged already. Use another name")
            metrics = metrics | {key: float(value) for key, value in added.items()}
        return metrics
