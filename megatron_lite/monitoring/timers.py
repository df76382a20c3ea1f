"""Time the parts of a step. On a GPU that is done with events, so that timing does not make the host wait."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Timers:
    def __init__(self, device: torch.device, enabled: bool) -> None:
        self._on_gpu, self._enabled = device.type == "cuda", enabled
        self._spans: list[tuple[str, Any, Any]] = []

    @contextmanager
    def __call__(self, name: str) -> Iterator[None]:
        start = self._now() if self._enabled else None
        yield
        if self._enabled:
            self._spans.append((name, start, self._now()))

    def take(self) -> dict[str, float]:
        """Seconds by metric name, since the last call."""
        seconds: dict[str, float] = defaultdict(float)
        for name, start, end in self._spans:
            if self._on_gpu:
                end.synchronize()
            seconds[f"timers/{name}"] += start.elapsed_time(end) / 1000 if self._on_gpu else end - start
        self._spans.clear()
        return seconds

    def _now(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event
