"""What is known about a run when its first step begins."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.monitoring.record_format import Parent
from megatron_lite.monitoring.throughput import Flops


@dataclass(frozen=True)
class RunFacts:
    args: NeoXArgs
    run_id: str
    """The same after every resume."""
    parent: Parent | None
    is_new: bool
    """Whether this is the run's first start. A branch's first start is not at step 0."""
    own_logs: Path | None
    """Where the logs of the run's earlier starts are."""
    step: int
    total_steps: int
    sizes: BatchSizes
    dtype: torch.dtype
    parameters: int
    flops_at: Callable[[int], Flops]
    """By the sequence length."""
    tokens_after: Callable[[float], float]
    """Those that are trained on in so many of the run's steps."""
    main_metric: str
    """The objective's, such as `lm_loss`."""
    dataset: dict[str, Any]
    summary: dict[str, str]
    """The lines of the start-up summary, by their labels."""
