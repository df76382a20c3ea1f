"""Opening a file or a URL as bytes or as text, compressed or not."""

import io
import json
import tarfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any, TextIO

from xopen import xopen

from megatron_lite.data.readers.remote import is_url, open_url, shown, without_url

COMPRESSIONS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
READ_ERRORS = (OSError, EOFError, UnicodeError, tarfile.TarError)


def ending(path: str) -> str:
    """The suffix that tells a file's format, which is the one before that of its compression."""
    name = PurePosixPath(shown(path).lower())
    return name.with_suffix("").suffix if name.suffix in COMPRESSIONS else name.suffix


def is_compressed(path: str) -> bool:
    return shown(path).lower().endswith(COMPRESSIONS)


@contextmanager
def open_raw(path: str) -> Iterator[Any]:
    if is_url(path):
        with open_url(path) as remote:
            yield io.BufferedReader(_Stream(remote, without_url), 1 << 20)
    else:
        with open(path, "rb") as file:
            yield file


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    with open_raw(path) as file:
        if is_compressed(path) and len(file.peek(2)) < 2:
            raise EOFError("it ends before the header of its compression")
        yield decompressed(file)


def decompressed(file: Any) -> io.BufferedReader:
    """By content, not by name: browsers unpack a `.gz` and keep its name."""
    buffered: io.BufferedReader = io.BufferedReader(_Stream(file), 1 << 16)
    head = buffered.peek(10)
    if head.startswith(b"BZh") and head[4:10] != b"1AY&SY":  # text that xopen would take for bzip2
        return buffered
    from_pzstd = head[1:4] == b"*M\x18"  # it begins with a skippable frame, which xopen does not know
    unpacked: object = xopen(buffered, "rb", threads=0, format="zst" if from_pzstd else None)
    return buffered if unpacked is buffered else io.BufferedReader(_Stream(unpacked), 1 << 16)


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    with open_bytes(path) as file:
        yield as_text(file)


def as_text(file: io.BufferedReader, newline: str | None = None) -> TextIO:
    """Lines end at LF, CRLF or CR and nowhere else. Undecodable bytes become lone surrogates: see `is_unicode`."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
    return io.TextIOWrapper(file, encoding, errors, newline)


class _Stream(io.RawIOBase):
    """Each storage and compression library has its own errors; here they all become OSError."""

    def __init__(self, file: Any, reason: Callable[[Exception], str] = str) -> None:
        self._file, self._reason = file, reason

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read(len(buffer))
        except MemoryError:
            raise
        except Exception as error:
            raise OSError(self._reason(error)) from error
        buffer[: len(data)] = data
        return len(data)
