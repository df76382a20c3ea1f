"""Finding the files of a raw corpus, and choosing the reader of each by its name."""

import glob
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path, PurePosixPath

from megatron_lite.data.readers.headerless import companions, read_headerless
from megatron_lite.data.readers.parquet import read_parquet
from megatron_lite.data.readers.records import Document, Reading, Record
from megatron_lite.data.readers.shards import list_shards, read_manifest, read_tar
from megatron_lite.data.readers.streams import COMPRESSIONS, READ_ERRORS, shown
from megatron_lite.data.readers.text import read_json_lines, read_plain_text
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

__all__ = ["Document", "Reading", "Record", "files_behind", "find_inputs", "is_plain_text", "read_records"]

Reader = Callable[[str, Reading], Iterator[Record]]

_MANIFEST = "manifest.jsonl"
_READERS: dict[str, Reader] = {
    ".jsonl": read_json_lines,
    ".ndjson": read_json_lines,
    ".json": read_json_lines,
    ".txt": read_plain_text,
    ".text": read_plain_text,
    ".md": read_plain_text,
    ".parquet": read_parquet,
    ".tar": read_tar,
    ".bin": read_headerless,
}
_KNOWN = f"{', '.join(_READERS)} (also compressed)"


def find_inputs(name: str) -> list[str]:
    """The files that a path, a folder, a glob or a URL stands for, in the order of their names."""
    if "://" in name:
        return [name]
    name = os.path.expanduser(name)
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    if not matches:
        raise DataError(f"{name} does not exist: no file, folder or .bin/.idx pair matches it (from {Path.cwd()}).")
    files = [file for match in matches for file in (_in_folder(match) if os.path.isdir(match) else [match])]
    return list(dict.fromkeys(files))  # `**` matches a folder and its files too


def read_records(inputs: Iterable[str], reading: Reading) -> Iterator[Record]:
    readers = [(path, _required_reader(path)) for path in inputs]  # a wrong name is found before hours of work
    for path, reader in readers:
        try:
            yield from reader(path, reading)
        except READ_ERRORS as error:
            raise _unreadable(path, error) from error


def files_behind(path: str) -> list[Path]:
    """Every local file whose bytes decide what an input holds."""
    reader = _required_reader(path)
    if reader is read_headerless:
        return [Path(path), *filter(Path.exists, companions(Path(path)))]
    try:
        return [Path(path), *(Path(shard.path) for shard in (list_shards(path) if reader is read_manifest else []))]
    except READ_ERRORS as error:
        raise _unreadable(path, error) from error


def is_plain_text(path: str) -> bool:
    return _reader_for(path) is read_plain_text


def _reader_for(path: str) -> Reader | None:
    name = PurePosixPath(shown(path).lower())
    if name.suffix in COMPRESSIONS:
        name = name.with_suffix("")
        if name.suffix in (".bin", ".parquet"):  # these are read in place
            return None
    return read_manifest if name.name.endswith(_MANIFEST) else _READERS.get(name.suffix)


def _required_reader(path: str) -> Reader:
    reader = _reader_for(path)
    if reader is None:
        raise DataError(f"The name of {shown(path)} does not tell its format. Give it one of the endings {_KNOWN}.")
    if reader is read_headerless and "://" in path:
        raise DataError(f"{shown(path)} is a bare token array, which is read only from a local disk. Download it.")
    return reader


def _in_folder(folder: str) -> list[str]:
    if os.path.isfile(manifest := os.path.join(folder, _MANIFEST)):
        return [manifest]
    files = sorted(filter(os.path.isfile, glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)))
    # A dataset's folder also holds its card, its metadata, and token files that were made from it.
    kinds = {file: reader for file in files if (reader := _reader_for(file)) and reader is not read_headerless}
    records = [file for file, reader in kinds.items() if reader is not read_plain_text and not _is_metadata(file)]
    chosen = [file for file in kinds if not (_is_metadata(file) or (records and _is_card(file)))]
    if not chosen:
        raise DataError(
            f"The folder {folder} holds no text, JSON Lines, Parquet or tar file. Name a token file by its own path."
        )
    if others := sorted(set(files) - set(chosen)):
        notice(f"{len(others):,} of the {len(files):,} files in {folder} are not read as data, such as {others[0]}")
    return chosen


def _is_metadata(file: str) -> bool:
    return Path(file).name in ("metadata.json", "dataset_info.json", "dataset_infos.json", "state.json")


def _is_card(file: str) -> bool:
    return Path(file).stem.lower() in ("readme", "license")


def _unreadable(path: str, error: Exception) -> DataError:
    reason = getattr(error, "strerror", None) or error
    return DataError(f"Cannot read {shown(path)}: {reason}. Check that it is whole and that you may read it.")
