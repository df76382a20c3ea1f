"""Find a config file by its path, or by the name of a shipped one."""

import os
import re
from difflib import get_close_matches
from pathlib import Path

from megatron_lite.utils.errors import ConfigError

_SUFFIXES = ("", ".yml", ".yaml", ".json")

PathLike = str | os.PathLike[str]


def shipped_configs() -> dict[str, Path]:
    package = Path(__file__).resolve().parents[1]
    folder = package / "configs" if (package / "configs").is_dir() else package.parent / "configs"  # a wheel, a clone
    return {path.relative_to(folder).with_suffix("").as_posix(): path for path in sorted(folder.rglob("*.yml"))}


def find_config(name: PathLike, extended_by: Path | None = None) -> Path:
    """A name in `extends` is relative to that file, and never means the file itself: `demo.yml` may extend `demo`."""
    name = os.path.expanduser(name)
    path = os.path.join(extended_by.parent, name) if extended_by else name
    files = [Path(each) for end in _SUFFIXES if os.path.exists(each := path + end) and not os.path.isdir(each)]
    if files and not (extended_by and files[0].samefile(extended_by)):
        return files[0]
    shipped = shipped_configs()
    if found := shipped.get(name.removesuffix(".yml").removesuffix(".yaml")) or next(iter(files), None):
        return found
    if os.path.isdir(path):
        raise ConfigError(f"{path} is a folder. Name the config files in it.")
    if re.match(r"[\w.-]+=", name):
        raise ConfigError(f"{path}: there is no such config file. To set a key, put --set before each KEY=VALUE.")
    nearest = get_close_matches(Path(name).stem, shipped, n=1)
    hint = f"Did you mean the shipped '{nearest[0]}'?" if nearest else f"The shipped ones: {', '.join(shipped)}."
    raise ConfigError(f"{path}: there is no such config file. {hint}")
