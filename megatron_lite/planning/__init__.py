"""What a run will be, worked out without running it."""

from megatron_lite.planning.plan import make_plan

__all__ = ["make_plan"]
