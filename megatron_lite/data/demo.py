"""The demo corpus: a few megabytes of real text that every Python installation has."""

import sysconfig
import zlib
from pathlib import Path

from megatron_lite.utils.errors import DataError

NAME = "the Python standard library's source"


def demo_files() -> list[Path]:
    folder = Path(sysconfig.get_path("stdlib"))
    files = sorted(file for file in folder.glob("*.py") if not file.name.startswith("_sysconfigdata"))
    if not files:
        raise DataError(f"The demo corpus is {NAME}, but {folder} holds none. Set data_path to a text file of yours.")
    return files


def demo_documents(files: list[Path]) -> list[str]:
    """Top-level definitions, in an order that mixes the modules, so that validation resembles training."""
    parts = {part.strip("\n") for file in files for part in file.read_text("utf-8", "replace").split("\n\n\n")}
    return sorted((f"{part}\n" for part in parts if part), key=lambda text: (zlib.crc32(text.encode()), text))
