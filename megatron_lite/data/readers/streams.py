"""Opening a file or a URL, through whatever compression and Unicode encoding its first bytes announce."""

import bz2
import codecs
import gzip
import io
import lzma
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO
from urllib.parse import urlsplit

import zstandard

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra

COMPRESSIONS = (".gz", ".zst", ".zstd", ".xz", ".bz2")
READ_ERRORS = (OSError, EOFError, UnicodeError, zlib.error, lzma.LZMAError, zstandard.ZstdError, tarfile.TarError)

_BYTE_ORDER_MARKS = {  # UTF-32 first: its little-endian mark begins with UTF-16's
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def shown(path: str) -> str:
    """A path as messages give it: a URL loses its password and its query, which may hold a token."""
    if "://" not in path:
        return path
    url = urlsplit(path)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


@contextmanager
def open_raw(path: str) -> Iterator[Any]:
    if "://" not in path:
        with open(path, "rb") as file:
            yield file
        return
    fsspec = import_extra("fsspec", extra="remote", needed_for="Reading a URL")
    try:
        # Without a block size HTTP is one streamed request, which also servers without range requests can answer.
        system, location = fsspec.core.url_to_fs(path)
        remote = system.open(location, "rb", **({"block_size": 0} if path.startswith("http") else {}))
    except (ImportError, ValueError) as error:
        raise DataError(f"Cannot open {shown(path)}: {error}") from error
    except Exception as error:
        raise _as_os_error(error) from error
    with remote:
        yield io.BufferedReader(_Remote(remote), 1 << 20)


@contextmanager
def open_bytes(path: str) -> Iterator[Any]:
    with open_raw(path) as file:
        if shown(path).lower().endswith(COMPRESSIONS) and len(file.peek(2)) < 2:
            raise EOFError("it ends before the header of its compression")
        yield decompressed(file)


def decompressed(file: Any) -> Any:
    head = file.peek(10)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=file)
    if head.startswith(b"\x28\xb5\x2f\xfd") or head[1:4] == b"\x2a\x4d\x18":  # a frame, or a skippable one
        return io.BufferedReader(_Zstandard(file))
    if head.startswith(b"\xfd7zXZ\0"):
        return lzma.LZMAFile(file)
    if head.startswith(b"BZh") and head[4:10] == b"1AY&SY":
        return bz2.BZ2File(file)
    return file


@contextmanager
def open_text(path: str) -> Iterator[TextIO]:
    """Lines end at LF, CRLF or CR and nowhere else. Undecodable bytes become lone surrogates: see `is_unicode`."""
    with open_bytes(path) as file:
        head = file.peek(4)[:4]
        wide = next((name for mark, name in _BYTE_ORDER_MARKS.items() if head.startswith(mark)), None)
        if wide is None and b"\0" in head:
            raise DataError(f"{shown(path)} is binary, or UTF-16 without a byte-order mark. Save it as UTF-8.")
        yield io.TextIOWrapper(file, wide or "utf-8-sig", "surrogatepass" if wide else "surrogateescape")


class _Zstandard(io.RawIOBase):
    """The library's own reader takes a truncated file for a complete one."""

    def __init__(self, file: Any) -> None:
        self._file, self._ready = file, memoryview(b"")
        self._frame: Any = None
        self._decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            between_frames = self._frame is None or self._frame.eof
            packed = (self._frame.unused_data if self._frame and between_frames else b"") or self._file.read(1 << 15)
            if not packed:
                if between_frames:
                    return 0
                raise EOFError("the compressed data ends early")
            if between_frames:
                self._frame = self._decompressor.decompressobj()
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count], self._ready = self._ready[:count], self._ready[count:]
        return count


class _Remote(io.RawIOBase):
    """Each storage library has its own errors; here they all become OSError."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._file.read(len(buffer))
        except Exception as error:
            raise _as_os_error(error) from error
        buffer[: len(data)] = data
        return len(data)


def _as_os_error(error: Exception) -> OSError:
    """Only the kinds are kept, since the text of such errors repeats the URL with its credentials."""
    cause = error.__cause__ or error
    status = getattr(cause, "status", None)
    return OSError(f"HTTP {status}" if status else type(cause).__name__)
