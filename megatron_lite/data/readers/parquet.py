"""Parquet and Arrow, with a column of text or of token ids."""

import shutil
import tempfile
from collections.abc import Iterable, Iterator
from typing import Any

from megatron_lite.data.limits import longest_line
from megatron_lite.data.readers.labels import LABEL_FIELDS, record_of
from megatron_lite.data.readers.records import BadRecord, Item, Reading
from megatron_lite.data.readers.remote import shown
from megatron_lite.data.readers.streams import open_raw
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra


def read_parquet(path: str, reading: Reading) -> Iterator[Item]:
    with open_raw(path) as file:
        yield from parquet_records(file, shown(path), reading)


def parquet_records(file: Any, name: str, reading: Reading) -> Iterator[Item]:
    arrow = import_extra("pyarrow", extra="parquet", needed_for="Reading Parquet")
    parquet = import_extra("pyarrow.parquet", extra="parquet", needed_for="Reading Parquet")
    if not file.seekable():  # the table of contents is at the end
        with tempfile.TemporaryFile() as copy:
            shutil.copyfileobj(file, copy)
            yield from parquet_records(copy, name, reading)
        return
    try:
        table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
        keys, columns = _columns(table.schema_arrow, reading)
        rows = 0
        for item in _records(
            table.iter_batches(batch_size=256, columns=columns), keys, table.schema_arrow, name, reading
        ):
            rows += 1
            yield item
        if rows != table.metadata.num_rows:
            raise BadRecord(f"it gave {rows:,} of its {table.metadata.num_rows:,} rows")
    except (arrow.ArrowException, BadRecord) as problem:
        raise DataError(f"{name} cannot be read as Parquet: {problem}") from problem


def read_arrow(path: str, reading: Reading) -> Iterator[Item]:
    """Arrow's stream format, in which Hugging Face's `datasets` saves to disk."""
    arrow = import_extra("pyarrow", extra="parquet", needed_for="Reading Arrow")
    with open_raw(path) as file:
        if file.peek(6).startswith(b"ARROW1"):  # its file format is a stream between a prefix and a footer
            file.read(8)
        try:
            stream = arrow.ipc.open_stream(file)
            keys, columns = _columns(stream.schema, reading)
            yield from _records((batch.select(columns) for batch in stream), keys, stream.schema, shown(path), reading)
        except (arrow.ArrowException, BadRecord) as problem:
            raise DataError(f"{shown(path)} cannot be read as Arrow: {problem}") from problem


def _columns(schema: Any, reading: Reading) -> tuple[list[str], list[str]]:
    """The columns that hold the documents, and all that are read."""
    keys = reading.choose_keys(schema.names)
    has_ids = any("list" in str(field.type) for field in schema if field.name in keys)
    columns = list(dict.fromkeys([*keys, *(key for key in LABEL_FIELDS if has_ids and key in schema.names)]))
    if repeated := [key for key in columns if schema.names.count(key) > 1]:
        raise BadRecord(f"it has two columns named '{repeated[0]}'")
    return keys, columns


def _records(batches: Iterable[Any], keys: list[str], schema: Any, name: str, reading: Reading) -> Iterator[Item]:
    unread, longest = dict.fromkeys(schema.names), longest_line()
    rows = ((batch.schema.names, cells) for batch in batches for cells in zip(*batch.columns, strict=True))
    for number, (columns, cells) in enumerate(rows, 1):
        try:
            fields = unread | {key: _value(cell, longest) for key, cell in zip(columns, cells, strict=True)}
            record = record_of(fields, keys, reading)
        except BadRecord as problem:
            yield f"{name}, row {number}", problem
        else:
            yield f"{name}, row {number}", record


def _value(cell: Any, longest: int) -> Any:
    """Or a BadRecord, which is an error only if the column is used."""
    elements = getattr(cell, "values", None)
    content = cell.as_buffer() if hasattr(cell, "as_buffer") else elements
    if content is not None and len(content) > longest:
        return BadRecord(f"a value is longer than {longest:,}, which is the limit for a record")
    if elements is not None and str(elements.type).startswith(("int", "uint")) and not elements.null_count:
        return elements.to_numpy(zero_copy_only=False)
    try:
        value = _without_absent_fields(cell.as_py())
        return value.decode() if isinstance(value, bytes) else value  # some writers store text as binary
    except UnicodeDecodeError:
        return BadRecord("the bytes are not UTF-8")


def _without_absent_fields(value: Any) -> Any:
    """A struct has every field that any row gave it, and null for those that this row did not."""
    if isinstance(value, dict):
        return {key: _without_absent_fields(each) for key, each in value.items() if each is not None}
    return list(map(_without_absent_fields, value)) if isinstance(value, list) else value
