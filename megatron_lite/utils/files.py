"""File operations that a crash cannot leave half done."""

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path


def cache_folder() -> Path:
    """Where derived files go when they have no better place. Everything in it can be rebuilt."""
    if chosen := os.environ.get("MEGATRON_LITE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "megatron-lite"


def flush_to_disk(path: Path) -> None:
    """Make a file's bytes, or a folder's entries, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it replaces `path` only if the block ends without error."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        yield scratch
        flush_to_disk(scratch)
        scratch.replace(path)
        flush_to_disk(path.parent)
    finally:
        scratch.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    with atomic_path(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def unused_path(path: Path) -> Path:
    """`a.json`, or if that exists `a.2.json`, `a.3.json` and so on."""
    stem, dot, ending = path.name.partition(".")
    numbered = (path.with_name(f"{stem}.{number}{dot}{ending}") for number in count(2))
    return next(each for each in chain([path], numbered) if not os.path.lexists(each))
