"""Tell a spike from the ordinary noise of the loss and the gradient norm."""

import math

import numpy as np
from pydantic import BaseModel

from megatron_lite.config.optimization import GuardConfig

# A skipped step leaves the weights as they are, so when this many batches in a row fail, the weights are at fault.
MAX_NOT_FINITE_IN_A_ROW = 10
MAX_NOT_FINITE_AT_THE_END = 3
MAX_SPIKES_IN_A_ROW = 50  # or `spike_window`, if that is more: a shift of the loss takes longer to become normal


class SpikeHistory(BaseModel):
    losses: list[float] = []
    gradient_norms: list[float] = []
    in_a_row: int = 0
    not_finite_in_a_row: int = 0
    rollbacks: int = 0

    def judge(self, loss: float, gradient_norm: float, config: GuardConfig) -> bool:
        """Record a step, and say whether it is a spike."""
        is_spike = not math.isfinite(loss + gradient_norm)
        if not is_spike:
            for history, value in ((self.losses, loss), (self.gradient_norms, gradient_norm)):
                known = len(history) >= config.spike_window // 2
                limit = float(np.mean(history) + config.spike_threshold * np.std(history)) if known else math.inf
                is_spike |= value > limit
                # Cut off at the limit: one outlier cannot hide the next, yet a lasting shift becomes the new normal.
                history.append(min(value, limit))
                del history[: -config.spike_window]
        self.in_a_row = self.in_a_row + 1 if is_spike else 0
        return is_spike

    def skipping_is_futile(self, config: GuardConfig) -> bool:
        if config.rollback_after_spikes:  # which has its own limit
            return False
        most = max(MAX_SPIKES_IN_A_ROW, config.spike_window)
        return self.not_finite_in_a_row >= MAX_NOT_FINITE_IN_A_ROW or self.in_a_row >= most
