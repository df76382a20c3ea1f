"""Copies of remote files in the cache, since token files are mapped from a local disk."""

import shutil
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import unquote

from megatron_lite.data.cache import Cache
from megatron_lite.data.readers import files_beside, reading_of
from megatron_lite.data.readers.remote import ATTEMPTS_AT_A_URL, shown, version_of
from megatron_lite.data.readers.streams import open_raw
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import atomic_path

Versions = dict[str, dict[str, str]]  # by URL


def download(urls: Sequence[str], cache: Cache) -> list[str]:
    """The local path of each input, with the files that belong to it beside it. A changed file is fetched anew."""
    with ThreadPoolExecutor(16) as pool:
        groups = list(pool.map(_versions, urls))
    return [str(_fetch(url, versions, cache)) for url, versions in zip(urls, groups, strict=True)]


def _versions(url: str) -> Versions:
    required, optional = files_beside(url)
    versions = {}
    for each in [url, *required, *optional]:
        with reading_of(each):
            if (version := version_of(each)) is not None:
                versions[each] = version
            elif each not in optional:
                raise DataError(f"{shown(each)} does not exist, or may not be read.")
    return versions


def _fetch(url: str, versions: Versions, cache: Cache) -> Path:
    folder = shown(url).rpartition("/")[0]

    def local(stem: Path, each: str) -> Path:
        parts = unquote(shown(each).removeprefix(folder)).split("/")
        return stem.joinpath(*(part for part in parts if part != ".."))

    def load(stem: Path) -> Path:
        for each, version in versions.items():
            if int(version.get("size", size := local(stem, each).stat().st_size)) != size:
                raise DataError(f"{local(stem, each)} is not as large as the server says. Try again.")
        return local(stem, url)

    def build(stem: Path) -> None:
        for abandoned in stem.rglob(".*.partial"):
            abandoned.unlink()
        for each, version in versions.items():
            _copy(each, local(stem, each), version.get("size"))

    # A signed URL changes while its file does not. But if the server tells only sizes, a query may choose the file.
    key = {shown(each) if version.keys() - {"size"} else each: version for each, version in versions.items()}
    return cache.fetch("download", key, load, build, f"Downloading {shown(url)}")


def _copy(url: str, path: Path, size: str | None) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    for attempts_left in reversed(range(ATTEMPTS_AT_A_URL)):
        try:
            with atomic_path(path) as scratch, scratch.open("wb") as copy, open_raw(url) as file:
                shutil.copyfileobj(file, copy, 1 << 20)
                if size is not None and copy.tell() != int(size):
                    raise OSError(f"it ended after {copy.tell():,} of {int(size):,} bytes")
            return
        except OSError as error:
            if error.errno is not None:  # the local disk's
                raise
            if not attempts_left:
                raise DataError(f"Cannot download {shown(url)}: {error}. Check the address, and try again.") from error
