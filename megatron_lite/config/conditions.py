"""How a key declares when it has an effect, so that one that is set to no effect can be reported.

wandb_project: Annotated[str, OnlyIf(lambda keys: keys.use_wandb, "use_wandb is off")] = "neox"
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from megatron_lite.config.section import Section


@dataclass(frozen=True)
class OnlyIf:
    """Goes into a key's `Annotated`. Where `holds` is false, the key has no effect."""

    holds: Callable[[Any], object]
    """Is given the keys and properties of the key's own section. Outside the model, those of all others too."""
    otherwise: str
    """Why it has no effect, as a clause."""
    refuse: bool = False
    """Setting it in vain is an error, since it would have changed the model."""


def never(reason: str) -> OnlyIf:
    """For a key that is accepted and checked, since GPT-NeoX's configs have it, and whose values all mean the same."""
    return OnlyIf(lambda keys: False, reason)


EVALUATES = OnlyIf(lambda keys: keys.eval_iters, "eval_iters is 0")
HOLDS_OUT = OnlyIf(
    lambda keys: not keys.eval_iters or keys.valid_sets or keys.has_data("valid") or keys.has_data("test"),
    "no data is held out",
)
MAY_RESUME = OnlyIf(lambda keys: keys.load or keys.save, "neither load nor save is set")


class KeyView:
    """The keys and properties of several sections as one namespace, in which the first section wins."""

    def __init__(self, section: Section, *others: Section) -> None:
        self.section, self._sections = section, (section, *others)

    def __getattr__(self, name: str) -> Any:
        for section in self._sections:
            if name in type(section).model_fields or hasattr(type(section), name):
                return getattr(section, name)
        raise AttributeError(name)


def unmet_condition(section: Section, key: str, *others: Section) -> OnlyIf | None:
    conditions = (each for each in type(section).model_fields[key].metadata if isinstance(each, OnlyIf))
    return next((each for each in conditions if not each.holds(KeyView(section, *others))), None)


def asks_for_something(section: Section, key: str) -> bool:
    """Whether a key, which may be dotted, was set other than to leave its feature off."""
    key, _, inner = key.partition(".")
    if key not in section.model_fields_set:
        return False
    value = getattr(section, key)
    return asks_for_something(value, inner) if value and inner else bool(value) or value != section.default_of(key)


def inert_keys(section: Section, *others: Section) -> Iterator[tuple[str, str]]:
    """Each key that was set to no effect, with the reason. Those inside a block of keys have dotted names."""
    for key, value in section:
        if not asks_for_something(section, key):
            continue
        if condition := unmet_condition(section, key, *others):
            yield key, condition.otherwise
        elif isinstance(value, Section):
            yield from ((f"{key}.{inner}", why) for inner, why in inert_keys(value, section, *others))
