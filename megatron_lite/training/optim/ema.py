"""How much each update counts in the running average of the weights."""

import math

from pydantic import BaseModel

from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.config.schedule import parse_period
from megatron_lite.training.progress import Budget


class EmaState(BaseModel):
    """As with Adam's moments, the sum is divided by that of its coefficients, so its start leaves no bias."""

    updates: int = 0
    total: float = 0.0
    """Of the coefficients. It rises from 0 towards 1."""

    def record(self, coefficient: float) -> float:
        """Count an update. Returns the share of the new weights in the new average."""
        self.updates += 1
        self.total += coefficient * (1 - self.total)
        return coefficient / self.total


def ema_coefficient(config: OptimizerConfig, budget: Budget, step: int) -> float:
    """One minus the decay at the 1-based `step`. Under a half-life in samples or tokens, a larger step counts more."""
    if config.ema_half_life is None:
        assert config.ema_decay is not None
        return 1 - config.ema_decay
    (half_life, unit), amount = parse_period(config.ema_half_life), budget.batches.amount
    if unit == "%":
        half_life, unit = half_life / 100 * amount(budget.steps, "tokens"), "tokens"
    return -math.expm1(-math.log(2) * (amount(step, unit) - amount(step - 1, unit)) / half_life)
