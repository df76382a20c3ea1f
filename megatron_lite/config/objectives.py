"""The objectives that `train_impl` can name. Their classes are in `training/objectives/`."""

from typing import Any, NamedTuple

from megatron_lite.config.conditions import OnlyIf

LANGUAGE_MODEL = "normal"
FOR_A_LANGUAGE_MODEL = OnlyIf(lambda keys: keys.train_impl == LANGUAGE_MODEL, "train_impl is another objective")


class ExampleKind(NamedTuple):
    """What a sample is, for an objective that learns from preferences."""

    sequences: int
    """2 for a chosen and a rejected one, and 1 for one with a reward."""
    is_scored: bool = False
    """A head of one output scores each sequence's end, and no token is predicted."""


PREFERENCE_DATA = {"dpo": ExampleKind(2), "kto": ExampleKind(1), "rm": ExampleKind(2, is_scored=True)}
BUILT_IN = (LANGUAGE_MODEL, *PREFERENCE_DATA)

REGISTERED: dict[str, Any] = {}
"""The `Objective` classes of plugins."""


def objective_names() -> list[str]:
    return [*BUILT_IN, *REGISTERED]


def score_size(name: str) -> int:
    """The outputs of an objective's own head, which is part of the model."""
    if name in PREFERENCE_DATA:
        return int(PREFERENCE_DATA[name].is_scored)
    return REGISTERED[name].score_size if name in REGISTERED else 0
