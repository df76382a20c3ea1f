"""The `.bin`/`.idx` pair of Megatron and GPT-NeoX: reading, checking and writing it."""

import os
import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import xxhash

from megatron_lite.errors import DataError
from megatron_lite.files import atomic_path

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, documents, entries of the document table
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}  # 6 and 7 are floats
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_BLOCK = 1 << 20  # entries handled at a time, so that memory does not grow with the file

# A .bin of more blocks than this is sampled for its fingerprint. Stored data positions depend on both numbers.
_SURVEY_BLOCKS, _SURVEY_BLOCK_BYTES = 256, 1 << 20

_REMAKE = "Copy both files again, or run preprocess again."


def bin_and_idx(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class Survey(NamedTuple):
    fingerprint: str
    lowest_id: int
    highest_id: int


@dataclass(frozen=True)
class TokenFile:
    """Documents of token ids, mapped into memory."""

    prefix: Path
    tokens: np.ndarray  # [tokens]
    lengths: np.ndarray  # [documents], in tokens
    offsets: np.ndarray  # [documents], in bytes

    @classmethod
    def open(cls, prefix: Path) -> Self:
        """Map the files, with the checks that take no time. `survey` makes the others."""
        bin_path, idx_path = bin_and_idx(prefix)
        try:
            dtype, count = _read_header(idx_path)
            lengths = _map(idx_path, _LENGTH, count, _HEADER.size)
            offsets = _map(idx_path, _OFFSET, count, _HEADER.size + count * _LENGTH.itemsize)
            expected = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize if count else 0
            if (size := bin_path.stat().st_size) != expected:
                cause = "The .bin is truncated, or the" if size < expected else "The"
                raise DataError(
                    f"{bin_path} has {size:,} bytes, but {idx_path.name} describes {expected:,}. "
                    f"{cause} .idx belongs to another .bin. {_REMAKE}"
                )
            return cls(prefix, _map(bin_path, dtype, size // dtype.itemsize, 0), lengths, offsets)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or prefix}: {error.strerror}. {_REMAKE}") from error

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        start = int(self.offsets[document]) // self.tokens.itemsize
        return self.tokens[start : start + int(self.lengths[document])]

    @property
    def span(self) -> tuple[int, int]:
        """Where in `tokens` these documents begin and end."""
        if not len(self):
            return 0, 0
        first, last = (int(self.offsets[document]) // self.tokens.itemsize for document in (0, -1))
        return first, last + int(self.lengths[-1])

    @property
    def token_count(self) -> int:
        return self.span[1] - self.span[0]

    def between_documents(self, first: int, end: int) -> Self:
        return replace(self, lengths=self.lengths[first:end], offsets=self.offsets[first:end])

    def between_tokens(self, first: int, end: int) -> Self:
        """The documents in a range of tokens, with the two at its edges cut."""
        starts = self.offsets // self.tokens.itemsize
        starts, ends = starts.clip(first, end), (starts + self.lengths).clip(first, end)
        kept = ends > starts
        return replace(self, lengths=(ends - starts)[kept].astype(_LENGTH), offsets=starts[kept] * self.tokens.itemsize)

    def survey(self) -> Survey:
        """Check every entry of the index, and fingerprint the lengths and the tokens."""
        bin_path, idx_path = bin_and_idx(self.prefix)
        digest, position = xxhash.xxh3_128(), 0
        for first in range(0, len(self), _BLOCK):
            lengths, offsets = self.lengths[first : first + _BLOCK].copy(), self.offsets[first : first + _BLOCK]
            sizes = lengths.astype(np.int64) * self.tokens.itemsize
            ends = position + sizes.cumsum()
            if (wrong := (lengths < 0) | (offsets != ends - sizes)).any():
                raise DataError(
                    f"{idx_path} is damaged: document {first + int(wrong.argmax()):,} "
                    f"does not begin where the one before it ends. {_REMAKE}"
                )
            digest.update(lengths.data)
            position = int(ends[-1])

        lowest = highest = 0
        blocks = -(-self.tokens.nbytes // _SURVEY_BLOCK_BYTES)
        with bin_path.open("rb") as file:
            for block in sorted({n * (blocks - 1) // (_SURVEY_BLOCKS - 1) for n in range(_SURVEY_BLOCKS) if blocks}):
                file.seek(block * _SURVEY_BLOCK_BYTES)
                ids = np.frombuffer(file.read(_SURVEY_BLOCK_BYTES), self.tokens.dtype)
                lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
                digest.update(ids.data)
        return Survey(digest.hexdigest(), lowest, highest)

    def warm_up(self) -> None:
        with bin_and_idx(self.prefix)[0].open("rb") as file:
            while file.read(1 << 24):
                pass


def _read_header(path: Path) -> tuple[np.dtype, int]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise DataError(f"{path} is in the old 'lazy' or 'cached' format, which is not read. Run preprocess again.")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise DataError(f"{path} is not the index of a token file: it lacks the header of one. {_REMAKE}")
    _, version, code, count, table_entries = _HEADER.unpack(header)
    if version != _VERSION:
        raise DataError(f"{path} has format version {version}, and only {_VERSION} is known. {_REMAKE}")
    if code not in _TYPES:
        raise DataError(f"{path} has type code {code}, which is not a type of token ids. {_REMAKE}")
    expected = _HEADER.size + count * (_LENGTH.itemsize + _OFFSET.itemsize) + table_entries * _OFFSET.itemsize
    if (size := path.stat().st_size) not in (expected, expected + count):  # megatron-core may add a byte per document
        raise DataError(f"{path} is truncated or damaged: it has {size:,} bytes instead of {expected:,}. {_REMAKE}")
    return np.dtype(_TYPES[code]), count


def _map(path: Path, dtype: np.dtype, count: int, offset: int) -> np.ndarray:
    return np.asarray(np.memmap(path, dtype, "r", offset, (count,))) if count else np.empty(0, dtype)


def dtype_for(vocab_size: int) -> np.dtype:
    return np.dtype("<u2" if vocab_size < 65500 else "<i4")  # NeoX's threshold, so that the files are the same


class TokenFileWriter:
    def __init__(self, tokens: BinaryIO, lengths: BinaryIO, dtype: np.dtype) -> None:
        self._tokens, self._lengths, self.dtype = tokens, lengths, dtype
        self.documents = self.token_count = 0

    def add(self, tokens: np.ndarray, lengths: np.ndarray) -> None:
        """Append documents, given back to back."""
        if len(lengths) and lengths.max() > np.iinfo(_LENGTH).max:
            raise DataError(f"A document has {lengths.max():,} tokens, and the format allows 2^31 - 1. Divide it.")
        self._tokens.write(np.ascontiguousarray(tokens, self.dtype).data)
        self._lengths.write(np.ascontiguousarray(lengths, _LENGTH).data)
        self.documents += len(lengths)
        self.token_count += len(tokens)


@contextmanager
def write_token_file(prefix: Path, dtype: np.dtype) -> Iterator[TokenFileWriter]:
    """The pair appears only if the block ends without error, and the index appears last."""
    bin_path, idx_path = bin_and_idx(prefix)
    with atomic_path(idx_path) as idx_scratch, atomic_path(bin_path) as bin_scratch:
        with bin_scratch.open("wb") as tokens, tempfile.TemporaryFile(dir=prefix.parent) as lengths:
            writer = TokenFileWriter(tokens, lengths, dtype)
            yield writer
            tokens.flush()
            os.fsync(tokens.fileno())
            write_index(idx_scratch, lengths, dtype)
        idx_path.unlink(missing_ok=True)  # so that an old index is never seen with the new tokens


def write_index(path: Path, lengths: BinaryIO, dtype: np.dtype) -> None:
    """`lengths` is a file of the documents' lengths, as int32."""
    count = lengths.seek(0, os.SEEK_END) // _LENGTH.itemsize
    code = next(code for code, name in _TYPES.items() if np.dtype(name) == dtype)
    with path.open("wb") as index:
        index.write(_HEADER.pack(_MAGIC, _VERSION, code, count, count + 1))
        lengths.seek(0)
        shutil.copyfileobj(lengths, index)
        lengths.seek(0)
        position = 0
        while block := lengths.read(_BLOCK):
            sizes = np.frombuffer(block, _LENGTH).astype(_OFFSET) * dtype.itemsize
            index.write((position + sizes.cumsum() - sizes).astype(_OFFSET).data)
            position += int(sizes.sum())
        for first in range(0, count + 1, _BLOCK):
            index.write(np.arange(first, min(first + _BLOCK, count + 1), dtype=_OFFSET).data)
