"""Merge config files, with the command line's overrides, into one `NeoXArgs`."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from megatron_lite.config.args import NeoXArgs
from megatron_lite.config.checkpoint_config import with_places_of_the_run
from megatron_lite.config.finding import PathLike, find_config
from megatron_lite.config.implied import with_implied_keys
from megatron_lite.config.merging import EXTENDS, merge_files
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.config.reader import Setting, parse_value
from megatron_lite.config.stored import without_placeholders
from megatron_lite.plugins.loading import load_installed
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice


def load_config(paths: PathLike | Iterable[PathLike], overrides: Mapping[str, Any] | None = None) -> NeoXArgs:
    """Merge config files, given as paths or as names of shipped ones. `overrides` may have dotted keys, and wins."""
    paths = [paths] if isinstance(paths, str | os.PathLike) else paths
    return load_variant(paths, None, {key: Setting(value, f"--set {key}") for key, value in (overrides or {}).items()})


def load_variant(paths: Iterable[PathLike], variant: PathLike | None, overrides: Mapping[str, Setting]) -> NeoXArgs:
    """`variant` overrides the files in `paths`, and `overrides` all of them."""
    load_installed()
    files = [find_config(path) for path in paths]
    replaced = {canonical_key(key) for key in overrides}
    settings, texts = merge_files(files, None if variant is None else find_config(variant), replaced)
    for key, setting in overrides.items():
        _override(settings, key, setting)
    settings = with_places_of_the_run(settings)
    if "log_dir" not in settings or settings["log_dir"].value in (None, "None"):
        settings["log_dir"] = Setting(f"logs/{files[0].stem if files else 'run'}", "the default")
    for key, (value, origin) in settings.items():
        if isinstance(value, str) and re.match(r"\$\{?[A-Za-z_]\w*\}?(/|$)", value):
            notice(f"{key} ({origin}) is taken as it is written, {value}: variables in a config are not expanded")
    return NeoXArgs(with_implied_keys(without_placeholders(settings)), texts)


def parse_override(assignment: str) -> tuple[str, Any]:
    key, equals, text = assignment.partition("=")
    if not equals or not key.strip():
        raise ConfigError(f"--set {assignment}: write it as key=value, for example --set train_iters=100.")
    return key.strip(), parse_value(text, f"--set {key}")


def _override(settings: dict[str, Setting], dotted_key: str, override: Setting) -> None:
    spelling, *inner_keys = dotted_key.split(".")
    key, (value, origin) = canonical_key(spelling), override
    if key == EXTENDS:
        raise ConfigError(f"{origin}: `{EXTENDS}` belongs in a config file. Write it there.")
    earlier = settings.get(key) if inner_keys else None
    if earlier is not None:
        origin = f"{earlier.origin} and {origin}"
    settings[key] = Setting(_replaced(earlier and earlier.value, inner_keys, value, origin), origin)


def _replaced(current: Any, keys: list[str], value: Any, origin: str) -> Any:
    if not keys:
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(current, dict | None):
        raise ConfigError(f"{origin}: '{keys[0]}' cannot be set inside a value that has no keys. Set the whole value.")
    current = current or {}
    return current | {keys[0]: _replaced(current.get(keys[0]), keys[1:], value, origin)}
