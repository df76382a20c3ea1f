"""Fit each activation's size as a power of the width, and judge the exponents."""

import math
from typing import NamedTuple

import numpy as np

# In the limit of wide models every exponent is a multiple of 1/2, so the bounds lie halfway between two. Under muP it
# is 0, or -1/2 for what the random start contributes to the logits.
HIGHEST, LOWEST = 0.25, -0.75
_CHANCE = 0.15  # how far one seed may be off, at the default widths


class Coordinates(NamedTuple):
    """Of one activation at one width: its RMS, and that of its difference from the start, after 0, 1, ... steps."""

    size: np.ndarray
    change: np.ndarray


class Finding(NamedTuple):
    name: str
    size: np.ndarray
    change: np.ndarray
    """Both are [widths, steps + 1]."""
    size_exponent: float | None
    change_exponent: float | None
    """None if it is always 0, as the change of a frozen embedding is."""

    @property
    def margin(self) -> float:
        """To the nearest bound, and negative beyond it. Only the change has a lower bound: a size may shrink."""
        if not np.isfinite([self.size, self.change]).all():
            return -math.inf
        size, change = self.size_exponent or 0.0, self.change_exponent or 0.0
        return min(HIGHEST - size, HIGHEST - change, change - LOWEST)

    @property
    def fault(self) -> str | None:
        if self.margin >= 0:
            return None
        if math.isinf(self.margin):
            return "diverges"
        return "learns less" if (self.change_exponent or 0.0) < LOWEST else "grows"


class Verdict:
    def __init__(self, seeds: list[dict[int, dict[str, Coordinates]]], uses_mup: bool) -> None:
        """Each of `seeds` has the measurements by width and by name."""
        self.widths, self._seeds, self._uses_mup = np.array(list(seeds[0])), len(seeds), uses_mup
        self.findings = []
        for name in seeds[0][self.widths[0]]:
            measured = [[by_name[name] for by_name in by_width.values()] for by_width in seeds]
            size, change = np.mean(measured, axis=0).swapaxes(0, 1)
            self.findings.append(Finding(name, size, change, self._exponent(size), self._exponent(change)))

    @property
    def is_clear(self) -> bool:
        """Whether more seeds would hardly change it."""
        return abs(min(each.margin for each in self.findings)) > _CHANCE

    @property
    def passes(self) -> bool:
        return not any(each.fault for each in self.findings) and any(each.change.any() for each in self.findings)

    def table(self) -> list[list[str]]:
        """With its headings."""

        def shown(exponent: float | None) -> str:
            return "none" if exponent is None else f"{exponent:+.2f}"

        rows = [
            [each.name, shown(each.size_exponent), shown(each.change_exponent), each.fault or "ok"]
            for each in self.findings
        ]
        return [["Activation", "Size", "Change", "Verdict"], *rows]

    def criterion(self) -> str:
        return (
            f"The figures are p in RMS ~ width^p, over the widths {', '.join(map(str, self.widths))} and "
            f"{self._seeds} seed(s). No p may exceed {HIGHEST:+}, and that of a change must be at least {LOWEST:+}."
        )

    def conclusion(self) -> str:
        if self.passes:
            return "PASS: no activation grows with the width, and each goes on learning."
        faults = [f"{each.name} {each.fault}" for each in self.findings if each.fault]
        if not faults:
            return "FAIL: training changed nothing. Raise the learning rate."
        advice = "" if self._uses_mup else " That is to be expected, since use_mup is off."
        return f"FAIL: as the model widens, {'; '.join(faults)}.{advice}"

    def text(self) -> str:
        longest = max(len(row[0]) for row in self.table())
        lines = [
            f"{name:<{longest}}  {size:>6}  {change:>6}  {verdict}" for name, size, change, verdict in self.table()
        ]
        return "\n".join([*lines, self.criterion(), self.conclusion()])

    def _exponent(self, values: np.ndarray) -> float | None:
        """The least-squares slope in logarithms, averaged over the steps. A step at which it is 0 has none."""
        trained = values[:, 1:]
        if not (usable := (np.isfinite(trained) & (trained > 0)).all(axis=0)).any():
            return None
        return float(np.polyfit(np.log(self.widths), np.log(trained[:, usable]), 1)[0].mean())
