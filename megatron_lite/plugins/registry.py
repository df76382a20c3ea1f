"""One record of everything that was registered, by which a checkpoint can name its plugins."""

import re
import traceback
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple, TypeVar

Value = TypeVar("Value")

LAYER_KINDS = ("mixer", "FFN")


class Registration(NamedTuple):
    kind: str
    """Such as `mixer` or `schedule`."""
    name: str
    keys: tuple[str, ...]
    """The config keys that came with it."""
    modules: tuple[str, ...]
    """Those on the call stack, innermost first. The first that is a plugin provides it."""
    table: dict[str, Any]


REGISTRATIONS: list[Registration] = []


def register(
    kind: str,
    name: str,
    value: Value,
    table: dict[str, Value],
    keys: Iterable[str] = (),
    reserved: Collection[str] = (),
) -> None:
    """Set `table[name]`, unless the name is in the table already or `reserved`."""
    if not isinstance(name, str) or not re.fullmatch(r"\S+", name) or name != name.lower():
        raise ValueError(f"the {kind} needs a new, lower-case name without spaces, which {name!r} is not")
    if name in table or name in reserved:
        raise ValueError(f"the {kind} needs a new name: '{name}' is {_owner_of(name, table)}")
    stack = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    modules = tuple(module for module in stack if module.partition(".")[0] != "megatron_lite")
    REGISTRATIONS.append(Registration(kind, name, tuple(keys), modules, table))
    table[name] = value


def require_subclass(given: object, base: type, name: str, public_name: str = "") -> None:
    if not (isinstance(given, type) and issubclass(given, base)):
        raise TypeError(f"'{name}' needs a subclass of megatron_lite.{public_name or base.__name__}, not {given!r}")


def registered(kind: str) -> list[str]:
    return [each.name for each in REGISTRATIONS if each.kind == kind]


def unregister_after(count: int) -> None:
    """Undo all registrations but the first `count`."""
    while len(REGISTRATIONS) > count:
        last = REGISTRATIONS.pop()
        last.table.pop(last.name, None)


def _owner_of(name: str, table: dict[str, Any]) -> str:
    same = sorted((each for each in REGISTRATIONS if each.name == name), key=lambda each: each.table is not table)
    return f"registered already, by {same[0].modules[0]}" if same else "built in"
