"""How a key declares when it has an effect, so that one that is set in vain can be named.

wandb_project: Annotated[str, OnlyIf(lambda keys: keys.use_wandb, "use_wandb is off")] = "neox"
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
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
    """Whether a key was set, other than to leave its feature off."""
    value = getattr(section, key)
    return key in section.model_fields_set and (bool(value) or value != section.default_of(key))


def inert_keys(section: Section, *others: Section) -> Iterator[tuple[str, str]]:
    """Each key that was set to no effect, with the reason. Those inside a block of keys have dotted names."""
    for key, value in section:
        if not asks_for_something(section, key):
            continue
        if condition := unmet_condition(section, key, *others):
            yield key, condition.otherwise
        elif isinstance(value, Section):
            yield from ((f"{key}.{inner}", why) for inner, why in inert_keys(value, section, *others))


def describe_inert(reasons: Mapping[str, str]) -> str:
    keys_by_reason = defaultdict(list)
    for key, reason in reasons.items():
        keys_by_reason[reason].append(key)
    lines = (f"\n  {', '.join(keys)}: {reason}" for reason, keys in keys_by_reason.items())
    return f"these keys have no effect in this run:{''.join(lines)}"
