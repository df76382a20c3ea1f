"""A config as it is stored or sent: without comments or credentials, and so that it still loads."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from megatron_lite.config.adaptation import AdaptationConfig
from megatron_lite.config.args import PLUGIN_SECTIONS, setting_keys
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.config.reader import Setting, parse_settings
from megatron_lite.utils.notices import notice
from megatron_lite.utils.redaction import HIDDEN, redact_data

_COMMAND_LINES = ("launcher_args", "eval_sbatch_options")
_FREE_FORM = ("deepspeed_extra_args", "s3_options")  # the names inside these are other programs'
_OPTION = re.compile(r"(--[A-Za-z][\w-]*(?=$|[=\s])|-[A-Za-z])(.*)", re.DOTALL)


def storable_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """Of `env` and of command lines only the names are kept, since no rule can tell which values are secret."""
    return {key: _storable(canonical_key(key), value) for key, value in config.items()}


def storable_texts(texts: Mapping[str, str]) -> dict[str, str]:
    """Each config file, written anew from its keys."""
    stored = {}
    for name, text in texts.items():
        keys = storable_config({key: setting.value for key, setting in parse_settings(text, name)})
        if name.endswith(".json"):
            stored[name] = json.dumps(keys, indent=2, ensure_ascii=False) + "\n"
        else:
            stored[name] = dump_yaml(keys)
    return stored


def dump_yaml(keys: Mapping[str, Any]) -> str:
    return yaml.dump(keys, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 20)


def stored_file_name(number: int, name: str) -> str:
    """In a checkpoint. Numbered, because two configs may share a base name, and a name may not suit a file."""
    base_name = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[-100:]
    return f"{number}-{base_name}"


def without_placeholders(settings: Mapping[str, Setting]) -> dict[str, Setting]:
    """For loading a stored config: what was hidden in it is left out, and never passed on as a value."""
    usable = dict(settings)
    for key, (value, origin) in settings.items():
        if not _has_placeholder(value):
            continue
        if key in _COMMAND_LINES:
            usable[key], outcome = Setting(None, origin), "so the key is left out. Give it again to use it"
        elif isinstance(value, dict):
            usable[key] = Setting(_known_entries(value), origin)
            names = ", ".join(str(name) for name, each in value.items() if _has_placeholder(each))
            outcome = f"so those of {names} are left out. Give them again{', or export them' * (key == 'env')}"
        else:
            outcome = f"and {HIDDEN} stands in their place. Give them again before the key is used"
        notice(f"{key} ({origin}): values were hidden when this config was stored, {outcome}")
    return usable


def _storable(key: str, value: Any) -> Any:
    if key in ModelConfig.model_fields or key in AdaptationConfig.model_fields:
        return value  # the model is rebuilt from these, and none is free text
    if key == "env" and isinstance(value, dict):
        return dict.fromkeys(value, HIDDEN)
    if key in _COMMAND_LINES and value is not None:
        return [_option_name(str(word)) for word in (value if isinstance(value, list | tuple) else [value])]
    if isinstance(value, str) and any(key in each.model_fields for each in PLUGIN_SECTIONS.values()):
        return redact_data({key: value}, by_name=True)[key]  # such as a callback's webhook
    return redact_data(value, by_name=key in _FREE_FORM or key not in setting_keys())


def _option_name(word: str) -> str:
    if (option := _OPTION.fullmatch(word)) is None:
        return HIDDEN
    name, value = option.groups()
    return name + ("" if not value else f"={HIDDEN}" if name.startswith("--") else HIDDEN)


def _has_placeholder(value: Any) -> bool:
    if isinstance(value, dict | list | tuple):
        return any(map(_has_placeholder, value.values() if isinstance(value, dict) else value))
    return isinstance(value, str) and HIDDEN in value


def _known_entries(block: dict[str, Any]) -> dict[str, Any]:
    inner = {name: _known_entries(value) if isinstance(value, dict) else value for name, value in block.items()}
    return {name: value for name, value in inner.items() if not _has_placeholder(value)}


class _Dumper(yaml.SafeDumper):
    """It quotes a string such as 6e-4, which our reader would take for a number."""


_Dumper.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9._]+[eE][-+]?[0-9]+$"), None)
