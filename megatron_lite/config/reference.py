"""Print the key reference, `docs/keys.md`, from the config classes."""

import json
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal, get_args, get_origin

from pydantic.fields import FieldInfo

from megatron_lite.config.args import SECTIONS
from megatron_lite.config.conditions import OnlyIf
from megatron_lite.config.deepspeed_args import NO_EFFECT, OWN_KEYS, REFUSED, PassedOn
from megatron_lite.config.layers.registry import fields_of, sublayer_types, types_that_read
from megatron_lite.config.neox_keys import HINTS, MIRRORS, UNSUPPORTED, UNSUPPORTED_FAMILIES
from megatron_lite.config.older_keys import DEEPSPEED_KEYS, OLDER
from megatron_lite.config.optimizers import MuonParams
from megatron_lite.config.section import Section, inner_section

INTRODUCTION = """\
# Key reference

Generated from the config classes by `make keys`. A dotted name is a key inside a block. An empty default means that
the key is not set. Any file may also have [`extends`](experiments.md#variants-with-extends), which names the files
that it overrides.
"""


def key_reference() -> str:
    parts = [INTRODUCTION]
    rows: list[tuple[str, ...]]
    for name, section in SECTIONS.items():
        parts.append(_key_table(name.capitalize(), section.model_fields))
        if name == "model":
            parts += [_key_table(title, fields) for title, fields in _layer_keys(section).items()]
        if name == "optimization":
            own = {key: field for key, field in MuonParams.model_fields.items() if key not in ("lr", "betas", "eps")}
            parts.append(_key_table("Muon", {f"optimizer.params.{key}": field for key, field in own.items()}))

    rows = _grouped(HINTS)
    text = "These GPT-NeoX keys cannot change a result. They are accepted, and listed at start-up."
    parts.append(_table("Hints", text, ("Key", "Why it changes nothing"), rows))

    rows = [(f"`{key}`", f"`{real}`") for key, (real, _) in MIRRORS.items()]
    text = "GPT-NeoX ignores these in favour of another key. They must agree with it, or have their default there."
    parts.append(_table("Copies of other keys", text, ("Key", "Set instead"), rows))

    text = "Earlier releases of GPT-NeoX and DeepSpeed had these. A notice says how each is read."
    parts.append(_table("Older keys", text, ("Key", "Read as"), _grouped(OLDER)))

    families = {f"{prefix}*": each for prefix, each in UNSUPPORTED_FAMILIES.items()}
    rows = _grouped({key: each.feature for key, each in (UNSUPPORTED | families).items()})
    text = "These are refused by name, unless their value leaves the feature off."
    parts.append(_table("Not supported", text, ("Key", "Feature"), rows))

    rows = _grouped(
        dict.fromkeys(PassedOn.model_fields, "Passed on")
        | dict.fromkeys(OWN_KEYS, "Read as the config's own key")
        | {key: f"No effect: {reason}" for key, reason in NO_EFFECT.items()}
        | dict.fromkeys(REFUSED, "Refused, unless the value leaves it off")
    )
    outside = ", ".join(f"`{key}`" for key in DEEPSPEED_KEYS)
    text = f"The entries of `deepspeed_extra_args`. {outside} may also stand at the top level."
    parts.append(_table("DeepSpeed's keys", text, ("Key", "Outcome"), rows))
    return "\n".join(parts)


def _grouped(remarks: Mapping[str, str]) -> list[tuple[str, ...]]:
    """A row for each remark, with all of its keys."""
    return [
        (", ".join(f"`{key}`" for key in remarks if remarks[key] == remark), remark)
        for remark in dict.fromkeys(remarks.values())
    ]


def _layer_keys(model: type[Section]) -> dict[str, dict[str, FieldInfo]]:
    """Grouped by the types that read them."""
    groups: dict[str, dict[str, FieldInfo]] = defaultdict(dict)
    for key, field in fields_of(config for _, config in sublayer_types()).items():
        if key not in model.model_fields:
            groups[f"Layers: {', '.join(f'`{name}`' for name in types_that_read(key))}"][key] = field
    return groups


def _key_table(title: str, fields: Mapping[str, FieldInfo]) -> str:
    rows = [(f"`{key}`", _default(field), _meaning(field), _inert_when(field)) for key, field in all_fields(fields)]
    return _table(title, "", ("Key", "Default", "Meaning", "No effect if"), list(rows))


def all_fields(fields: Mapping[str, FieldInfo], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    seen = set()
    for name, field in fields.items():
        yield prefix + name, field
        if (inner := inner_section(field)) and inner not in seen:  # bf16 takes the keys of fp16
            seen.add(inner)
            yield from all_fields(inner.model_fields, f"{prefix}{name}.")


def _inert_when(field: FieldInfo) -> str:
    return "; ".join(each.otherwise for each in field.metadata if isinstance(each, OnlyIf) and not each.refuse)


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
