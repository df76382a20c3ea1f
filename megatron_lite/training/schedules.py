"""The learning rate as a function of the number of updates applied so far."""

import math
from dataclasses import dataclass

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.config.section import KeyProblem


@dataclass(frozen=True)
class Schedule:
    style: str
    peak: float
    floor: float
    warmup: float
    length: int
    anneal: int = 0
    cooldown: int = 0
    plateau: float = 0.0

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
            return self.peak * min(1.0, max(1, updates) / self.warmup)
        progress = (updates - self.warmup) / max(self.length - self.warmup, 1e-9)
        annealed = _clamped((updates - self.length + self.anneal) / self.anneal) if self.anneal else 0.0
        match self.style:
            case "cosine":
                return _cosine(self.peak, self.floor, progress)
            case "linear":
                return max(self.floor, self.peak * (1 - progress))
            case "exponential":
                return max(self.floor, self.peak * math.exp(-0.693 * progress))
            case "inverse_sqrt":
                return max(self.floor, self.peak * math.sqrt(max(1, self.warmup) / max(1, updates)))
            case "wsd":
                return self.peak + (self.floor - self.peak) * annealed
            case "infinite":
                held = _cosine(self.peak, self.plateau, (updates - self.warmup) / max(1, self.cooldown))
                return held * (self.floor / self.plateau) ** annealed
        return self.peak


def build_schedule(args: NeoXArgs, sizes: BatchSizes, total_steps: int) -> Schedule:
    config = args.schedule

    def steps(period: int | str | None) -> int:
        return sizes.steps_in(period or 0, total_steps)

    length = max(1, steps(config.lr_decay_iters) or math.floor(total_steps * (config.lr_decay_fraction or 1)))
    schedule = Schedule(
        style=config.lr_decay_style,
        peak=args.optimization.choice.params.lr,
        floor=config.min_lr,
        warmup=config.warmup * length if config.warmup_iters is None else steps(config.warmup_iters),
        length=length,
        anneal=steps(config.lr_anneal_iters),
        cooldown=steps(config.lr_cooldown_iters),
        plateau=config.lr_plateau or 0.0,
    )
    if schedule.anneal and schedule.warmup + schedule.cooldown + schedule.anneal > length:
        with args.explaining():
            raise KeyProblem(
                f"the phases take more than the schedule's {length:,} steps; shorten them",
                "lr_anneal_iters",
                "lr_cooldown_iters",
                "warmup_iters",
            )
    return schedule


def _clamped(fraction: float) -> float:
    return min(1.0, max(0.0, fraction))


def _cosine(start: float, end: float, progress: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * _clamped(progress))) / 2
