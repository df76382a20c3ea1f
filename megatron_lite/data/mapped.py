"""Memory-mapped files that are checked before each read.

A map shows whatever is written to its file later, and a read past a truncated file's end kills the process with SIGBUS.
"""

import mmap
import os
import resource
import threading
import weakref
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

_SOFT_LIMIT = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
_MOST_OPEN = min(_SOFT_LIMIT // 4, 8192) if _SOFT_LIMIT > 0 else 8192  # each takes two descriptors
_open_files: deque["weakref.ref[MappedFile]"] = deque()
_lock = threading.Lock()


class MappedFile:
    """Opened on demand, so that a dataset may have more shards than a process may have open files."""

    def __init__(self, path: Path) -> None:
        self.path, self._absolute = path, path.absolute()
        self._stat = path.stat()
        self.size = self._stat.st_size
        self._handle: _Handle | None = None
        self._content: tuple[str, int, int] | None = None

    def array(self, dtype: np.dtype, offset: int, count: int) -> np.ndarray:
        """`count` values from byte `offset` on. Use them at once, or call `check` before each use."""
        return np.frombuffer(self._checked().map, dtype, count, offset)

    def check(self) -> None:
        self._checked()

    def check_name(self) -> None:
        """Also say if the path now leads elsewhere. The run still has the old file, but a resume will not."""
        handle = self._handle
        try:
            if _version(self._absolute.stat()) == _version(self._stat):
                return
        except OSError:
            pass
        self.check()
        if handle is not None and not _is_named(handle.descriptor, self._absolute):
            notice(f"{self.path} was replaced or removed. This run goes on with the old file; a resume needs its data")

    def sample(self, blocks: int, block_bytes: int, offset: int = 0) -> Iterator[bytes]:
        """The bytes from `offset` on: all of them, or `blocks` evenly spaced blocks."""
        return self._sample(self._checked(), blocks, block_bytes, offset)

    def digest(self, blocks: int, block_bytes: int) -> str:
        return self._digest(self._checked(), blocks, block_bytes)

    def expect(self, digest: str, blocks: int, block_bytes: int) -> None:
        """With its digest known, a file that is only touched, as people do against a purge of scratch, stays usable."""
        self._content = digest, blocks, block_bytes

    def _sample(self, handle: "_Handle", blocks: int, block_bytes: int, offset: int) -> Iterator[bytes]:
        last = (self.size - offset - 1) // block_bytes
        for block in sorted({n * last // (blocks - 1) for n in range(blocks) if last >= 0}):
            yield os.pread(handle.descriptor, block_bytes, offset + block * block_bytes)

    def _digest(self, handle: "_Handle", blocks: int, block_bytes: int) -> str:
        digest = xxhash.xxh3_128()
        for block in self._sample(handle, blocks, block_bytes, 0):
            digest.update(block)
        return digest.hexdigest()

    def _checked(self) -> "_Handle":
        try:
            handle = self._handle or self._open()
            now = os.fstat(handle.descriptor)
            if _version(now) != _version(self._stat):
                self._accept(handle, now)
        except OSError as error:
            raise DataError(f"Cannot read {self.path}: {error.strerror}. Restore it, and start again.") from error
        return handle

    def _accept(self, handle: "_Handle", now: os.stat_result) -> None:
        if now.st_size != self.size:
            change = f"it had {self.size:,} bytes and has {now.st_size:,}"
        elif self._content is None or self._digest(handle, *self._content[1:]) != self._content[0]:
            change = "it was overwritten"
        else:
            if now.st_mtime_ns != self._stat.st_mtime_ns:
                notice(f"{self.path} has a new modification time but the same fingerprint, so the run goes on")
            self._stat = now
            return
        self._handle = None  # so that a restored file is mapped anew
        raise DataError(
            f"{self.path} changed while it was in use: {change}. Restore it and resume from the last checkpoint, "
            "or resume on the new data with allow_data_change: true."
        )

    def _open(self) -> "_Handle":
        self._handle = handle = _Handle(self._absolute)
        with _lock:
            _open_files.append(weakref.ref(self))
            if len(_open_files) > _MOST_OPEN and (oldest := _open_files.popleft()()) is not None:
                oldest._handle = None
        return handle


class _Handle:
    """Closes with its last user, which may be another thread."""

    def __init__(self, path: Path) -> None:
        self.descriptor = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.descriptor)
        is_empty = os.fstat(self.descriptor).st_size == 0
        self.map = b"" if is_empty else mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_READ)


def _version(stat: os.stat_result) -> tuple[int, int, int]:
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


def _is_named(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False
