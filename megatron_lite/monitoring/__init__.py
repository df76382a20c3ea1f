"""What a run tells about itself: the terminal, the metric sinks and the run record. Reading logs needs no torch."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron_lite.monitoring.facts import RunFacts
    from megatron_lite.monitoring.monitor import Monitor

__all__ = ["Monitor", "RunFacts"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(name)
    return getattr(import_module(f"{__name__}.monitor"), name)
