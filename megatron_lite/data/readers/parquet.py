"""Parquet, with a column of text or of token ids."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

from megatron_lite.data.readers.records import BadRecord, Reading, Record
from megatron_lite.data.readers.streams import open_raw, shown
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra


def read_parquet(path: str, reading: Reading) -> Iterator[Record]:
    arrow = import_extra("pyarrow", extra="parquet", needed_for="Reading Parquet")
    parquet = import_extra("pyarrow.parquet", extra="parquet", needed_for="Reading Parquet")
    with ExitStack() as stack:
        file = stack.enter_context(open_raw(path))
        if not file.seekable():  # the table of contents is at the end
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            file = copy
        try:
            table = parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)
            keys = reading.choose_keys(table.schema_arrow.names)
            batches = table.iter_batches(batch_size=256, columns=keys)
            rows = (row for batch in batches for row in zip(*(batch[key] for key in keys), strict=True))
            number = 0
            for number, row in enumerate(rows, 1):
                try:
                    yield tuple(reading.document(key, _value(cell)) for key, cell in zip(keys, row, strict=True))
                except BadRecord as problem:
                    reading.reject(f"{shown(path)}, row {number}", problem)
            if number != table.metadata.num_rows:
                raise BadRecord(f"it gave {number:,} of its {table.metadata.num_rows:,} rows")
        except (arrow.ArrowException, BadRecord) as problem:
            raise DataError(f"{shown(path)} cannot be read as Parquet: {problem}") from problem


def _value(cell: Any) -> Any:
    if (elements := getattr(cell, "values", None)) is not None and str(elements.type).startswith(("int", "uint")):
        return elements.to_numpy(zero_copy_only=False)  # floats, and so refused, if an element is null
    try:
        return cell.as_py()
    except UnicodeDecodeError:
        raise BadRecord("the bytes are not UTF-8") from None
