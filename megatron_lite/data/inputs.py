"""The files that a path in the config stands for, and the checks that token files get before they are read."""

import glob
import os
from dataclasses import dataclass
from functools import cached_property
from os.path import exists
from pathlib import Path
from typing import Any, Self

from megatron_lite.config.data import DataConfig
from megatron_lite.data.cache import Cache, long_phase
from megatron_lite.data.downloads import download
from megatron_lite.data.fingerprints import digest_of_file
from megatron_lite.data.readers import files_beside, find_inputs
from megatron_lite.data.readers.remote import is_url, shown
from megatron_lite.data.source import Source, check_ids
from megatron_lite.data.token_file import FileSummary, TokenFile, bin_and_idx
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError


@dataclass(frozen=True)
class Inputs:
    name: str
    paths: list[str]  # local
    cache: Cache

    @classmethod
    def find(cls, given: str, data: DataConfig) -> Self:
        if is_url(given):
            cache = Cache(data.data_cache_dir)
            return cls(shown(given), download(find_inputs(given), cache), cache)
        paths = [f"{prefix}.bin"] if (prefix := pair_named(given)) else find_inputs(given)
        return cls(shown(given), paths, Cache(data.data_cache_dir, Path(paths[0]).parent))

    @property
    def raw_files(self) -> frozenset[Path]:
        return frozenset(map(Path.resolve, self._files))

    def content(self) -> list[Any]:
        """For the key of a cache entry."""
        files, doing = self._files, f"Fingerprinting {self.name}"
        try:
            digests = self.cache.about_files(files, lambda: [digest_of_file(file) for file in files], doing)
        except OSError as error:
            raise DataError(f"Cannot read {error.filename}, a file of {self.name}: {error.strerror}.") from error
        return [digests, [Path(path).suffixes for path in self.paths]]

    @cached_property
    def _files(self) -> list[Path]:
        return [Path(file) for path in self.paths for file in _files_of(path)]


def origin_of_tokens(name: str, tokenizer: Tokenizer) -> dict[str, str]:
    """What `inspect` says of a cache entry."""
    return {"source": os.path.abspath(name) if exists(name) else name, "tokenizer": tokenizer.saved_type}


def pair_named(name: str) -> Path | None:
    """The prefix of the `.bin`/`.idx` pair that a name stands for, with or without its extension, if it is one."""
    bare = name.removesuffix(".bin") if name.endswith(".bin") else name.removesuffix(".idx")
    for prefix in (Path(name), Path(bare)):
        if all(map(exists, bin_and_idx(prefix))):
            return prefix
    if exists(name) and name.endswith((".bin", ".bin.idx")):
        return None  # an array that needs no such index
    if (name != bare or not exists(name)) and any(map(exists, bin_and_idx(Path(bare)))):
        missing = next(path for path in bin_and_idx(Path(bare)) if not path.exists())
        alone = f" If {bare}.bin is a bare array of ids, give its full name." if missing.suffix == ".idx" else ""
        raise DataError(f"Cannot read {missing}: it does not exist. Copy both files of the pair again.{alone}")
    if not exists(name) and (meant := sorted(glob.glob(f"{glob.escape(name)}_*_document.idx"))):
        raise DataError(f"{name} does not exist. Did you mean {meant[-1].removesuffix('.idx')}?")
    return None


def _files_of(path: str) -> list[str]:
    required, optional = files_beside(path)
    return [path, *required, *filter(exists, optional)]


def checked_source(
    name: str, file: TokenFile, cache: Cache, data: DataConfig, vocab_size: int, labels: bool = False, key: Any = ()
) -> Source:
    paths = [each.path for each in file.files]
    summary = FileSummary(
        *cache.about_files(paths, lambda: list(file.summarize()), f"Checking {name}", FileSummary._fields, key)
    )
    file.expect(summary)
    check_ids(name, 0 if labels else summary.lowest_id, summary.highest_id, vocab_size)
    if data.mmap_warmup:
        with long_phase(f"Reading {name} into the page cache"):
            file.warm_up()
    return Source(name, file, summary.fingerprint, cache)
