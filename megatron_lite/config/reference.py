"""Print the key reference, `docs/keys.md`, from the config classes."""

import json
import sys
from collections.abc import Iterator
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_lite.config.args import SECTIONS
from megatron_lite.config.neox_keys import HINTS, MIRRORS, UNSUPPORTED, UNSUPPORTED_FAMILIES
from megatron_lite.config.section import Section, inner_section

INTRODUCTION = """\
# Key reference

Generated from the config classes by `make keys`. A dotted name is a key inside a block. An empty default means that
the key is not set.
"""


def key_reference() -> str:
    parts = [INTRODUCTION]
    rows: list[tuple[str, ...]]
    for name, section in SECTIONS.items():
        rows = [(f"`{key}`", _default(field), _meaning(field)) for key, field in all_fields(section)]
        parts.append(_table(name.capitalize(), "", ("Key", "Default", "Meaning"), rows))

    rows = [(f"`{key}`", reason) for key, reason in HINTS.items()]
    text = "These GPT-NeoX keys cannot change a result. They are accepted, and listed at start-up."
    parts.append(_table("Hints", text, ("Key", "Why it changes nothing"), rows))

    rows = [(f"`{key}`", f"`{real}`") for key, real in MIRRORS.items()]
    text = "GPT-NeoX ignores these in favour of another key. They are accepted only where the two agree."
    parts.append(_table("Copies of other keys", text, ("Key", "Set instead"), rows))

    rows = [(f"`{key}`", feature) for key, (feature, _) in UNSUPPORTED.items()]
    rows += [(f"`{prefix}*`", feature) for prefix, feature in UNSUPPORTED_FAMILIES.items()]
    text = "These are refused by name, unless their value leaves the feature off."
    parts.append(_table("Not supported", text, ("Key", "Feature"), rows))
    return "\n".join(parts)


def all_fields(section: type[Section], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    seen = set()
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if (inner := inner_section(field)) and inner not in seen:  # bf16 takes the keys of fp16
            seen.add(inner)
            yield from all_fields(inner, f"{prefix}{name}.")


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    default = field.get_default(call_default_factory=True)
    return (
        "" if default in (None, (), {}) or isinstance(default, Section) else f"`{json.dumps(default)}`".replace('"', "")
    )


def _meaning(field: FieldInfo) -> str:
    text = " ".join((field.description or "As above.").split())
    choices = [f"`{choice}`" for choice in _choices(field.annotation)]
    return text if all(choice in text for choice in choices) else f"{text} One of {', '.join(choices)}."


def _choices(annotation: object) -> list[str]:
    if get_origin(annotation) is Literal:
        return [each for each in get_args(annotation) if isinstance(each, str)]
    return [choice for member in get_args(annotation) for choice in _choices(member)]


def _table(title: str, text: str, header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join([f"## {title}\n", *[text + "\n"] * bool(text), *lines]) + "\n"


if __name__ == "__main__":
    sys.stdout.write(key_reference())
