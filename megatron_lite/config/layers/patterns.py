"""The grammar of `attention_config` and `ffn_config`: from names, entries and patterns to one entry per layer."""

from collections.abc import Collection
from difflib import get_close_matches
from typing import Any

from megatron_lite.config.layers.registry import FFN_TYPES, MIXER_TYPES
from megatron_lite.config.layers.shared import MAX_LAYERS
from megatron_lite.config.section import KeyProblem

Entry = str | dict[str, Any]
"""A type's name, or `{type: NAME, KEY: VALUE}` with keys for that layer alone."""

_NEOX_ONLY_TYPES = {"rwkv", "gmlp", "amlp", "local", "sparse_fixed", "sparse_variable", "bigbird", "bslongformer"}


def name_of(entry: Entry) -> str:
    return entry if isinstance(entry, str) else entry["type"]


def keys_of(entry: Entry) -> dict[str, Any]:
    return {} if isinstance(entry, str) else {key: value for key, value in entry.items() if key != "type"}


def entry_list(value: Any, layers: int, key: str, known: Collection[str]) -> list[Entry]:
    entries = _expand(value, layers)
    for name in dict.fromkeys(map(name_of, entries)):
        if name in _NEOX_ONLY_TYPES and name not in known:
            raise ValueError(
                f"'{name}' layers are not supported. The types here ({', '.join(known)}) give another model"
            )
        if name not in known:
            raise ValueError(_unknown_type(name, known))
    if len(entries) != layers:
        raise KeyProblem(
            f"it has {len(entries)} entries for {layers} layers; make them agree, or use `all` as the count",
            key,
            "num_layers",
        )
    return entries


def _unknown_type(name: str, known: Collection[str]) -> str:
    if name in MIXER_TYPES:
        return f"'{name}' is a mixer; name it in attention_config"
    if name in FFN_TYPES:
        return f"'{name}' is an FFN; name it in ffn_config"
    nearest = get_close_matches(name, known, n=1)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"The types are {', '.join(known)}."
    return f"there is no type '{name}'. {hint} For one of your own, add --plugin"


def _expand(value: Any, layers: int) -> list[Entry]:
    if _is_entry(value):
        return [_entry(value)] * layers
    if isinstance(value, list | tuple) and all(map(_is_entry, value)):
        return [_entry(each) for each in value]
    entries: list[Entry] = []
    for pair in value if isinstance(value, list | tuple) else [None]:
        match pair:
            case [[*pattern], repeats] if pattern and all(map(_is_entry, pattern)):
                pattern = [_entry(each) for each in pattern]
            case _:
                raise ValueError("write one name per layer, or [pattern, repeats] pairs such as [[[NAME], 24]]")
        if str(repeats).lower() == "all":
            if layers % len(pattern) or len(value) > 1:
                raise ValueError(f"a pattern for `all` layers must stand alone, and its length must divide {layers}")
            return pattern * (layers // len(pattern))
        if not str(repeats).isdecimal() or len(entries) + int(repeats) * len(pattern) > MAX_LAYERS:
            raise ValueError(f"the repeats must be `all` or a count that gives {layers} layers, not {repeats}")
        entries += pattern * int(repeats)
    return entries


def _is_entry(value: Any) -> bool:
    return isinstance(value, str | dict)


def _entry(written: Entry) -> Entry:
    if isinstance(written, str):
        return written.lower()
    if not isinstance(name := written.get("type"), str):
        raise ValueError("an entry with keys needs the type's name too, as in {type: NAME, KEY: VALUE}")
    keys = {key.replace("-", "_"): value for key, value in keys_of(written).items()}
    return {"type": name.lower(), **keys} if keys else name.lower()
