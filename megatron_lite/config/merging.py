"""Merge config files. A file overrides those that it `extends`; any other two files must agree."""

import json
from collections.abc import Container, Iterable
from functools import reduce
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.config.checkpoint_config import MARKER, located
from megatron_lite.config.finding import find_config
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.config.reader import Setting, parse_settings, read_text
from megatron_lite.config.stored import stored_file_name
from megatron_lite.utils.errors import ConfigError

EXTENDS = "extends"
MAX_CHAIN_LENGTH = 50

Chain = list[Setting]
"""The settings of one key, each overriding those before it."""
Chains = dict[str, list[Chain]]
"""By key. A key has several chains if files set it that do not extend each other."""


class _File(NamedTuple):
    chains: Chains
    stored_name: str


def merge_files(
    files: Iterable[Path], variant: Path | None = None, overridden: Container[str] = ()
) -> tuple[dict[str, Setting], dict[str, str]]:
    """The settings, and the text of each file by its name. `variant` overrides all of `files`."""
    reader = _Reader()
    read = [reader.read(file) for file in files]
    chains = _side_by_side(each.chains for each in read)
    if variant is not None:
        chains = _overriding(chains, reader.read(variant, also_extends=read).chains)
    settings = {}
    for key, alternatives in chains.items():
        settings[key], *others = (reduce(_merge_settings, chain) for chain in alternatives)
        if key not in overridden and (rival := next((s for s in others if s.value != settings[key].value), None)):
            raise ConfigError(
                f"'{key}' has one value in {settings[key].origin} and another in {rival.origin}. Keep one of them, "
                f"decide with --set {key}=VALUE, or let the file that should win name the other under `{EXTENDS}`."
            )
    return settings, reader.texts


class _Reader:
    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self._files: dict[Path, _File] = {}

    def read(self, path: Path, trail: tuple[Path, ...] = (), also_extends: Iterable[_File] = ()) -> _File:
        """`trail` holds the files whose `extends` led here."""
        if known := self._files.get(path.resolve()):
            return known
        text = read_text(path)
        entries = parse_settings(text, str(path))
        if MARKER in dict(entries):
            entries = list(located(dict(entries), path).items())
            text = json.dumps({key: setting.value for key, setting in entries if key != MARKER}, indent=1)
        extends = dict(entries).get(EXTENDS)
        bases = [self.read(base, (*trail, path)) for base in _find_bases(extends, (*trail, path))] if extends else []
        own = _side_by_side({canonical_key(key): [[setting]]} for key, setting in entries if key != EXTENDS)
        if stored_bases := list(dict.fromkeys(each.stored_name for each in (*also_extends, *bases))):
            # So that a checkpoint's copies of these files extend each other, wherever the originals have gone.
            keys = {key: setting.value for key, setting in entries if key != EXTENDS}
            text = json.dumps({EXTENDS: stored_bases} | keys, indent=1)
        name = path.name if self.texts.get(path.name, text) == text else f"{len(self.texts) + 1}-{path.name}"
        self.texts[name] = text
        chains = _overriding(_side_by_side(each.chains for each in bases), own)
        file = self._files[path.resolve()] = _File(chains, stored_file_name(list(self.texts).index(name) + 1, name))
        return file


def _find_bases(extends: Setting, trail: tuple[Path, ...]) -> list[Path]:
    value, where = extends.value, f"{EXTENDS} ({extends.origin})"
    names = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(name, str) and name.strip() for name in names):
        raise ConfigError(f"{where}: give a file or a list of files, as in `{EXTENDS}: base.yml`.")
    if names and len(trail) >= MAX_CHAIN_LENGTH:
        raise ConfigError(f"{where}: a chain may have at most {MAX_CHAIN_LENGTH} files. Merge some of them.")
    try:
        bases = [find_config(name, extended_by=trail[-1]) for name in names]
    except ConfigError as error:
        raise ConfigError(f"{where} is relative to that file. {error}") from None
    for base in bases:
        if any(map(base.samefile, trail)):
            raise ConfigError(f"{where}: this is a cycle, {' -> '.join(map(str, (*trail, base)))}. Remove one link.")
    return bases


def _side_by_side(files: Iterable[Chains]) -> Chains:
    merged: Chains = {}
    for file in files:
        for key, chains in file.items():
            merged[key] = _without_overridden([*merged.get(key, []), *chains])
    return merged


def _overriding(bases: Chains, file: Chains) -> Chains:
    return bases | {
        key: _without_overridden(
            base + [each for each in chain if each not in base] for base in bases.get(key, [[]]) for chain in chains
        )
        for key, chains in file.items()
    }


def _without_overridden(chains: Iterable[Chain]) -> list[Chain]:
    """Where two files extend one base and only one of them changes a key, the other's chain is a part of its chain."""
    kept: list[Chain] = []
    for chain in chains:
        if not any(all(each in other for each in chain) for other in kept):
            kept = [*(other for other in kept if not all(each in chain for each in other)), chain]
    return kept


def _merge_settings(base: Setting, override: Setting) -> Setting:
    value = _merge_values(base.value, override.value)
    return Setting(value, override.origin if value == override.value else f"{base.origin} and {override.origin}")


def _merge_values(base: Any, override: Any) -> Any:
    """Blocks merge key by key, and there null removes a key. Anything else, such as a list, is replaced whole."""
    if isinstance(override, dict) and base is not None:
        base = _as_block(base)
    elif isinstance(base, dict) and (short_form := _as_block(override)).keys() & base.keys() and override is not False:
        override = short_form
    else:
        return override
    merged = base | {key: _merge_values(base.get(key), value) for key, value in override.items()}
    return {key: value for key, value in merged.items() if value is not None or key not in override}


def _as_block(value: Any) -> dict[str, Any]:
    """`fp16: true` and `optimizer: adam` name a block by its main key."""
    if isinstance(value, dict):
        return value
    return {"enabled": True} if value is True else {"type": value} if isinstance(value, str) and value != "None" else {}
