"""The training loop, and all that it needs of DeepSpeed."""

from megatron_lite.training.job import prepare
from megatron_lite.training.loop import Outcome, train

__all__ = ["Outcome", "prepare", "train"]
