"""Reading a corpus as records, with the reader of each file chosen by its name."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from megatron_lite.data.readers.arrays import ARRAY_ENDINGS, companions, read_array
from megatron_lite.data.readers.finding import ENDINGS, JSON_ENDINGS, MANIFEST, TEXT_ENDINGS, find_inputs, format_of
from megatron_lite.data.readers.parquet import read_arrow, read_parquet
from megatron_lite.data.readers.records import BadRecord, Document, Item, Labelled, Reading, Record
from megatron_lite.data.readers.remote import shown, split_query
from megatron_lite.data.readers.streams import READ_ERRORS
from megatron_lite.data.readers.tar import TAR_ENDINGS, list_shards, read_manifest, read_tar
from megatron_lite.data.readers.text import read_json_lines, read_plain_text
from megatron_lite.utils.errors import DataError

__all__ = [
    "Document",
    "Labelled",
    "Reading",
    "Record",
    "files_beside",
    "find_inputs",
    "is_plain_text",
    "is_token_array",
    "read_placed_records",
    "read_records",
    "reading_of",
]

Reader = Callable[[str, Reading], Iterator[Item]]

_READERS: dict[str | None, Reader] = {
    **dict.fromkeys(JSON_ENDINGS, read_json_lines),
    **dict.fromkeys(TEXT_ENDINGS, read_plain_text),
    **dict.fromkeys(TAR_ENDINGS, read_tar),
    **dict.fromkeys(ARRAY_ENDINGS, read_array),
    ".parquet": read_parquet,
    ".arrow": read_arrow,
    MANIFEST: read_manifest,
}


def read_records(inputs: Iterable[str], reading: Reading) -> Iterator[Record]:
    yield from (record for _, record in read_placed_records(inputs, reading))
    reading.report_skipped()


def read_placed_records(inputs: Iterable[str], reading: Reading) -> Iterator[tuple[str, Record]]:
    """Each usable record with its place. The caller ends with `reading.report_skipped()`."""
    readers = [(path, _reader_for(path)) for path in inputs]  # a wrong name is found before hours of work
    for path, reader in readers:
        with reading_of(path):
            for place, record in reader(path, reading):
                if isinstance(record, BadRecord):
                    reading.reject(place, record)
                elif not any(map(len, record)):
                    reading.skip("empty documents", place)
                else:
                    reading.met.update("text" if isinstance(document, str) else "ids" for document in record)
                    yield place, record


def files_beside(path: str) -> tuple[list[str], list[str]]:
    """The other files that decide what an input holds: those that must exist, and those that may."""
    if _reader_for(path) is read_manifest:
        with reading_of(path):
            return [shard.path for shard in list_shards(path)], []
    base, query = split_query(path)
    return [], [other + query for other in companions(base).values()]


def is_plain_text(path: str) -> bool:
    return format_of(path) in TEXT_ENDINGS


def is_token_array(path: str) -> bool:
    return format_of(path) in ARRAY_ENDINGS


@contextmanager
def reading_of(path: str) -> Iterator[None]:
    """Name the file in any error of the system or of a library."""
    try:
        yield
    except READ_ERRORS as error:
        reason = getattr(error, "strerror", None) or error
        name = getattr(error, "filename", None) or shown(path)
        raise DataError(f"Cannot read {name}: {reason}. Check that it is whole and that you may read it.") from error
    except MemoryError:
        raise DataError(f"A record of {shown(path)} does not fit in memory. Divide it, or remove it.") from None


def _reader_for(path: str) -> Reader:
    if (reader := _READERS.get(format_of(path))) is None:
        raise DataError(
            f"The name of {shown(path)} does not tell its format. Give it one of the endings {', '.join(ENDINGS)}. "
            "Text, JSON and tar files may be compressed."
        )
    return reader
