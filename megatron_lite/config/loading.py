"""Find config files and merge them, with the command line's overrides, into one `NeoXArgs`."""

import os
import re
from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

from megatron_lite.config.args import NeoXArgs
from megatron_lite.config.implied import with_implied_keys
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.config.reader import Setting, parse_settings, parse_value, read_text
from megatron_lite.config.stored import without_placeholders
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice

_SUFFIXES = ("", ".yml", ".yaml", ".json")

PathLike = str | os.PathLike[str]


def load_config(paths: PathLike | Iterable[PathLike], overrides: Mapping[str, Any] | None = None) -> NeoXArgs:
    """Merge config files, given as paths or as names of shipped ones. `overrides` may have dotted keys, and wins."""
    files = [find_config(path) for path in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    overrides = overrides or {}
    replaced = {canonical_key(key) for key in overrides}
    settings: dict[str, Setting] = {}
    texts: dict[str, str] = {}
    for position, file in enumerate(files, 1):
        text = read_text(file)
        texts[file.name if texts.get(file.name, text) == text else f"{position}-{file.name}"] = text
        for spelling, setting in parse_settings(text, str(file)):
            key = canonical_key(spelling)
            earlier = settings.setdefault(key, setting)
            if earlier is not setting and earlier.value != setting.value and key not in replaced:
                raise ConfigError(
                    f"'{key}' has one value in {earlier.origin} and another in {setting.origin}. "
                    f"Keep one of them, or decide with --set {key}=VALUE."
                )
    for key, value in overrides.items():
        _override(settings, key, value)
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


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # a wheel, a clone
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yml"))}


def find_config(name: PathLike) -> Path:
    name = os.path.expanduser(name)
    for suffix in _SUFFIXES:
        if os.path.exists(name + suffix) and not os.path.isdir(name + suffix):
            return Path(name + suffix)
    shipped = shipped_configs()
    if found := shipped.get(name.removesuffix(".yml").removesuffix(".yaml")):
        return found
    if os.path.isdir(name):
        raise ConfigError(f"{name} is a folder. Name the config files in it.")
    if re.match(r"[\w.-]+=", name):
        raise ConfigError(f"{name}: there is no such config file. To set a key, put --set before each KEY=VALUE.")
    nearest = get_close_matches(Path(name).stem, shipped, n=1)
    hint = f"Did you mean the shipped '{nearest[0]}'?" if nearest else f"The shipped ones: {', '.join(shipped)}."
    raise ConfigError(f"{name}: there is no such config file. {hint}")


def _override(settings: dict[str, Setting], dotted_key: str, value: Any) -> None:
    spelling, *inner_keys = dotted_key.split(".")
    key, origin = canonical_key(spelling), f"--set {dotted_key}"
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
