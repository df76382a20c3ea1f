"""The keys of muP's coordinate check."""

from typing import Annotated

from pydantic import Field, field_validator

from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.section import Section

WIDEST = 10**6


class CoordCheckConfig(Section):
    coord_check: bool = False
    """In place of the run, train a few steps at several widths, and test whether the activations depend on the width.
    The plots go to `coord_check.html` in `log_dir`, and the exit code is 1 if the check fails."""

    coord_check_widths: Annotated[
        tuple[Annotated[int, Field(gt=0, le=WIDEST)], ...], OnlyIf(lambda keys: keys.coord_check, "coord_check is off")
    ] = ()
    """Its values of `hidden_size`. By default 1, 2, 4 and 8 times `mup_base_hidden_size`, or times 64."""

    @field_validator("coord_check_widths")
    @classmethod
    def _check_span(cls, widths: tuple[int, ...]) -> tuple[int, ...]:
        if widths and max(widths) < 4 * min(widths):
            raise ValueError("the widest must be at least 4 times the narrowest, or chance would decide the check")
        return tuple(sorted(set(widths)))
