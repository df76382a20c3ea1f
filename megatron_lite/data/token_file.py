"""Documents of token ids on disk, and the `.bin`/`.idx` pair of Megatron and GPT-NeoX that usually holds them."""

import os
import shutil
import struct
import tempfile
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple, Self

import numpy as np
import xxhash

from megatron_lite.data.mapped import MappedFile
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import atomic_path

_MAGIC = b"MMIDIDX\0\0"
_VERSION = 1
_HEADER = struct.Struct("<9sQBQQ")  # magic, version, type code, documents, entries of the document table
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_TYPES_WITH_FLOATS = _TYPES | {6: "<f4", 7: "<f8"}  # for rewards, numbered as in GPT-NeoX
_LENGTH, _OFFSET = np.dtype("<i4"), np.dtype("<i8")
_BLOCK = 1 << 20  # entries handled at a time, so that memory does not grow with the file

# A .bin of more blocks than this is sampled for its fingerprint. Stored data positions depend on these numbers.
_SAMPLED_BLOCKS, _SAMPLED_BLOCK_BYTES = 256, 1 << 20
_FEWEST_SAMPLED_BLOCKS = 8  # of each shard, where several share the blocks

NOT_LEARNED = -100  # as a label

_REMAKE = "Copy both files again, or run preprocess again."


def bin_and_idx(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.bin"), Path(f"{prefix}.idx")


class FileSummary(NamedTuple):
    fingerprint: str
    lowest_id: int
    highest_id: int
    file_digests: list[str]


@dataclass(frozen=True)
class TokenArray:
    """The token ids in one file."""

    file: MappedFile
    dtype: np.dtype
    header: int = 0  # bytes before the first id
    mask: "TokenArray | None" = None  # 0 for each token that is not learned

    def __len__(self) -> int:
        return (self.file.size - self.header) // self.dtype.itemsize

    def ids(self, start: int, count: int) -> np.ndarray:
        return self.file.array(self.dtype, self.header + start * self.dtype.itemsize, count)

    def labels(self, start: int, count: int) -> np.ndarray:
        ids = self.ids(start, count)
        return ids if self.mask is None else np.where(self.mask.ids(start, count), ids.astype(np.int32), NOT_LEARNED)

    def sample(self, blocks: int) -> Iterator[np.ndarray]:
        for block in self.file.sample(blocks, _SAMPLED_BLOCK_BYTES, self.header):
            yield np.frombuffer(block, self.dtype)


@dataclass(frozen=True)
class TokenFile:
    """Documents of token ids, mapped into memory from one file or from several shards."""

    prefix: Path
    shards: tuple[TokenArray, ...]
    shard_starts: tuple[int, ...]  # in tokens, with the shards back to back
    _lengths: np.ndarray  # [documents], in tokens
    _offsets: np.ndarray  # [documents], in `_offset_unit`s per token
    _offset_unit: int = 1
    _index: MappedFile | None = None  # the .idx that the two arrays lie in
    _gives_labels: bool = False

    @classmethod
    def open(cls, prefix: Path, may_hold_floats: bool = False) -> Self:
        """Map a pair, with the checks that take no time. `summarize` makes the others."""
        bin_path, idx_path = bin_and_idx(prefix)
        try:
            index = MappedFile(idx_path)
            dtype, count = _read_header(idx_path, _TYPES_WITH_FLOATS if may_hold_floats else _TYPES)
            tokens = MappedFile(bin_path)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename or prefix}: {error.strerror}. {_REMAKE}") from error
        lengths = index.array(_LENGTH, _HEADER.size, count)
        offsets = index.array(_OFFSET, _HEADER.size + lengths.nbytes, count)
        expected = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize if count else 0
        if tokens.size != expected:
            cause = "The .bin is truncated, or the" if tokens.size < expected else "The"
            raise DataError(
                f"{bin_path} has {tokens.size:,} bytes, but {idx_path.name} describes {expected:,}. "
                f"{cause} .idx belongs to another .bin. {_REMAKE}"
            )
        return cls(prefix, (TokenArray(tokens, dtype),), (0,), lengths, offsets, dtype.itemsize, index)

    @classmethod
    def of_shards(cls, name: Path, shards: Sequence[TokenArray], lengths: np.ndarray, starts: np.ndarray) -> Self:
        """No document may cross from one shard to the next."""
        return cls(name, tuple(shards), (0, *accumulate(map(len, shards[:-1]))), lengths, starts)

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, document: int) -> np.ndarray:
        length = int(self.lengths[document])
        start = int(self._offsets[document]) // self._offset_unit
        number = bisect_right(self.shard_starts, start) - 1
        shard = self.shards[number]
        return (shard.labels if self._gives_labels else shard.ids)(start - self.shard_starts[number], length)

    @property
    def lengths(self) -> np.ndarray:
        if self._index is not None:
            self._index.check()
        return self._lengths

    @property
    def files(self) -> list[MappedFile]:
        """Every file that is read during training."""
        return [*(array.file for array in self._arrays), *filter(None, [self._index])]

    @property
    def span(self) -> tuple[int, int]:
        """At which tokens these documents begin and end."""
        if not len(self):
            return 0, 0
        last_length = int(self.lengths[-1])
        first, last = (int(self._offsets[document]) // self._offset_unit for document in (0, -1))
        return first, last + last_length

    @property
    def token_count(self) -> int:
        first, end = self.span
        return end - first

    def between_documents(self, first: int, end: int) -> Self:
        return replace(self, _lengths=self._lengths[first:end], _offsets=self._offsets[first:end])

    def between_tokens(self, first: int, end: int) -> Self:
        """The documents in a range of tokens, with the two at its edges cut."""
        lengths, starts = self.lengths, self._offsets // self._offset_unit
        starts, ends = starts.clip(first, end), (starts + lengths).clip(first, end)
        kept = ends > starts
        return replace(self, _lengths=(ends - starts)[kept].astype(_LENGTH), _offsets=starts[kept], _offset_unit=1)

    def narrowed_like(self, other: "TokenFile") -> Self:
        """The documents that `other`, a part of a file with the same lengths, has."""
        return replace(
            self, _lengths=other._lengths, _offsets=other._offsets, _offset_unit=other._offset_unit, _index=other._index
        )

    def masked_labels(self) -> Self | None:
        """The labels that the shards' loss masks give, if they have any."""
        return replace(self, _gives_labels=True) if any(shard.mask is not None for shard in self.shards) else None

    def checked_lengths(self) -> Iterator[np.ndarray]:
        """The lengths in blocks, with every entry of the index checked."""
        position = 0
        for first in range(0, len(self), _BLOCK):
            lengths, offsets = self.lengths[first : first + _BLOCK].copy(), self._offsets[first : first + _BLOCK]
            sizes = lengths.astype(np.int64) * self._offset_unit
            ends = position + sizes.cumsum()
            if (wrong := (lengths < 0) | (offsets != ends - sizes)).any():
                raise DataError(
                    f"{bin_and_idx(self.prefix)[1]} is damaged: document {first + int(wrong.argmax()):,} "
                    f"does not begin where the one before it ends. {_REMAKE}"
                )
            yield lengths
            position = int(ends[-1])

    def summarize(self) -> FileSummary:
        """Check the index, and fingerprint the lengths and the tokens."""
        digest, lowest, highest = xxhash.xxh3_128(), 0, 0
        for lengths in self.checked_lengths():
            digest.update(lengths.data)
        for array in self._arrays:
            for ids in array.sample(self._sampled_blocks):
                lowest, highest = min(lowest, int(ids.min())), max(highest, int(ids.max()))
                digest.update(ids.data)
        file_digests = [file.digest(self._sampled_blocks, _SAMPLED_BLOCK_BYTES) for file in self.files]
        return FileSummary(digest.hexdigest(), lowest, highest, file_digests)

    def expect(self, summary: FileSummary) -> None:
        for file, digest in zip(self.files, summary.file_digests, strict=True):
            file.expect(digest, self._sampled_blocks, _SAMPLED_BLOCK_BYTES)

    def warm_up(self) -> None:
        for array in self._arrays:
            with array.file.path.open("rb") as file:
                while file.read(1 << 24):
                    pass

    @property
    def _arrays(self) -> list[TokenArray]:
        return [*self.shards, *(shard.mask for shard in self.shards if shard.mask is not None)]

    @property
    def _sampled_blocks(self) -> int:
        return min(_SAMPLED_BLOCKS, max(_SAMPLED_BLOCKS // len(self.shards), _FEWEST_SAMPLED_BLOCKS))


def _read_header(path: Path, types: dict[int, str]) -> tuple[np.dtype, int]:
    with path.open("rb") as file:
        header = file.read(_HEADER.size)
    if header.startswith(b"TNTIDX"):
        raise DataError(f"{path} is in the old 'lazy' or 'cached' format, which is not read. Run preprocess again.")
    if len(header) < _HEADER.size or not header.startswith(_MAGIC):
        raise DataError(f"{path} is not the index of a token file: it lacks the header of one. {_REMAKE}")
    _, version, code, count, table_entries = _HEADER.unpack(header)
    if version != _VERSION:
        raise DataError(f"{path} has format version {version}, and only {_VERSION} is known. {_REMAKE}")
    if code not in types:
        raise DataError(f"{path} has type code {code}, which is not a type of token ids. {_REMAKE}")
    expected = _HEADER.size + count * (_LENGTH.itemsize + _OFFSET.itemsize) + table_entries * _OFFSET.itemsize
    if (size := path.stat().st_size) not in (expected, expected + count):  # megatron-core may add a byte per document
        raise DataError(f"{path} is truncated or damaged: it has {size:,} bytes instead of {expected:,}. {_REMAKE}")
    return np.dtype(types[code]), count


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

    def add_all_of(self, other: "TokenFileWriter") -> None:
        """Append what another writer has written so far."""
        for source, dtype, target, new_dtype in (
            (other._tokens, other.dtype, self._tokens, self.dtype),
            (other._lengths, _LENGTH, self._lengths, _LENGTH),
        ):
            source.seek(0)
            while block := source.read(_BLOCK * dtype.itemsize):
                target.write(np.frombuffer(block, dtype).astype(new_dtype).data)
        self.documents += other.documents
        self.token_count += other.token_count


@contextmanager
def write_token_file(prefix: Path, dtype: np.dtype) -> Iterator[TokenFileWriter]:
    """The pair appears only if the block ends without error, and the index appears last."""
    bin_path, idx_path = bin_and_idx(prefix)
    with atomic_path(idx_path) as idx_scratch, atomic_path(bin_path) as bin_scratch:
        with bin_scratch.open("w+b") as tokens, tempfile.TemporaryFile(dir=prefix.parent) as lengths:
            writer = TokenFileWriter(tokens, lengths, dtype)
            yield writer
            tokens.flush()
            os.fsync(tokens.fileno())
            write_index(idx_scratch, lengths, dtype)
        idx_path.unlink(missing_ok=True)  # so that an old index is never seen with the new tokens


def write_index(path: Path, lengths: BinaryIO, dtype: np.dtype) -> None:
    """`lengths` is a file of the documents' lengths, as int32."""
    count = lengths.seek(0, os.SEEK_END) // _LENGTH.itemsize
    code = next(code for code, name in _TYPES_WITH_FLOATS.items() if np.dtype(name) == dtype)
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
