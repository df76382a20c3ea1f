"""GPT-NeoX's `curriculum_learning`: how much of each sample a step trains on. The formulas are DeepSpeed's."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from megatron_lite.config.conditions import OnlyIf, never
from megatron_lite.config.layers.shared import round_up
from megatron_lite.config.periods import Point, Position, check_rising, parse_point
from megatron_lite.config.section import ONE_OR_MANY, Section

Length = Annotated[int, Field(gt=0, le=10**8)]

_KEYS_OF_TYPE = {
    "fixed_linear": {"total_curriculum_step", "difficulty_step"},
    "fixed_root": {"total_curriculum_step", "difficulty_step", "root_degree"},
    "fixed_discrete": {"difficulty", "max_step"},
}
_GROWS = OnlyIf(lambda keys: keys.schedule_type != "fixed_discrete", "schedule_type is fixed_discrete")
_BY_ROOT = OnlyIf(lambda keys: keys.schedule_type == "fixed_root", "schedule_type is not fixed_root")
_IS_LISTED = OnlyIf(lambda keys: keys.schedule_type == "fixed_discrete", "schedule_type is not fixed_discrete")


class CurriculumSchedule(Section):
    total_curriculum_step: Annotated[Point | None, _GROWS] = None
    """The step that reaches `max_difficulty`, or `N samples` or `N tokens`."""

    difficulty_step: Annotated[Length | None, _GROWS] = None
    """Lengths are rounded down to a multiple of this."""

    root_degree: Annotated[Annotated[float, Field(ge=0.1)] | None, _BY_ROOT] = None
    """The length grows with this root of the progress."""

    difficulty: Annotated[tuple[Length, ...], ONE_OR_MANY, _IS_LISTED] = ()
    """The lengths, in turn."""

    max_step: Annotated[tuple[Point, ...], ONE_OR_MANY, _IS_LISTED] = ()
    """The last step of each length but the last, or the `N samples` or `N tokens` that end it."""


class Curriculum(Section):
    enabled: bool = True
    """With false, the other keys are not read."""

    curriculum_type: Annotated[Literal["seqlen"] | None, never("the sequence length is the only curriculum")] = None
    """`seqlen`."""

    min_difficulty: Length
    """The first length."""

    max_difficulty: Length
    """The last length. No length exceeds `seq_length`."""

    schedule_type: Literal["fixed_linear", "fixed_root", "fixed_discrete"]
    """How the length gets from one to the other."""

    schedule_config: CurriculumSchedule
    """The keys of that type."""

    def phase(self, position: Position) -> int:
        """A number that rises whenever the length changes. For a growing length, that is the length itself."""
        keys = self.schedule_config
        if self.schedule_type == "fixed_discrete":
            ends = map(parse_point, keys.max_step[: len(self._listed) - 1])
            return sum(position[unit] - (unit == "steps") >= end for end, unit in ends)
        assert keys.total_curriculum_step is not None and keys.difficulty_step is not None
        total, unit = parse_point(keys.total_curriculum_step)
        degree = keys.root_degree if self.schedule_type == "fixed_root" else None
        progress = (position[unit] / total) ** (1.0 / (degree or 1))
        length = math.floor(progress * (self.max_difficulty - self.min_difficulty) + self.min_difficulty)
        return min(max(length - length % keys.difficulty_step, self._multiples.start), self.max_difficulty)

    def length(self, position: Position) -> int:
        phase = self.phase(position)
        return self._listed[phase] if self.schedule_type == "fixed_discrete" else phase

    def lengths(self, seq_length: int) -> set[int]:
        """Enough of them that a number which divides these divides them all. The shortest is among them."""
        some = self._listed or (*self._multiples[:2], self.max_difficulty)
        return {min(length, seq_length) for length in some}

    @property
    def length_count(self) -> int:
        """At most."""
        return len(self._listed) or len(self._multiples) + 1

    @property
    def _multiples(self) -> range:
        step = self.schedule_config.difficulty_step or 1
        return range(round_up(self.min_difficulty, step), self.max_difficulty, step)

    @property
    def _listed(self) -> tuple[int, ...]:
        """DeepSpeed stops following the list once it has reached `max_difficulty`, and starts from `min_difficulty`."""
        listed = self.schedule_config.difficulty if self.schedule_type == "fixed_discrete" else ()
        if listed and self.min_difficulty == self.max_difficulty:
            return (self.max_difficulty,)
        return listed[: next((index + 1 for index, each in enumerate(listed) if each >= self.max_difficulty), None)]

    @model_validator(mode="after")
    def _check_schedule(self) -> Self:
        keys, needed = self.schedule_config, _KEYS_OF_TYPE[self.schedule_type]
        given = {key for key, value in keys if value not in (None, ())}
        if missing := sorted(needed - given):
            raise ValueError(f"{self.schedule_type} needs {' and '.join(missing)} in schedule_config")
        if self.min_difficulty > self.max_difficulty:
            raise ValueError("min_difficulty is above max_difficulty; lower it")
        if keys.total_curriculum_step is not None and parse_point(keys.total_curriculum_step).value < 1:
            raise ValueError("total_curriculum_step must be 1 or more")
        if self._listed and len(keys.difficulty) != len(keys.max_step) + 1:
            raise ValueError("difficulty needs one entry more than max_step, since the last length has no end")
        check_rising(keys.max_step)
        return self
