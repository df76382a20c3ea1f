"""JSON Lines, with a document on each line, and plain text, with one in each file."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

from megatron_lite.data.readers.records import BadRecord, Reading, Record, is_unicode, require_keys
from megatron_lite.data.readers.streams import open_text, shown
from megatron_lite.utils.errors import DataError

_ARRAY_OF_RECORDS = re.compile(r"\[\s*(\{|$)")
_NOT_UTF8 = "the bytes are not UTF-8 (convert the file, with iconv for example)"


def read_json_lines(path: str, reading: Reading) -> Iterator[Record]:
    keys = None
    for number, line in numbered_lines(path):
        if keys is None and _ARRAY_OF_RECORDS.match(line):
            raise DataError(f"{shown(path)} is one JSON array, not a record on each line. Convert it: jq -c '.[]'")
        try:
            fields = parse_line(line)
            if isinstance(fields, list) and len(reading.keys) == 1:  # a bare row of ids
                yield (reading.document("the row", fields),)
                continue
            if not isinstance(fields, dict):
                raise BadRecord('this is not a JSON object such as {"text": "..."}')
            keys = keys or reading.choose_keys(fields)
            require_keys(keys, fields)
            yield tuple(reading.document(key, fields[key]) for key in keys)
        except BadRecord as problem:
            reading.reject(f"{shown(path)}, line {number}", problem)


def read_plain_text(path: str, reading: Reading) -> Iterator[Record]:
    reading.require_one_key(shown(path))
    with open_text(path) as file:
        text = file.read()
    if is_unicode(text):
        yield (text,)
    else:
        number = next(number for number, line in enumerate(text.split("\n"), 1) if not is_unicode(line))
        reading.reject(f"{shown(path)}, line {number}", BadRecord(_NOT_UTF8))


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    with open_text(path) as file:
        for number, line in enumerate(file, 1):
            if line := line.lstrip("\ufeff").strip():  # files joined with `cat` have byte-order marks inside
                yield number, line


def parse_line(line: str) -> Any:
    if not is_unicode(line):
        raise BadRecord(_NOT_UTF8)
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadRecord(
            f"this is not one line of JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        ) from None
    except (ValueError, RecursionError):
        raise BadRecord("this JSON is nested too deeply, or holds a number that is too long") from None


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is given twice has no value. That is an error only if the key is read."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        fields |= {key: BadRecord(f"the key {key!r} is given twice") for key in fields if counts[key] > 1}
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_mark_repeats)
