"""The objectives that `train_impl` can name. Their classes are in `training/objectives/`."""

from typing import Any

from megatron_lite.config.conditions import OnlyIf

LANGUAGE_MODEL = "normal"
FOR_A_LANGUAGE_MODEL = OnlyIf(lambda keys: keys.train_impl == LANGUAGE_MODEL, "train_impl is another objective")

REGISTERED: dict[str, Any] = {}
"""The `Objective` classes of plugins."""


def objective_names() -> list[str]:
    return [LANGUAGE_MODEL, *REGISTERED]


def score_size(name: str) -> int:
    """The outputs of an objective's own head, which is part of the model."""
    return REGISTERED[name].score_size if name in REGISTERED else 0
