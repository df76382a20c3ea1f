"""Which files a path, a folder, a glob or a URL stands for."""

import glob
import os
import re
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath

from megatron_lite.data.readers.arrays import ARRAY_ENDINGS, companions
from megatron_lite.data.readers.remote import is_glob, is_url, list_url, shown, split_query, version_of
from megatron_lite.data.readers.streams import ending, is_compressed
from megatron_lite.data.readers.tar import TAR_ENDINGS
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

MANIFEST = "manifest.jsonl"
JSON_ENDINGS = (".jsonl", ".ndjson", ".json")
TEXT_ENDINGS = (".txt", ".text", ".md")
ENDINGS = (*JSON_ENDINGS, *TEXT_ENDINGS, ".parquet", ".arrow", *TAR_ENDINGS, *ARRAY_ENDINGS)

_METADATA = ("metadata.json", "dataset_info.json", "dataset_infos.json", "state.json", "dataset_dict.json")
_ABOUT_TOKENS = re.compile(
    r"(readme|license)\..*|merges\.txt|dataset_statistics\.txt|.*(config|tokens|tokenizer|vocab|stat|meta|map).*\.json"
)
_SAMPLE_INDEX = re.compile(r".*(_idx|_index|indexmap.*)\.npy")  # what NeoX and Megatron cache beside the data
_HELD_OUT = re.compile(r"(?<![a-z])(val|valid|validation|dev|test)(?![a-z])")


def find_inputs(name: str) -> list[str]:
    """The files in the order of their names, without the indexes and masks that belong to them."""
    try:
        return _at_url(name) if is_url(name) else _on_disk(os.path.expanduser(name))
    except OSError as error:
        raise DataError(f"Cannot read {shown(name)}: {error}. Check the address and that you may read it.") from error


def format_of(path: str) -> str | None:
    """One of the ENDINGS, or MANIFEST."""
    kind = ending(path)
    if is_compressed(path) and kind in (*ARRAY_ENDINGS, ".parquet", ".arrow"):  # these are read in place
        return None
    name = _base_name(path)
    if (name.rpartition(".")[0] if is_compressed(path) else name).endswith(MANIFEST):
        return MANIFEST
    return kind if kind in ENDINGS else None


def labels_beside(path: str) -> str | None:
    """Where `preprocess` would have written the labels of one of its outputs."""
    found = re.fullmatch(r"(.*)_(text|input_ids)_document\.bin", path)
    return found and f"{found[1]}_labels_document.bin"


def _on_disk(name: str) -> list[str]:
    if os.path.isfile(f"{name}.bin") and not os.path.exists(name):
        return [f"{name}.bin"]
    matches = [name] if os.path.exists(name) else sorted(glob.glob(name, recursive=True))
    matches = matches or sorted(glob.glob(f"{name}.bin", recursive=True))  # a glob of prefixes
    if not matches:
        raise DataError(f"{name} does not exist: no file, folder or .bin/.idx pair matches it (from {Path.cwd()}).")
    files = [file for match in matches for file in (_in_local_folder(match) if os.path.isdir(match) else [match])]
    return _without_companions(list(dict.fromkeys(files)), os.path.exists)  # `**` matches a folder and its files too


def _at_url(url: str) -> list[str]:
    def exists(other: str) -> bool:
        return version_of(other) is not None

    base, query = split_query(url)
    if is_glob(url):
        files = list_url(url) or list_url(f"{base}.bin{query}")
    elif format_of(url) is not None or base.endswith(".idx"):
        files = [url]
    elif not base.endswith("/") and exists(f"{base}.bin{query}"):
        files = [f"{base}.bin{query}"]
    elif not base.endswith("/") and exists(url):
        return [url]
    else:
        files = list_url(f"{base.rstrip('/')}/{query}")
        manifest = f"{base.rstrip('/')}/{MANIFEST}{query}"
        files = [manifest] if manifest in files else files and _in_folder(shown(url), files)
    if not files:
        raise DataError(f"{shown(url)} does not exist: no file, folder or .bin/.idx pair matches it.")
    return _without_companions(files, exists)


def _in_local_folder(folder: str) -> list[str]:
    if os.path.isfile(manifest := os.path.join(folder, MANIFEST)):
        return [manifest]
    files = sorted(filter(os.path.isfile, glob.glob(os.path.join(glob.escape(folder), "**"), recursive=True)))
    return _in_folder(folder, files)


def _in_folder(folder: str, files: Sequence[str]) -> list[str]:
    """A dataset's folder also holds its card, its metadata, and other forms of the same data. One form is read."""

    def of_kind(*kinds: str) -> list[str]:
        return [file for file in files if format_of(file) in kinds and _base_name(file) not in _METADATA]

    records = of_kind(*JSON_ENDINGS, MANIFEST, ".parquet", ".tar")
    raw = sorted(records + [file for file in of_kind(*TEXT_ENDINGS) if not (records and _is_card(file))])
    arrays = [file for file in of_kind(*ARRAY_ENDINGS) if not _SAMPLE_INDEX.fullmatch(_base_name(file))]
    others = [
        *([file for file in arrays if ending(file) == kind] for kind in ARRAY_ENDINGS),
        [file for file in of_kind(".arrow") if not _base_name(file).startswith("cache-")],
        of_kind(*TAR_ENDINGS),
    ]
    if any(others) and all(_ABOUT_TOKENS.fullmatch(_base_name(file)) for file in raw):
        raw = []
    if not (chosen := raw or next(filter(None, others), [])):
        raise DataError(f"The folder {folder} holds no file with one of the endings {', '.join(ENDINGS)}.")
    if raw and arrays:
        notice(f"{folder} holds raw data, which is read, and token files, which are not; a glob can name those")
    if not raw:
        chosen += [file for file in files if _base_name(file).endswith(".idx") and chosen[0] in arrays]
    if left := sorted(set(files) - set(chosen) - _companions_of(chosen)):
        notice(f"{len(left):,} of the {len(files):,} files in {folder} are not read as data, such as {shown(left[0])}")
    return chosen


def _without_companions(files: list[str], exists: Callable[[str], bool]) -> list[str]:
    """An `.idx` stands for its `.bin`, so that a shard that has lost either half is noticed."""
    files = list(dict.fromkeys(map(_bin_of_index, files)))
    bins = [split_query(file) for file in files if format_of(file) == ".bin"]
    unwanted = _companions_of(files) | {f"{labels_beside(base)}{query}" for base, query in bins}
    if bins:
        unwanted |= {file for file in files if _SAMPLE_INDEX.fullmatch(_base_name(file))}
    files = [file for file in files if file not in unwanted]
    if len(bins) > 1:
        indexed = {base: exists(companions(base)["index"] + query) for base, query in bins}
        if any(indexed.values()) and not all(indexed.values()):
            bare = shown(min(base for base in indexed if not indexed[base]))
            raise DataError(f"{bare} has no .idx, unlike the shards beside it. Restore that, or leave the shard out.")
    arrays = [file for file in files if format_of(file) in ARRAY_ENDINGS]
    if (held_out := [file for file in arrays if _HELD_OUT.search(_base_name(file))]) and len(held_out) < len(arrays):
        notice(f"{shown(held_out[0])} is read with the other shards; if it is held out, name them with a glob")
    return files


def _bin_of_index(file: str) -> str:
    base, query = split_query(file)
    return f"{base.removesuffix('.idx').removesuffix('.bin')}.bin{query}" if base.endswith(".idx") else file


def _companions_of(files: Sequence[str]) -> set[str]:
    return {other + query for base, query in map(split_query, files) for other in companions(base).values()}


def _base_name(file: str) -> str:
    return PurePosixPath(shown(file)).name.lower()


def _is_card(file: str) -> bool:
    return PurePosixPath(_base_name(file)).stem in ("readme", "license")
