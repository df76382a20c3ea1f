"""What is known about a run when its first step begins."""

from dataclasses import dataclass
from typing import Any

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.monitoring.throughput import Flops


@dataclass(frozen=True)
class RunFacts:
    args: NeoXArgs
    run_id: str
    """The same after every resume."""
    step: int
    total_steps: int
    sizes: BatchSizes
    dtype: torch.dtype
    parameters: int
    flops: Flops
    dataset: dict[str, Any]
    summary: dict[str, str]
    """The lines of the start-up summary, by their labels."""
