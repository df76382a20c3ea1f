"""Look at a dataset's first row, to tell what it holds."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile
from typing import Any

from megatron_lite.data.readers import Reading, Record, read_placed_records
from megatron_lite.data.readers.finding import JSON_ENDINGS, format_of
from megatron_lite.utils.errors import DataError


def has_fields(path: str) -> bool:
    return format_of(path) in (*JSON_ENDINGS, ".parquet", ".arrow")


def first_fields(inputs: Sequence[str]) -> dict[str, Any]:
    """Empty if there is no such row. Whatever is wrong with the file is reported when it is read in earnest."""
    found: dict[str, Any] = {}

    def keep(fields: Mapping[str, Any]) -> Record:
        found.update(fields)
        return ("row",)

    with suppress(DataError):
        next(read_placed_records(takewhile(has_fields, inputs), Reading([None], 0, 0, parse=keep)), None)
    return found
