"""Stretches of a run, in steps, samples, tokens or percent."""

import re
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple, cast

from pydantic import AfterValidator, BeforeValidator

_PERIOD = re.compile(r"([0-9][0-9_]*\.?[0-9]*(?:e\+?[0-9]{1,2})?) *(steps|samples|tokens|%)?", re.I)

Unit = Literal["steps", "samples", "tokens"]

Position = Mapping[Unit, int]
"""Where a step lies in its run: its own number, from 1, and the samples and the tokens trained on before it."""


class Amount(NamedTuple):
    value: float
    unit: Unit


def check_period(period: int | str) -> int | str:
    parsed = _PERIOD.fullmatch(str(period))
    if not parsed or (parsed[2] is None and not float(parsed[1].replace("_", "")).is_integer()):
        raise ValueError("give a whole number of steps, or an amount such as '1e6 samples', '5e9 tokens' or '10%'")
    return period if parsed[2] else int(float(parsed[1].replace("_", "")))


def _fraction_as_text(period: Any) -> Any:
    """So that `check_period` refuses it, with the forms that a period can have."""
    return str(period) if isinstance(period, float) and not period.is_integer() else period


def describe_period(period: int | str) -> str:
    """With its unit, which a number of steps lacks."""
    return f"{period:,} steps" if isinstance(period, int) else period


def parse_period(period: int | str) -> tuple[float, Unit | Literal["%"]]:
    parsed = _PERIOD.fullmatch(str(period))
    assert parsed is not None
    return float(parsed[1].replace("_", "")), cast(Unit | Literal["%"], (parsed[2] or "steps").lower())


@cache
def parse_point(point: int | str) -> Amount:
    value, unit = parse_period(point)
    if unit == "%":
        raise ValueError("give steps, samples or tokens, and no percentage: the run's length depends on this schedule")
    return Amount(value, unit)


def check_point(point: int | str) -> int | str:
    parse_point(point)
    return point


def check_rising(points: Sequence[int | str]) -> None:
    for before, after in pairwise(points):
        if parse_point(before).unit != parse_point(after).unit:
            raise ValueError(f"{before} and {after} are in different units; use one")
        if parse_point(before) >= parse_point(after):
            raise ValueError(f"{after} follows {before}; put them in order, each once")


Period = Annotated[int | str, BeforeValidator(_fraction_as_text), AfterValidator(check_period)]
Point = Annotated[Period, AfterValidator(check_point)]
"""A `Period` from the start of the run, at which the size of its steps changes."""
