"""Derived files that every rank needs and only one should build.

Ranks do not talk to each other here. Whoever finds an entry missing takes its lock and builds it; the others wait for
the lock, however long that takes. The kernel frees the lock of a process that dies.
"""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from filelock import FileLock

from megatron_lite.data.fingerprints import digest_of
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import atomic_path, cache_folder, write_text_atomically
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.phases import current_phase, enter_phase

Entry = TypeVar("Entry")

_VERSION = 1  # part of every key: raise it when the content of any entry changes
_WORTH_REMEMBERING = 1 << 26  # bytes; smaller files are read again faster than a stale answer could be ruled out


ENTRY_NAME = re.compile(r"[a-z_]+-[0-9a-f]{32}")
"""How the files of an entry begin."""


def description_of(stem: Path) -> Path:
    return Path(f"{stem}.about")


class Cache:
    def __init__(self, chosen: str | None, beside: Path | None = None) -> None:
        """Entries go to the `chosen` folder; else beside the data; else to the user's cache folder."""
        near = [beside / ".megatron-lite"] if beside is not None else []
        self._folders = [Path(chosen)] if chosen is not None else [*near, cache_folder() / "data"]

    def fetch(
        self,
        kind: str,
        key: Any,
        load: Callable[[Path], Entry],
        build: Callable[[Path], None],
        doing: str,
        about: dict[str, str] | None = None,
    ) -> Entry:
        """`build` writes files, atomically, whose names begin with the path it is given; `load` reads them.

        `doing` and `about` are kept beside the entry, for `inspect`.
        """
        name = f"{kind}-{digest_of(_VERSION, key)}"
        for folder in self._folders:
            if (entry := _try(load, folder / name)) is not None:
                return entry
        stem = self._writable_folder() / name
        try:
            with long_phase(doing), FileLock(f"{stem}.lock"):
                if (entry := _try(load, stem)) is not None:
                    return entry
                for abandoned in stem.parent.glob(f".{name}*.partial"):
                    abandoned.unlink()
                build(stem)
                described = {"version": 1, "made_by": doing, "working_dir": os.getcwd()} | (about or {})
                write_text_atomically(description_of(stem), json.dumps(described))
                return load(stem)
        except OSError as error:
            raise DataError(
                f"{doing} in {stem.parent} failed: {error}. Set data_cache_dir to use another folder."
            ) from error

    def arrays(
        self, kind: str, key: Any, count: int, compute: Callable[[], Sequence[np.ndarray]], doing: str
    ) -> list[np.ndarray]:
        """The `count` arrays that `compute` gives, mapped from disk so that the ranks of a machine share them."""

        def load(stem: Path) -> list[np.ndarray]:
            return [np.asarray(np.load(f"{stem}.{n}.npy", mmap_mode="r")) for n in range(count)]

        def build(stem: Path) -> None:
            for n, array in enumerate(compute()):
                with atomic_path(Path(f"{stem}.{n}.npy")) as scratch, scratch.open("wb") as file:
                    np.save(file, array)

        return self.fetch(kind, key, load, build, doing)

    def about_files(self, files: Sequence[Path], compute: Callable[[], list[Any]], doing: str, *key: Any) -> list[Any]:
        """What `compute` finds by reading large files, remembered for as long as they are not touched."""
        if (versions := _versions_if_large(files)) is None:
            return compute()
        return self.fetch(
            "survey",
            [*versions, *key],
            lambda stem: json.loads(Path(f"{stem}.json").read_bytes()),
            lambda stem: write_text_atomically(Path(f"{stem}.json"), json.dumps(compute())),
            doing,
        )

    def arrays_about_files(
        self, files: Sequence[Path], count: int, compute: Callable[[], Sequence[np.ndarray]], doing: str, *key: Any
    ) -> Sequence[np.ndarray]:
        """The same for `count` arrays."""
        if (versions := _versions_if_large(files)) is None:
            return compute()
        return self.arrays("documents", [*versions, *key], count, compute, doing)

    def _writable_folder(self) -> Path:
        for folder in self._folders:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError:
                continue
            if os.access(folder, os.W_OK | os.X_OK):
                if folder != self._folders[0]:
                    notice(f"{self._folders[0]} cannot be written, so data caches go to {folder}")
                return folder
        raise DataError(
            f"Data caches cannot be written to {' or '.join(map(str, self._folders))}. "
            "Set data_cache_dir to a folder that you can write."
        )


def _versions_if_large(files: Sequence[Path]) -> list[Any] | None:
    stats = [file.stat() for file in files]
    if sum(stat.st_size for stat in stats) < _WORTH_REMEMBERING:
        return None
    return [[str(file.resolve()) for file in files], [(s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]]


def _try(load: Callable[[Path], Entry], stem: Path) -> Entry | None:
    try:
        return load(stem)
    except (OSError, ValueError, EOFError, DataError):  # absent or damaged: either way it is built anew
        return None


@contextmanager
def long_phase(doing: str) -> Iterator[None]:
    """Announce work that may rightly take hours, to the user and to the watchdog."""
    before = current_phase()
    say(f"{doing} ...")
    enter_phase(doing, bounded=False)
    try:
        yield
    finally:
        enter_phase(before.name, before.bounded)
