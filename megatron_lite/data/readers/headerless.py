"""Bare arrays of token ids: `NAME.bin`, with the documents' starts in `NAME.bin.idx` if there is one."""

import json
import re
from collections.abc import Iterator
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from megatron_lite.data.readers.records import BadRecord, Reading, Record
from megatron_lite.utils.errors import DataError

_BLOCK = 1 << 22


def companions(path: Path) -> tuple[Path, Path]:
    """The two files that may describe an array: its documents' starts, and its types."""
    return Path(f"{path}.idx"), path.with_name("metadata.json")


def read_headerless(name: str, reading: Reading) -> Iterator[Record]:
    path = Path(name)
    starts_file, metadata_file = companions(path)
    reading.require_one_key(name)
    if path.with_suffix(".idx").exists():
        raise DataError(f"{path} and its .idx are a token file already. Give {path.with_suffix('')} as a data path.")
    declared = _declared_type(metadata_file, "data_dtype")
    dtype = reading.token_dtype or declared
    if declared not in (None, dtype):
        raise DataError(f"--token-dtype is {dtype}, but {metadata_file} says {declared}. Leave the flag out.")
    if dtype is None:
        raise DataError(
            f"{path} does not say how wide its tokens are, and no metadata.json with a data_dtype is beside it. "
            "Run preprocess with --token-dtype."
        )
    tokens = _map(path, dtype)
    # Read at half its width, an array gives valid ids, of which every second is the tiny upper half of a real one.
    if tokens.itemsize == 2 and len(tokens) >= 256 and tokens[1:4096:2].max() < 8 <= tokens[:4096:2].max():
        raise DataError(f"{path} is declared as {dtype}, but seems to hold 32-bit ids. Give its type as uint32.")
    edges: Iterator[int]
    if starts_file.exists():
        starts = _map(starts_file, _declared_type(metadata_file, "doc_offset_dtype") or "uint64")
        if not len(starts) or starts[0] != 0 or starts[-1] > len(tokens) or (starts[1:] < starts[:-1]).any():
            raise DataError(
                f"{starts_file} does not list the starts of the documents in {path.name}, which has {len(tokens):,} "
                f"tokens of type {dtype}. Check the type, and that neither file is truncated."
            )
        edges = map(int, starts)
    else:
        edges = _starts_after_eod(tokens, reading.eod_id)
    for start, end in pairwise(chain(edges, [len(tokens)])):
        try:
            yield (reading.token_ids(tokens[start:end]),)
        except BadRecord as problem:
            reading.reject(f"{path}, the document at token {start:,} (read as {dtype})", problem)


def _starts_after_eod(tokens: np.ndarray, eod_id: int) -> Iterator[int]:
    yield 0
    for first in range(0, len(tokens), _BLOCK):
        yield from (first + 1 + np.flatnonzero(tokens[first : first + _BLOCK] == eod_id)).tolist()


def _declared_type(metadata_file: Path, key: str) -> str | None:
    if not metadata_file.exists():
        return None
    try:
        declared = json.loads(metadata_file.read_bytes()).get(key)
    except (ValueError, AttributeError) as error:
        raise DataError(f"{metadata_file} is not a JSON object: {error}") from error
    if declared is None:
        return None
    if found := re.search(r"\bu?int(8|16|32|64)\b", str(declared)):  # also in "<class 'numpy.uint16'>"
        return found[0]
    raise DataError(f"{metadata_file}: {key} is {declared!r}, not an integer type such as uint16.")


def _map(path: Path, type_name: str) -> np.ndarray:
    dtype, size = np.dtype(type_name).newbyteorder("<"), path.stat().st_size
    if size % dtype.itemsize:
        raise DataError(f"{path} has {size:,} bytes, which is no whole number of {type_name}. Is it truncated?")
    return np.asarray(np.memmap(path, dtype, "r")) if size else np.empty(0, dtype)
