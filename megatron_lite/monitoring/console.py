"""Progress on stderr: plain lines for a log file, and on a terminal also a bar that moves within a step."""

import math
import sys
import time

from tqdm import tqdm

from megatron_lite.monitoring.facts import RunFacts
from megatron_lite.utils.notices import say

QUIET_SECONDS = 60  # the longest that a log file goes without a line


class Console:
    def __init__(self, facts: RunFacts) -> None:
        say("\n".join(f"{label:<10} {text}" for label, text in facts.summary.items()))
        self._facts, self._loss = facts, f"train/{facts.main_metric}"
        self._step, self._fraction, self._step_began = facts.step, 0.0, time.monotonic()
        self._interval: list[dict[str, float]] = []
        self._last_line = time.monotonic()
        self._step_seconds: float | None = None
        self._figures = ""
        self._bar = tqdm(
            total=max(facts.total_steps, facts.step, 1),
            initial=facts.step,
            bar_format="{desc} |{bar}|{postfix}",
            dynamic_ncols=True,
            disable=not sys.stderr.isatty(),
            leave=False,
        )
        self._last_draw = 0.0
        self.show_activity("starting")

    def advance_step(self, fraction: float) -> None:
        """Another `fraction` of the current step is done."""
        self._fraction = min(1.0, self._fraction + fraction)
        now = time.monotonic()
        if self._bar.disable and now - max(self._last_line, self._step_began) > QUIET_SECONDS:
            self._line(f"step {self._step + 1:,} is {self._fraction:.0%} done after {_clock(now - self._step_began)}")
        elif now - self._last_draw > 0.2:
            seconds = self._step_seconds or (now - self._step_began) / self._fraction
            speed = self._tokens_between(self._step, self._step + 1) / seconds
            figures = self._figures or f"about {speed:,.0f} tokens/s"
            self.show_activity(f"{figures}, {self._time_left(speed)} left")

    def show_activity(self, text: str) -> None:
        if not self._bar.disable:
            within = f" + {self._fraction:.0%}" if self._fraction and (self._step_seconds or math.inf) > 2 else ""
            self._bar.n = min(self._step + self._fraction, self._bar.total or 1)
            self._bar.set_description_str(f"step {self._step:,}{within} of {self._facts.total_steps:,}", refresh=False)
            self._bar.set_postfix_str(text)
        self._last_draw = time.monotonic()

    def finish_step(self, step: int, metrics: dict[str, float]) -> None:
        self._step, self._fraction, self._step_began = step, 0.0, time.monotonic()
        seconds = metrics["runtime/iteration_time"]
        self._step_seconds = 0.8 * (self._step_seconds or seconds) + 0.2 * seconds
        self._figures = f"loss {metrics[self._loss]:.3f}, {metrics['runtime/tokens_per_sec']:,.0f} tokens/s"
        self._interval.append(metrics)
        facts = self._facts
        is_due = step % facts.args.logging.log_interval == 0 or step in (facts.step + 1, facts.total_steps)
        if is_due or seconds > QUIET_SECONDS:
            self._line(self._describe_interval())
            self._interval.clear()

    def close(self) -> None:
        self._bar.close()

    def _describe_interval(self) -> str:
        def mean(name: str) -> float:
            finite = [each[name] for each in self._interval if math.isfinite(each[name])]
            return sum(finite) / len(finite) if finite else math.nan

        last, seconds = self._interval[-1], sum(each["runtime/iteration_time"] for each in self._interval)
        speed = (
            sum(each["runtime/tokens_per_sec"] * each["runtime/iteration_time"] for each in self._interval) / seconds
        )
        fields = [
            f"step {self._step:,}/{self._facts.total_steps:,}",
            f"loss {mean(self._loss):.4f}",
            f"lr {last['train/learning_rate']:.2e}",
            f"grad norm {mean('train/grad_norm'):.3f}",
            f"{speed:,.0f} tokens/s",
        ]
        if "train/batch_size" in last:
            fields.append(f"batch {last['train/batch_size']:,} x {last['train/seq_length']:,}")
        if "train/loss_scale" in last:
            fields.append(f"loss scale {last['train/loss_scale']:g}")
        if "runtime/model_flops_utilization" in last:
            fields.append(f"MFU {mean('runtime/model_flops_utilization'):.1f}%")
            fields.append(f"HFU {mean('runtime/hardware_flops_utilization'):.1f}%")
        return " | ".join(
            [*fields, f"{last['runtime/peak_memory_bytes'] / 1e9:.1f} GB", f"{self._time_left(speed)} left"]
        )

    def _time_left(self, tokens_per_second: float) -> str:
        return _clock(self._tokens_between(self._step + self._fraction, self._facts.total_steps) / tokens_per_second)

    def _tokens_between(self, first: float, last: float) -> float:
        return self._facts.tokens_after(last) - self._facts.tokens_after(first)

    def _line(self, text: str) -> None:
        say(text)
        self._last_line = time.monotonic()


def _clock(seconds: float) -> str:
    return f"{seconds / 86400:,.1f} days" if seconds > 2 * 86400 else tqdm.format_interval(max(0.0, seconds))
