"""CUDA graphs. A decoding step is hundreds of tiny kernels, which take longer to launch one by one than to run."""

from collections.abc import Callable
from functools import cached_property

import torch

from megatron_lite.utils.notices import notice

Step = Callable[[], None]
"""Reads and writes only tensors that outlive it."""


class CudaGraphs:
    def __init__(self, device: torch.device, obstacle: str | None = None) -> None:
        self._device = device
        self.obstacle = obstacle
        """Why this model's steps cannot be captured."""

    def explain(self) -> None:
        notice(f"decoding is slower than it could be, since it uses no CUDA graph: {self.obstacle}")

    def warm_up(self, step: Step) -> None:
        """Run it where it will be captured, so that kernels are compiled and tuned and cuBLAS has its workspace."""
        current = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(current)
        with torch.cuda.stream(self._stream):
            step()
        current.wait_stream(self._stream)

    def captured(self, step: Step) -> Step:
        """The graph's replay, or else `step`. Capturing runs nothing, so a failure leaves the state as it was."""
        try:
            return self._capture(step)
        except RuntimeError as error:
            reason = str(error.__context__ or error).strip().partition("\n")[0]  # ending a spoilt capture raises too
            self.obstacle = f"capturing a step failed ({reason})"
            self.explain()
            return step

    def _capture(self, step: Step) -> Step:
        graph, stream = torch.cuda.CUDAGraph(), self._stream
        # The outer context restores the current stream, which `torch.cuda.graph` does not do after a failure.
        with torch.cuda.stream(stream), torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            step()
        return graph.replay

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        return torch.cuda.Stream(self._device)
