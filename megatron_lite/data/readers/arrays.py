"""Files that hold one array of token ids, as other trainers write them.

| File | Header | Beside it |
|---|---|---|
| Megatron's `.bin` | | `NAME.idx` |
| llm.c's `.bin` | 256 int32: magic, version, token count | |
| nanoGPT's and other headerless `.bin` | | Perhaps `NAME.bin.idx` with the starts, and `metadata.json` |
| OLMo's `.npy` | NumPy's, but usually none | Perhaps `NAME.csv.gz` with `start,end` lines, and a label mask |
| datatrove's `.ds` | | `.ds.index` with the ends, `.ds.metadata`, perhaps `.ds.loss` |
"""

import io
import json
import re
from array import array as growing_array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from megatron_lite.data.mapped import MappedFile
from megatron_lite.data.readers.labels import labelled
from megatron_lite.data.readers.records import BadRecord, Item, Reading
from megatron_lite.data.readers.streams import open_bytes
from megatron_lite.data.token_file import TokenArray, TokenFile
from megatron_lite.utils.errors import DataError

ARRAY_ENDINGS = (".bin", ".ds", ".npy")

_LLMC_TYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}  # by magic and version: GPT-2's, and Llama 3's
_LLMC_HEADER = 1024
_BLOCK = 1 << 22
_LONGEST_DOCUMENT = 1 << 30  # tokens; lengths are int32
_NAME_THE_TYPE = "set token_dtype (--token-dtype for preprocess)."


def companions(path: str) -> dict[str, str]:
    """The files that may lie beside an array, by what they hold."""
    folder, slash, name = path.rpartition("/")
    stem, _, kind = path.rpartition(".")
    if kind.lower() == "bin":
        return {"index": f"{stem}.idx", "starts": f"{path}.idx", "metadata": f"{folder}{slash}metadata.json"}
    if kind.lower() == "ds":
        return {"ends": f"{path}.index", "summary": f"{path}.metadata", "mask": f"{path}.loss"}
    found = {"spans": f"{stem}.csv.gz"} if kind.lower() == "npy" else {}
    if found and name.startswith("token_ids"):  # as open-instruct writes for OLMo-core
        found["mask"] = f"{folder}{slash}labels_mask{name.removeprefix('token_ids')}"
    return found


@dataclass(frozen=True)
class ArrayFile:
    tokens: TokenArray
    beside: dict[str, Path]  # the companions that exist
    row_length: int | None = None  # of a two-dimensional array
    eod_comes_first: bool = False
    is_raw: bool = False  # whether its documents are rows of ids, to be given their BOS and end tokens

    @property
    def paths(self) -> list[Path]:
        return [self.tokens.file.path, *self.beside.values()]

    @property
    def is_unmarked(self) -> bool:
        """Whether only its tokens can show where documents end."""
        return not self.row_length and not self.beside.keys() & {"index", "starts", "ends", "spans"}

    def lengths(self, eod_id: int | None, bos_id: int | None) -> np.ndarray:
        """Of the documents, which fill the array. Without an `eod_id`, an unmarked array is one document."""
        if "index" in self.beside:
            blocks = TokenFile.open(self.tokens.file.path.with_suffix("")).checked_lengths()
            return np.concatenate([np.empty(0, np.int32), *blocks])
        ends = self._listed_ends()
        if ends is None:
            ends = np.empty(0, np.int64) if eod_id is None else self._ends_at_markers(eod_id, bos_id)
        lengths = np.diff(ends, prepend=0, append=len(self.tokens))
        if lengths.max() > _LONGEST_DOCUMENT:
            ends = np.union1d(ends, np.arange(0, len(self.tokens), _LONGEST_DOCUMENT))
            lengths = np.diff(ends, prepend=0, append=len(self.tokens))
        return lengths[lengths > 0].astype(np.int32)

    def _listed_ends(self) -> np.ndarray | None:
        count, beside = len(self.tokens), self.beside
        if self.row_length:
            return np.arange(0, count, self.row_length)
        if "starts" in beside:
            role, listed = "starts", _whole(beside["starts"], _declared(beside, "doc_offset_dtype") or "uint64")
            fits = len(listed) and listed[0] == 0 and listed[-1] <= count
        elif "ends" in beside or "spans" in beside:
            role = "ends" if "ends" in beside else "spans"
            listed = _whole(beside[role], "uint64") if role == "ends" else _ends_of_spans(beside[role])
            fits = listed[-1] == count if len(listed) else count == 0
        else:
            return None
        if not fits or (listed[1:] < listed[:-1]).any():
            raise DataError(
                f"{beside[role]} does not list the {role} of the documents in {self.tokens.file.path.name}, which has "
                f"{count:,} tokens of type {self.tokens.dtype.name}. Check the type, and that both files are whole."
            )
        return listed.astype(np.int64)

    def _ends_at_markers(self, eod_id: int, bos_id: int | None) -> np.ndarray:
        ends = self._places_of(eod_id) + (not self.eod_comes_first)
        return ends if len(ends) or bos_id is None or self.is_raw else self._places_of(bos_id)

    def _places_of(self, token: int) -> np.ndarray:
        count = len(self.tokens)
        blocks = ((first, self.tokens.ids(first, min(_BLOCK, count - first))) for first in range(0, count, _BLOCK))
        return np.concatenate([np.empty(0, np.int64), *(first + np.flatnonzero(ids == token) for first, ids in blocks)])


def open_array(name: str, reading: Reading) -> ArrayFile:
    path = Path(name)
    beside = {role: Path(other) for role, other in companions(name).items() if Path(other).exists()}
    if "index" in beside:
        return ArrayFile(TokenFile.open(path.with_suffix("")).shards[0], {"index": beside["index"]})
    file = MappedFile(path)
    head = file.array(np.dtype("u1"), 0, min(file.size, 1 << 16)).tobytes()
    opened = (
        _with_numpy_header(file, head, beside) or _with_llmc_header(file, head) or _headerless(file, beside, reading)
    )
    if "mask" not in opened.beside:
        return opened
    reading.met.add("labels")
    if not reading.use_labels:
        return opened
    return replace(opened, tokens=replace(opened.tokens, mask=_mask(beside["mask"], opened.tokens)))


def read_array(name: str, reading: Reading) -> Iterator[Item]:
    reading.require_one_key(name)
    array = open_array(name, reading)
    tokens, lengths = array.tokens, array.lengths(reading.eod_id, reading.bos_id)
    for start, end in pairwise(map(int, np.concatenate([[0], lengths.cumsum(dtype=np.int64)]))):
        place = f"{name}, the document at token {start:,} (read as {tokens.dtype.name})"
        try:
            ids = reading.token_ids(tokens.ids(start, end - start))
        except BadRecord as problem:
            yield place, problem
        else:
            yield place, (ids if tokens.mask is None else labelled(ids, tokens.labels(start, end - start)),)


def _with_numpy_header(file: MappedFile, head: bytes, beside: dict[str, Path]) -> ArrayFile | None:
    if not head.startswith(np.lib.format.MAGIC_PREFIX):
        return None
    header = io.BytesIO(head)
    try:
        is_first_version = np.lib.format.read_magic(header) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
        shape, by_columns, dtype = read(header)
    except Exception as error:  # its parser has errors of many kinds
        raise DataError(f"{file.path} has a damaged NumPy header. Copy it again.") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or by_columns:
        raise DataError(
            f"{file.path} holds an array of {dtype.name} with shape {shape}{' stored by columns' * by_columns}. "
            "Token ids are integers, in one row or in a row for each document."
        )
    tokens = TokenArray(file, dtype, header.tell())
    _require_count(tokens, int(np.prod(shape, dtype=object)), "its header")
    return ArrayFile(tokens, beside, row_length=shape[1] if len(shape) == 2 else None)


def _with_llmc_header(file: MappedFile, head: bytes) -> ArrayFile | None:
    magic, version, count = np.frombuffer(head[:12].ljust(12, b"\0"), "<i4").tolist()
    if (magic, version) not in _LLMC_TYPES:
        if 20240000 < magic < 20250000 and file.size >= _LLMC_HEADER and not any(head[128:_LLMC_HEADER]):
            raise DataError(
                f"{file.path} has llm.c's header with magic {magic} and version {version}, which is not that of its "
                "token files: it may hold a model, a tokenizer or an evaluation. Leave it out."
            )
        return None
    tokens = TokenArray(file, _little_endian(_LLMC_TYPES[magic, version]), _LLMC_HEADER)
    _require_count(tokens, count, "its llm.c header")
    return ArrayFile(tokens, {}, eod_comes_first=True)


def _headerless(file: MappedFile, beside: dict[str, Path], reading: Reading) -> ArrayFile:
    reading.met.add("headerless")
    declared, count = _declared(beside, "data_dtype"), None
    is_raw = declared is not None or "starts" in beside
    if "summary" in beside:
        declared, count = _summary(beside["summary"], file)
    elif "ends" in beside and (last := _last_end(beside["ends"])) and file.size in (2 * last, 4 * last):
        declared = f"uint{8 * file.size // last}"
    if declared and reading.token_dtype not in (None, declared):
        source = beside.get("summary") or beside.get("ends") or beside["metadata"]
        raise DataError(
            f"token_dtype (--token-dtype) is {reading.token_dtype}, but {source} says {declared}. Leave it out."
        )
    name = reading.token_dtype or declared or _inferred_type(file, reading)
    tokens = TokenArray(file, _little_endian(name))
    if file.size % tokens.dtype.itemsize:
        raise DataError(f"{file.path} has {file.size:,} bytes, which is no whole number of {name}. Is it truncated?")
    if count is not None:
        _require_count(tokens, count, beside["summary"].name)
    # Read at half its width, an array gives valid ids, of which every second is the tiny upper half of a real one.
    first = tokens.ids(0, min(len(tokens), 4096))
    if tokens.dtype.itemsize == 2 and len(first) >= 256 and first[1::2].max() < 8 <= first[::2].max():
        raise DataError(f"{file.path} is declared as {name}, but seems to hold 32-bit ids. Give its type as uint32.")
    return ArrayFile(tokens, beside, is_raw=is_raw)


def _inferred_type(file: MappedFile, reading: Reading) -> str:
    """Ids are far below 2^20, so the upper half of a wide one is nearly 0. No text has that at every second token."""
    sample = b"".join(file.sample(4, 1 << 14))
    words = np.frombuffer(sample[: len(sample) // 8 * 8], "<u2").reshape(-1, 4)
    if len(words) < 16 or not words.any():
        if reading.inferred_dtype is not None or not file.size:  # the small last shard of a dataset
            return reading.inferred_dtype or "uint16"
        raise DataError(f"{file.path} has no header, and too few tokens to tell how wide they are: {_NAME_THE_TYPE}")
    if words.view("u1").max() <= 1:
        raise DataError(
            f"{file.path} holds only the bytes 0 and 1, as a loss mask does. Leave it out, or {_NAME_THE_TYPE}"
        )
    lower, upper = words[:, ::2].max(), words[:, 1::2].max()
    if upper == 0 or (upper < 16 and lower >= 256):
        name = "uint32" if words[:, 2:].any() else "int64"
        evidence = "at half that width every second id would be nearly 0"
    elif reading.vocab_size > 1 << 16:
        raise DataError(
            f"{file.path} has no header and seems to hold 16-bit ids, too narrow for the {reading.vocab_size:,} of "
            f"this tokenizer. Use the tokenizer that made it, or {_NAME_THE_TYPE}"
        )
    else:
        name, evidence = "uint16", "at 32 bits its ids would fit no vocabulary"
    if name != reading.inferred_dtype:
        no_index = f" and no {file.path.with_suffix('.idx').name}" if file.path.suffix == ".bin" else ""
        reading.remark(f"{file.path} has no header{no_index}; it is read as {name}, since {evidence} (see token_dtype)")
    reading.inferred_dtype = name
    return name


def _declared(beside: dict[str, Path], key: str) -> str | None:
    """The type that a `metadata.json` gives."""
    if (path := beside.get("metadata")) is None:
        return None
    try:
        declared = json.loads(path.read_bytes()).get(key)
    except (ValueError, AttributeError, RecursionError) as error:
        raise DataError(f"{path} is not a JSON object: {error}") from error
    if declared is None:
        return None
    if found := re.search(r"\bu?int(8|16|32|64)\b", str(declared)):  # also in "<class 'numpy.uint16'>"
        return found[0]
    raise DataError(f"{path}: {key} is {declared!r}, not an integer type such as uint16.")


def _summary(path: Path, file: MappedFile) -> tuple[str, int]:
    """A `.ds.metadata` has `TOKENIZER|BYTES_PER_TOKEN`, in old files without the width, and then the token count."""
    with path.open("rb") as summary:
        found = re.match(rb".*?(?:\|([24]))?\r?\n(\d{1,18})\s", summary.read(1 << 16) + b"\n")
    if found is None:
        raise DataError(f"{path} does not give the tokenizer and then the token count, as datatrove's does. Remove it.")
    count = int(found[2])
    return f"uint{8 * int(found[1] or (4 if count and file.size == 4 * count else 2))}", count


def _mask(path: Path, tokens: TokenArray) -> TokenArray:
    file = MappedFile(path)
    has_header = file.array(np.dtype("u1"), 0, min(file.size, 6)).tobytes() == np.lib.format.MAGIC_PREFIX
    header = 10 + int(file.array(np.dtype("<u2"), 8, 1)[0]) if has_header and file.size >= 10 else 0
    mask = TokenArray(file, np.dtype("u1"), header)
    _require_count(mask, len(tokens), f"{tokens.file.path.name}, whose loss mask it is,")
    return mask


def _require_count(tokens: TokenArray, count: int, source: str) -> None:
    if tokens.file.size != (expected := tokens.header + count * tokens.dtype.itemsize):
        raise DataError(
            f"{tokens.file.path} has {tokens.file.size:,} bytes, but {source} stands for {expected:,}. "
            "It is truncated or damaged; copy it again."
        )


def _ends_of_spans(path: Path) -> np.ndarray:
    """Dolma's table has a line for each document: its start, its end, and then its origin."""
    ends = growing_array("q", [0])
    with open_bytes(str(path)) as file:
        for number, line in enumerate(iter(lambda: file.readline(1 << 20), b""), 1):
            if (span := re.match(rb"(\d{1,18}),(\d{1,18})\b", line)) and int(span[1]) == ends[-1]:
                ends.append(int(span[2]))
            elif line.strip():
                raise DataError(
                    f"{path}, line {number}: this is not `start,end` of a document that begins at token {ends[-1]:,}. "
                    "Without this file, documents end at each end-of-document token."
                )
    return np.array(ends)


def _last_end(path: Path) -> int:
    ends = _whole(path, "uint64")
    return int(ends[-1]) if len(ends) else 0


def _whole(path: Path, type_name: str) -> np.ndarray:
    file, dtype = MappedFile(path), _little_endian(type_name)
    if file.size % dtype.itemsize:
        raise DataError(f"{path} has {file.size:,} bytes, which is no whole number of {type_name}. Is it truncated?")
    return file.array(dtype, 0, file.size // dtype.itemsize)


def _little_endian(type_name: str) -> np.dtype:
    return np.dtype(type_name).newbyteorder("<")
