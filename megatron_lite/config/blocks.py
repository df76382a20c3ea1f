"""The names of block types, and how `attention_config` lists them."""

from difflib import get_close_matches
from typing import Any

from megatron_lite.config.section import KeyProblem

ATTENTION_TYPES = {"global", "flash", "mla"}
BLOCK_TYPE_NAMES = {*ATTENTION_TYPES, "mamba", "mamba2"}
"""Grows when a block type is registered."""

MAX_LAYERS = 10_000

_NEOX_ONLY_TYPES = {"rwkv", "gmlp", "amlp", "local", "sparse_fixed", "sparse_variable", "bigbird", "bslongformer"}


def block_list(value: Any, layers: int) -> list[str]:
    """The type of each block."""
    names = _expand(value, layers) if value != () else ["global"] * layers
    for name in dict.fromkeys(names):
        if name in _NEOX_ONLY_TYPES:
            others = ", ".join(sorted(BLOCK_TYPE_NAMES))
            raise ValueError(f"'{name}' blocks are not supported. The types here ({others}) give another model")
        if name not in BLOCK_TYPE_NAMES:
            nearest = get_close_matches(name, BLOCK_TYPE_NAMES, n=1) or sorted(BLOCK_TYPE_NAMES)
            raise ValueError(f"there is no block type '{name}'; did you mean {' or '.join(nearest)}?")
    if len(names) != layers:
        raise KeyProblem(
            f"it names {len(names)} blocks for {layers} layers; make them agree, or use `all` as the count",
            "attention_config",
            "num_layers",
        )
    return names


def _expand(entries: Any, layers: int) -> list[str]:
    if isinstance(entries, list | tuple) and all(isinstance(entry, str) for entry in entries):
        return [entry.lower() for entry in entries]
    names: list[str] = []
    for entry in entries if isinstance(entries, list | tuple) else [None]:
        match entry:
            case [[*pattern], repeats] if pattern and all(isinstance(name, str) for name in pattern):
                pattern = [name.lower() for name in pattern]
            case _:
                raise ValueError("write one name per layer, or [pattern, repeats] pairs such as [[[mamba], 24]]")
        if str(repeats).lower() == "all":
            if layers % len(pattern) or len(entries) > 1:
                raise ValueError(f"a pattern for `all` layers must stand alone, and its length must divide {layers}")
            return pattern * (layers // len(pattern))
        if not str(repeats).isdecimal() or len(names) + int(repeats) * len(pattern) > MAX_LAYERS:
            raise ValueError(f"the repeats must be `all` or a count that gives {layers} layers, not {repeats}")
        names += pattern * int(repeats)
    return names
