"""Files behind URLs, through fsspec."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra

ATTEMPTS_AT_A_URL = 3

_ABSENT = (403, 404, 410)  # a bucket that may not be listed answers 403 for a key that it lacks
_VERSION_FIELDS = ("size", "ETag", "etag", "Last-Modified", "LastModified", "mtime", "updated", "blob_id")


def is_url(path: str) -> bool:
    return "://" in path


def shown(path: str) -> str:
    """A path, or a URL without the user and the query, which give access to a file and are no part of its name."""
    if not is_url(path):
        return path
    url = urlsplit(path)
    return f"{url.scheme}://{url.netloc.rpartition('@')[2]}{url.path}"


def split_query(path: str) -> tuple[str, str]:
    """A name made from another goes before the query, so that it keeps the same access token."""
    base, mark, query = path.partition("?") if path.startswith(("http://", "https://")) else (path, "", "")
    return base, mark + query


def open_url(url: str) -> Any:
    with _file_system(url) as (system, location):
        # Without a block size HTTP is one streamed request, which also servers without range requests can answer.
        return system.open(location, "rb", **({"block_size": 0} if url.startswith("http") else {}))


def version_of(url: str) -> dict[str, str] | None:
    """What the server says that changes with a file's content; None if there is no such file."""
    with _file_system(url) as (system, location):
        attempts = ATTEMPTS_AT_A_URL
        while True:
            try:
                info = system.info(location)
            except FileNotFoundError as error:  # over HTTP this stands for any failure
                if not url.startswith("http") or getattr(error.__cause__, "status", None) in _ABSENT:
                    return None
                if not (attempts := attempts - 1):
                    raise
            else:
                is_folder = info["type"] == "directory" or info.get("mimetype") == "text/html"
                return None if is_folder else {key: str(info[key]) for key in _VERSION_FIELDS if info.get(key)}


def is_glob(url: str) -> bool:
    return bool(re.search(r"[*?\[]", split_query(url)[0].split("/", 3)[-1]))


def list_url(url: str) -> list[str]:
    """The files that match a glob, or those in a folder at any depth. Over HTTP this follows an index page's links."""
    base, query = split_query(url)
    with _file_system(base) as (system, location):
        options = {"on_error": "raise"} if url.startswith("http") else {}  # or a folder that fails would seem empty
        try:
            entries = (system.glob if is_glob(base) else system.find)(location, detail=True, **options)
        except FileNotFoundError:
            return []
        names = [name for name, entry in entries.items() if entry["type"] == "file" and not split_query(name)[1]]
    site = "/".join(base.split("/")[:3])
    root = system._strip_protocol(site + "/").rstrip("/")  # some file systems keep the host in a name, and some do not
    visible = [name for name in names if "/." not in name.removeprefix(location.rpartition("/")[0])]
    return sorted(f"{site}/{name.removeprefix(root).lstrip('/')}{query}" for name in visible)


def without_url(error: Exception) -> str:
    """Only the kind of an error, since its text repeats the URL with its credentials."""
    cause = error.__cause__ or error
    status = getattr(cause, "status", None)
    return f"HTTP {status}" if status else type(cause).__name__


@contextmanager
def _file_system(url: str) -> Iterator[tuple[Any, str]]:
    fsspec = import_extra("fsspec", extra="remote", needed_for="Reading a URL")
    try:
        found = fsspec.core.url_to_fs(url)
    except (ImportError, ValueError) as error:
        raise DataError(f"Cannot open {shown(url)}: {error}") from error
    try:
        yield found
    except Exception as error:
        raise OSError(without_url(error)) from error
