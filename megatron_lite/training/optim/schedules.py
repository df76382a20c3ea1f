"""The learning rate as a function of the number of updates applied so far."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, get_args

from megatron_lite.config import NeoXArgs
from megatron_lite.config.args import SomeSection
from megatron_lite.config.periods import Amount, Unit, parse_period
from megatron_lite.config.registration import register_config
from megatron_lite.config.schedule import BatchSizes, ScheduleConfig
from megatron_lite.config.section import KeyProblem, Section
from megatron_lite.plugins.registry import register
from megatron_lite.training.progress import BatchHistory, Budget
from megatron_lite.utils.errors import UserError
from megatron_lite.utils.notices import notice


class SchedulePoint(NamedTuple):
    """Where a run stands, for a plugin's schedule."""

    progress: float
    """From 0 at the end of the warm-up to 1 at the end of the decay, where it stays."""
    updates: int
    """Optimizer updates so far, those of the warm-up included."""
    lr: float
    min_lr: float


_STYLES: dict[str, tuple[Callable[[SchedulePoint, Any], float], type[Section] | None]] = {}


def register_schedule(
    name: str, rate: Callable[[SchedulePoint, SomeSection], float], config: type[SomeSection] | None = None
) -> None:
    """Let `lr_decay_style` name your own learning rate after the warm-up. `rate` gets the values of `config`'s keys."""
    if not callable(rate):
        raise TypeError(f"'{name}' needs a function of a SchedulePoint and its keys, and was given {rate!r}")
    if config is not None:
        register_config(config, only_for=("lr_decay_style", name))
    built_in = get_args(ScheduleConfig.model_fields["lr_decay_style"].annotation)
    register("schedule", name, (rate, config), _STYLES, reserved=built_in)


class Phases(NamedTuple):
    """Their lengths in the units of the config."""

    length: Amount
    warmup: Amount | float  # or a fraction of `length`
    cooldown: Amount
    anneal: Amount

    def unit_of(self, phase: str) -> Unit:
        given = getattr(self, phase)
        return given.unit if isinstance(given, Amount) else self.length.unit


@dataclass(frozen=True)
class Schedule:
    """Its phases are counted in updates. One that was given in samples or tokens advances with those."""

    style: str
    peak: float
    floor: float
    warmup: float
    length: int
    anneal: int = 0
    cooldown: int = 0
    plateau: float = 0.0
    options: dict[str, Any] = field(default_factory=dict)
    """The keys of a plugin's style."""
    from_zero: bool = False
    phases: Phases | None = field(default=None, compare=False)  # None in the first release's checkpoints
    batches: BatchHistory | None = field(default=None, compare=False)

    def under(self, batches: BatchHistory) -> "Schedule":
        """The same schedule, in the updates that these batch sizes make of it."""
        if (phases := self.phases) is None:
            return self
        length = max(1, math.floor(batches.steps_for(phases.length)))
        if isinstance(phases.warmup, Amount):
            warmup: float = math.floor(batches.steps_for(phases.warmup))
        elif batches.is_constant:
            warmup = phases.warmup * length
        else:
            unit = phases.length.unit
            warmup = batches.steps_for(Amount(phases.warmup * batches.amount(length, unit), unit))
        cooldown = math.floor(batches.steps_for(phases.cooldown, start=warmup))
        anneal = math.floor(-batches.steps_for(Amount(-phases.anneal.value, phases.anneal.unit), start=length))
        return replace(self, length=length, warmup=warmup, cooldown=cooldown, anneal=anneal, batches=batches)

    @property
    def anneal_start(self) -> int | None:
        return self.length - self.anneal if self.anneal else None

    def phase(self, updates: int) -> str:
        if updates < self.warmup:
            return "warmup"
        if self.anneal and updates >= self.length - self.anneal:
            return "anneal"
        if self.style == "infinite":
            return "cooldown" if updates < self.warmup + self.cooldown else "constant"
        return "constant" if self.style in ("constant", "wsd") else "decay"

    def rate(self, updates: int) -> float:
        if self.warmup > 0 and updates <= self.warmup:
            counted = updates if self.from_zero else max(1, updates)
            return self.peak * min(1.0, self._progress("warmup", counted, 0, self.warmup))
        progress = self._progress("length", updates, self.warmup, self.length)
        annealed = _clamped(self._progress("anneal", updates, self.length - self.anneal, self.length))
        annealed *= self.anneal > 0
        if self.style in _STYLES:
            return self._plugin_rate(SchedulePoint(_clamped(progress), updates, self.peak, self.floor))
        match self.style:
            case "cosine":
                return _cosine(self.peak, self.floor, progress)
            case "linear":
                return max(self.floor, self.peak * (1 - progress))
            case "exponential":
                return max(self.floor, self.peak * math.exp(-0.693 * progress))
            case "inverse_sqrt":
                ratio = self._progress("warmup", max(1, self.warmup), 0, max(1, updates))
                return max(self.floor, self.peak * math.sqrt(ratio))
            case "wsd":
                return self.peak + (self.floor - self.peak) * annealed
            case "infinite":
                cooled = self._progress("cooldown", updates, self.warmup, self.warmup + max(1, self.cooldown))
                return _cosine(self.peak, self.plateau, cooled) * (self.floor / self.plateau) ** annealed
        return self.peak

    def _plugin_rate(self, point: SchedulePoint) -> float:
        function, keys = _STYLES[self.style]
        rate = function(point, keys(**self.options) if keys else Section())
        if not (isinstance(rate, int | float) and 0 <= rate < math.inf):
            raise UserError(f"the schedule '{self.style}' must return a float from 0 up, and gives {rate!r} at {point}")
        return float(rate)

    def _progress(self, phase: str, updates: float, begin: float, end: float) -> float:
        """How far `updates` is on the way from `begin` to `end`, measured in the phase's unit."""
        if self.phases and self.batches and not self.batches.is_constant:
            unit = self.phases.unit_of(phase)
            updates, begin, end = (self.batches.amount(each, unit) for each in (updates, begin, end))
        return (updates - begin) / max(end - begin, 1e-9)


def build_schedule(args: NeoXArgs, sizes: BatchSizes, total_steps: int) -> Schedule:
    """For a run whose batch size never changes."""
    return schedule_for(args, Budget(total_steps, "steps", BatchHistory.constant(sizes)))


def schedule_for(args: NeoXArgs, budget: Budget, start: int = 0) -> Schedule:
    """The config's schedule, begun after step `start`."""
    schedule = unchecked_schedule(args, budget, start)
    if budget.steps and schedule.anneal and schedule.warmup + schedule.cooldown + schedule.anneal > schedule.length:
        with args.explaining():
            raise KeyProblem(
                f"the phases take more than the schedule's {schedule.length:,} steps; shorten them",
                "lr_anneal_iters",
                "lr_cooldown_iters",
                "warmup_iters",
            )
    for key in ("warmup_iters", "lr_decay_iters", "lr_anneal_iters", "lr_cooldown_iters"):
        period = getattr(args.schedule, key) or 0
        if budget.steps and parse_period(period)[0] and budget.batches.steps_for(budget.resolve(period)) < 1:
            notice(f"{key} is {period}, which is less than one step, so it has no effect")
    return schedule


def unchecked_schedule(args: NeoXArgs, budget: Budget, start: int) -> Schedule:
    config = args.schedule
    length = budget.resolve(config.lr_decay_iters or 0)
    if budget.batches.steps_for(length) < 1:
        length = budget.share(lambda total: total * (config.lr_decay_fraction or 1))
    phases = Phases(
        length=length,
        warmup=config.warmup if config.warmup_iters is None else budget.resolve(config.warmup_iters),
        cooldown=budget.resolve(config.lr_cooldown_iters or 0),
        anneal=budget.resolve(config.lr_anneal_iters or 0),
    )
    peak, plateau = args.optimization.choice.params.lr, config.lr_plateau or 0.0
    shape = Schedule(config.lr_decay_style, peak, config.min_lr, warmup=0, length=1, plateau=plateau, phases=phases)
    shape = replace(shape, from_zero=config.warmup_from_zero)
    if keys := _STYLES.get(config.lr_decay_style, (None, None))[1]:
        shape = replace(shape, options=args.section(keys).model_dump(mode="json"))
    return shape.under(budget.batches.since(start))


def _clamped(fraction: float) -> float:
    return min(1.0, max(0.0, fraction))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * _clamped(progress))) / 2
