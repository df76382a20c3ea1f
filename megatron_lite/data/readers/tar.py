"""Tar files, alone or as the shards of a manifest, as open_lm writes them."""

import io
import tarfile
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from megatron_lite.data.readers.parquet import parquet_records
from megatron_lite.data.readers.records import BadRecord, Item, Reading, Record
from megatron_lite.data.readers.remote import ATTEMPTS_AT_A_URL, is_url, shown, split_query
from megatron_lite.data.readers.streams import READ_ERRORS, as_text, decompressed, ending, is_compressed, open_bytes
from megatron_lite.data.readers.text import json_records, numbered_lines, parse_line, text_record
from megatron_lite.utils.errors import DataError

TAR_ENDINGS = (".tar", ".tgz", ".txz", ".tbz2", ".tzst")

_DEEPEST = 3  # archives within archives

_Member = tuple[str, Record | BadRecord | None]  # None for one that is not data


class TarShard(NamedTuple):
    path: str
    rows: int  # as the manifest promises


def read_manifest(path: str, reading: Reading) -> Iterator[Item]:
    """A shard counts whole or not at all, and no more than the tolerated share of them may be bad."""
    shards, bad = list_shards(path), 0
    for shard in shards:
        may_be_skipped = (bad + 1) / len(shards) <= reading.bad_shard_tolerance
        members = _counted(_members_with_retries(shard.path, reading), shard.rows)
        try:
            yield from _data(list(members) if may_be_skipped else members, reading)
        except (*READ_ERRORS, BadRecord) as problem:
            bad += 1
            if not may_be_skipped:
                raise DataError(
                    f"{shown(shard.path)} is bad: {problem}. That makes {bad} of the {len(shards)} shards in "
                    f"{shown(path)}. Restore it, or run preprocess with a --bad-shard-tolerance above "
                    f"{reading.bad_shard_tolerance:g}."
                ) from problem
            reading.remark(f"skipped {shown(shard.path)}, bad shard {bad} of {len(shards)} shards: {problem}")


def read_tar(path: str, reading: Reading) -> Iterator[Item]:
    return _data(_members_with_retries(path, reading), reading)


def list_shards(manifest: str) -> list[TarShard]:
    base, query = split_query(manifest)
    folder = "".join(base.rpartition("/")[:2])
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
        shards.append(TarShard(f"{folder}{name.removesuffix('.tar')}.tar{query}", rows))
    return shards


def _data(members: Iterable[_Member], reading: Reading) -> Iterator[Item]:
    for place, record in members:
        if record is None:
            reading.skip("tar members that are not text, JSON, Parquet or tar", place)
        else:
            yield place, record


def _counted(members: Iterable[_Member], promised: int) -> Iterator[_Member]:
    found = 0
    for place, record in members:
        found += record is not None
        yield place, record
    if found != promised:
        raise BadRecord(f"it holds {found:,} rows, and the manifest says {promised:,}")


def _members_with_retries(path: str, reading: Reading) -> Iterator[_Member]:
    given = 0
    for attempts_left in reversed(range(ATTEMPTS_AT_A_URL if is_url(path) else 1)):
        try:
            with open_bytes(path) as file:
                for member in islice(_members(file, shown(path), reading, depth=1), given, None):
                    given += 1
                    yield member
            return
        except READ_ERRORS:
            if not attempts_left:
                raise


def _members(file: Any, name: str, reading: Reading, depth: int) -> Iterator[_Member]:
    with tarfile.open(fileobj=file, mode="r|") as archive:
        while (member := archive.next()) is not None:
            archive.members.clear()  # type: ignore[attr-defined]  # it would keep every header
            base = PurePosixPath(member.name).name
            if member.isdir() or base.startswith("._"):  # macOS stores a file's attributes as ._NAME
                continue
            place = f"{name}, member {member.name}"
            if not member.isfile() or base.startswith("."):
                yield place, None
                continue
            try:
                yield from _member(archive.extractfile(member), base, place, reading, depth)
            except READ_ERRORS as error:
                raise OSError(f"member {member.name}: {error}") from error
        # The library takes a missing or damaged header for the end. A true end is followed by zeros.
        rest = archive.fileobj.read(1 << 20)  # also reaches the checksum, if the archive is compressed
        if len(rest) < tarfile.BLOCKSIZE or rest.strip(b"\0"):
            raise EOFError("the archive is cut short or damaged")


def _member(packed: Any, base: str, place: str, reading: Reading, depth: int) -> Iterator[_Member]:
    kind = ending(base)
    is_card = kind != ".txt" and base.lower().startswith(("readme.", "license."))
    if kind in (".json", ".jsonl", ".ndjson"):
        yield from json_records(as_text(decompressed(packed)), place, reading)
    elif kind in (".txt", ".text", ".md") and not is_card:
        yield text_record(as_text(decompressed(packed), newline=""), place, reading)
    elif kind == ".parquet":
        yield from parquet_records(decompressed(packed), place, reading)
    elif depth < _DEEPEST and (kind in TAR_ENDINGS or is_compressed(base)) and _is_tar(file := decompressed(packed)):
        yield from _members(file, place, reading, depth + 1)  # OpenWebText's are named NAME_data.xz
    else:
        yield place, None


def _is_tar(file: io.BufferedReader) -> bool:
    return file.peek(tarfile.BLOCKSIZE)[257:262] == b"ustar"
