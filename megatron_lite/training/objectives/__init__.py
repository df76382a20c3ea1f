"""What a run minimises. The trainer knows no particular loss."""

from megatron_lite.training.objectives.base import Batch, Objective
from megatron_lite.training.objectives.registry import build_objective, register_objective

__all__ = ["Batch", "Objective", "build_objective", "register_objective"]
