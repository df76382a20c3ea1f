"""A checkpoint's `config.yml`: the keys that ran, in one file that goes on with the run from wherever it lies.

It names no place that moves with the checkpoint. Its `saved_checkpoint` entry has the reader work those out.
"""

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from megatron_lite.config.args import NeoXArgs, setting_keys
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.reader import Setting
from megatron_lite.config.stored import dump_yaml, storable_config
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice

CONFIG_FILE = "config.yml"
MARKER = "saved_checkpoint"

_OF_ONE_LAUNCH = (
    *("load", "save", "log_dir", "iteration", "finetune", "reinitialize"),
    *("no_load_optim", "override_lr_scheduler", "allow_data_change"),
)
_OTHER_PATHS = ("valid_sets", "data_cache_dir", "tensorboard_dir")
_HEADER = """\
# What ran, overrides included. `megatron-lite train` on this file goes on from this step, wherever the folder is.
# To change keys, use --set, or name this file under `extends` in another. For a branch, set `save`.
"""


class Marker(BaseModel):
    version: Literal[1] = 1
    tokenizer: str = "tokenizer"
    """The folder of the tokenizer's files, relative to the config."""
    step: int | None = None
    """None for weights without a run, of which the config has only the model and the tokenizer."""
    log_dir: str | None = None
    working_dir: str | None = None
    """Where the run's relative paths began."""
    folder: str | None = None
    """Where the config lies now. It is never stored."""


def keys_that_ran(args: NeoXArgs) -> dict[str, Any]:
    """Those that were set, without credentials, and without those that only say how the run was started."""
    kept = setting_keys() - {*_OF_ONE_LAUNCH, *TokenizerConfig.model_fields}
    keys = {key: value for key, (value, _) in json.loads(args.to_json())["settings"].items() if key in kept}
    marker = {"log_dir": args.logging.log_dir, "working_dir": os.getcwd()}
    return {MARKER: marker} | storable_config({key: value for key, value in keys.items() if value is not None})


def config_text(keys: dict[str, Any], step: int, tokenizer: dict[str, Any] | None) -> str:
    """`keys` are those of `keys_that_ran`, and `tokenizer` has the keys of the checkpoint's own copy."""
    marker = Marker(step=step, **keys[MARKER]).model_dump(exclude_none=True)
    return _HEADER + dump_yaml(keys | {MARKER: marker} | (tokenizer or {}))


def located(entries: dict[str, Setting], path: Path) -> dict[str, Setting]:
    """The entries of the checkpoint's config at `path`, with paths that are right from here."""
    value, origin = entries[MARKER]
    try:
        marker = Marker.model_validate(value)
    except ValidationError:
        raise ConfigError(f"{MARKER} ({origin}) cannot be read. Restore it, or upgrade megatron-lite.") from None
    folder = path.resolve().parent
    if marker.step is not None and not (folder / "manifest.json").exists():
        raise ConfigError(
            f"{path} is a checkpoint's config, and works only in that checkpoint's folder. In place of a copy, write a "
            f"file with `extends: CHECKPOINT/{CONFIG_FILE}` and the keys that differ."
        )
    began = Path(marker.working_dir or "")
    has_moved = began.is_dir() and not began.samefile(".")  # if it is gone, the data may have moved along with us
    changed = {MARKER: Setting(marker.model_dump() | {"folder": os.fspath(folder)}, origin)}
    for key, (value, origin) in entries.items():
        if key == "vocab_file" and (file := folder / marker.tokenizer / Path(str(value)).name).is_file():
            changed[key] = Setting(os.fspath(file), origin)
        elif has_moved and (key.endswith(("_path", "_paths")) or key in _OTHER_PATHS):
            changed[key] = Setting(_under(began, value), origin)
    return entries | changed


def with_places_of_the_run(settings: dict[str, Setting]) -> dict[str, Setting]:
    """`load`, `save` and `log_dir` from the marker, unless a file or an override sets them."""
    settings = dict(settings)
    if (setting := settings.pop(MARKER, None)) is None:
        return settings
    if not isinstance(setting.value, dict) or "folder" not in setting.value:
        raise ConfigError(f"{MARKER} ({setting.origin}) belongs to a checkpoint's {CONFIG_FILE}. Leave it as it is.")
    marker = Marker.model_validate(setting.value)
    if marker.step is None or marker.folder is None or marker.log_dir is None:
        return settings
    # As a default, it takes the run's own logs on, while a branch gets a folder beside them.
    log_dir = Path(marker.working_dir or "", marker.log_dir)
    settings.setdefault(
        "log_dir", Setting(os.fspath(log_dir if log_dir.is_dir() else Path("logs", log_dir.name)), "the default")
    )
    if "load" not in settings:
        settings["load"] = Setting(marker.folder, setting.origin)
        if "save" not in settings:
            settings["save"] = Setting(os.fspath(_save_folder(Path(marker.folder), marker.step)), setting.origin)
    return settings


def _save_folder(folder: Path, step: int) -> Path:
    """The one that the checkpoint lies in, if going on there supersedes no step. Else a new one beside it."""
    try:
        newest = folder.with_name((folder.parent / "latest").read_text().strip())
    except (OSError, ValueError):  # the folder was taken out of its save folder
        return folder.with_name(f"{folder.name}-continued")
    if newest == folder or not newest.exists():
        return folder.parent
    with suppress(OSError, ValueError, LookupError, TypeError):
        if json.loads((newest / "manifest.json").read_bytes())["origin"]["step"] == step:
            return folder.parent  # this very launch saved the later steps, and is now restarted
    branch = folder.parent.with_name(f"{folder.parent.name}-from-{step}")
    notice(f"{folder.parent} has steps after {step:,}, so going on from it is a branch, saved in {branch}")
    return branch


def _under(folder: Path, paths: Any) -> Any:
    if isinstance(paths, list):
        return [_under(folder, each) for each in paths]
    if isinstance(paths, dict):
        return {name: _under(folder, each) for name, each in paths.items()}
    is_local = isinstance(paths, str) and "://" not in paths and not paths.startswith("~")
    return os.path.join(folder, paths) if is_local else paths
