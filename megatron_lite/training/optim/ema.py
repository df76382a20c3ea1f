"""How much each update counts in the running average of the weights."""

import math

from pydantic import BaseModel

from megatron_lite.config.optimization import OptimizerConfig
from megatron_lite.config.periods import Amount, parse_period
from megatron_lite.training.progress import Budget
from megatron_lite.utils.notices import notice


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
    (half_life, unit), amount = _half_life(config, budget), budget.batches.amount
    return -math.expm1(-math.log(2) * (amount(step, unit) - amount(step - 1, unit)) / half_life)


def point_out_long_half_life(config: OptimizerConfig, budget: Budget) -> None:
    """As when the unit of `1e9 tokens` is left out, or the decay is that of a much longer run."""
    if not (config.keeps_ema and budget.steps):
        return
    half_life, unit = _half_life(config, budget)
    if half_life > (length := budget.batches.amount(budget.steps, unit)):
        notice(
            f"{'ema_decay' if config.ema_decay else 'ema_half_life'} gives the running average a half-life of "
            f"{half_life:,.0f} {unit}, and the whole run has {length:,.0f}, so it will stay far behind the weights"
        )


def _half_life(config: OptimizerConfig, budget: Budget) -> Amount:
    if config.ema_half_life is None:
        assert config.ema_decay is not None
        return Amount(math.log(0.5) / math.log(config.ema_decay), "steps")
    value, unit = parse_period(config.ema_half_life)
    if unit == "%":
        return Amount(value / 100 * budget.batches.amount(budget.steps, "tokens"), "tokens")
    return Amount(value, unit)
