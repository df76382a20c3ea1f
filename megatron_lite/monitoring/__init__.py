"""What a run tells about itself: the terminal, the metric sinks and the run record."""

from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.monitoring.monitor import Monitor

__all__ = ["Monitor", "RunFacts"]
