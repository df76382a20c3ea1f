"""Tar shards in WebDataset's layout, alone or listed in a manifest, as open_lm writes them."""

import io
import tarfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from megatron_lite.data.readers.records import BadRecord, Reading, Record
from megatron_lite.data.readers.streams import READ_ERRORS, decompressed, open_bytes, shown
from megatron_lite.data.readers.text import numbered_lines, parse_line
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

_ATTEMPTS_AT_A_URL = 3


class Shard(NamedTuple):
    path: str
    rows: int | None  # as the manifest promises


def read_manifest(path: str, reading: Reading) -> Iterator[Record]:
    """A shard counts whole or not at all, and no more than the tolerated share of them may be bad."""
    shards, bad = list_shards(path), 0
    for shard in shards:
        try:
            records = _whole_shard(shard, reading)
        except (*READ_ERRORS, BadRecord) as problem:
            bad += 1
            if bad / len(shards) > reading.bad_shard_tolerance:
                raise DataError(
                    f"{shown(shard.path)} is bad: {problem}. That makes {bad} of the {len(shards)} shards in "
                    f"{shown(path)}. Restore it, or run preprocess with a --bad-shard-tolerance above "
                    f"{reading.bad_shard_tolerance:g}."
                ) from problem
            notice(f"skipped {shown(shard.path)}, bad shard {bad} of {len(shards)} shards: {problem}")
        else:
            yield from records


def read_tar(path: str, reading: Reading) -> Iterator[Record]:
    try:
        yield from _whole_shard(Shard(path, None), reading)
    except BadRecord as problem:
        raise DataError(f"{shown(path)}: {problem}.") from problem


def list_shards(manifest: str) -> list[Shard]:
    query = f"?{urlsplit(manifest).query}" if "://" in manifest and "?" in manifest else ""
    folder = "".join(manifest.removesuffix(query).rpartition("/")[:2])
    shards = []
    for number, line in numbered_lines(manifest):
        try:
            entry = parse_line(line)
            name = entry.get("shard") if isinstance(entry, dict) else None
            rows = entry.get("num_sequences", entry.get("num_chunks")) if name else None
            if not isinstance(name, str) or type(rows) is not int:
                raise BadRecord('a manifest has lines such as {"shard": "00000001", "num_sequences": 8192}')
            if name.startswith("/") or ".." in name.split("/") or "://" in name or "::" in name:
                raise BadRecord(f"the shard {name!r} is not within the manifest's folder")
        except BadRecord as problem:
            raise DataError(f"{shown(manifest)}, line {number}: {problem}.") from problem
        shards.append(Shard(f"{folder}{name.removesuffix('.tar')}.tar{query}", rows))
    return shards


def _whole_shard(shard: Shard, reading: Reading) -> list[Record]:
    for _ in range(_ATTEMPTS_AT_A_URL - 1 if "://" in shard.path else 0):
        try:
            return _read_shard(shard, reading)
        except READ_ERRORS:
            continue
    return _read_shard(shard, reading)


def _read_shard(shard: Shard, reading: Reading) -> list[Record]:
    records, rejected = [], []
    with open_bytes(shard.path) as file, tarfile.open(fileobj=file, mode="r|") as archive:
        for member in archive:
            name = member.name.removesuffix(".gz")
            is_row = name.endswith((".json", ".txt")) and not Path(name).name.startswith(".")  # macOS adds ._NAME
            if is_row and (content := archive.extractfile(member)) is not None:
                text = decompressed(io.BufferedReader(io.BytesIO(content.read()))).read()
                try:
                    records.append(_record(name, text.decode("utf-8-sig", "surrogateescape"), reading))
                except BadRecord as problem:
                    rejected.append((f"{shown(shard.path)}, member {member.name}", problem))
        # The library takes a missing or damaged header for the end. A true end is followed by zeros.
        rest = archive.fileobj.read(1 << 20)  # also reaches the checksum, if the archive is compressed
        if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
            raise EOFError("the archive is cut short or damaged")
    found = len(records) + len(rejected)
    if shard.rows is not None and found != shard.rows:
        raise BadRecord(f"it holds {found:,} rows, and the manifest says {shard.rows:,}")
    for place, reason in rejected:
        reading.reject(place, reason)
    return records


def _record(name: str, text: str, reading: Reading) -> Record:
    value = parse_line(text) if name.endswith(".json") else text
    if isinstance(value, dict):
        return tuple(reading.document(key, value[key]) for key in reading.choose_keys(value))
    reading.require_one_key(name)
    return (reading.document("the row", value),)
