"""JSON Lines, with a document on each line, and plain text, with one in each file."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, TextIO

from megatron_lite.data.limits import MOST_BLANK_LINES, longest_line, longest_text
from megatron_lite.data.readers.labels import record_of
from megatron_lite.data.readers.records import BadRecord, Item, Reading, is_unicode
from megatron_lite.data.readers.remote import shown
from megatron_lite.data.readers.streams import ending, open_text
from megatron_lite.utils.errors import DataError

Line = tuple[int, str | BadRecord]  # with its number

_OPENS_A_VALUE = re.compile(r"\[\s*(\{|$)|\{$")
_NOT_BLANK = re.compile(r"\S")
_NOT_UTF8 = "the bytes are not UTF-8 (convert the file, with iconv for example)"
_TOO_DEEP = "this JSON is nested too deeply, or holds a number that is too long"


def read_json_lines(path: str, reading: Reading) -> Iterator[Item]:
    with open_text(path) as file:
        yield from json_records(file, shown(path), reading)


def json_records(file: TextIO, name: str, reading: Reading) -> Iterator[Item]:
    keys = where = None
    for where, value in _json_values(file, name):
        try:
            if isinstance(value, BadRecord):
                raise value
            if isinstance(value, dict):
                keys = keys or reading.choose_keys(value)
                record = record_of(value, keys, reading)
            elif reading.parse:
                raise BadRecord('this is not a JSON object such as {"messages": [...]}')
            elif len(reading.keys) == 1 and (isinstance(value, list) or (isinstance(value, str) and not where)):
                record = (reading.document("the row", value),)
            else:
                raise BadRecord('this is not a JSON object such as {"text": "..."}')
        except BadRecord as problem:
            yield name + where, problem
        else:
            yield name + where, record
    if where is None:
        reading.skip("empty files", name)


def read_plain_text(path: str, reading: Reading) -> Iterator[Item]:
    with open_text(path) as file:
        yield text_record(file, shown(path), reading)


def text_record(file: TextIO, name: str, reading: Reading) -> Item:
    reading.require_one_key(name)
    if file.encoding.endswith(("-le", "-be")):
        return name, BadRecord("this is binary, or UTF-16 without a byte-order mark (save it as UTF-8)")
    parts, room, lines = [], longest_text(), 1
    while part := file.read(1 << 22):
        if not is_unicode(part):
            before = next(number for number, line in enumerate(part.split("\n")) if not is_unicode(line))
            return f"{name}, line {lines + before}", BadRecord(_NOT_UTF8)
        if (room := room - len(part)) < 0:
            return name, BadRecord(
                f"a text file is one document, and this process has memory for {longest_text():,} characters in one "
                "(divide it, with `split -C 100M --additional-suffix .txt` for example)"
            )
        parts.append(part)
        lines += part.count("\n")
    return name, ("".join(parts),)


def numbered_lines(path: str) -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    with open_text(path) as file:
        for number, line in _lines(file, shown(path)):
            if isinstance(line, BadRecord):
                raise DataError(f"{shown(path)}, line {number}: {line}.")
            yield number, line


def parse_line(line: str) -> Any:
    if not is_unicode(line):
        raise BadRecord(_NOT_UTF8)
    try:
        return _DECODER.decode(line)
    except json.JSONDecodeError as error:
        raise BadRecord(f"this is not one line of JSON ({_fault(error)})") from None
    except (ValueError, RecursionError):
        raise BadRecord(_TOO_DEEP) from None


def _lines(file: TextIO, name: str) -> Iterator[Line]:
    longest, number, last = longest_line(), 0, 0
    while line := file.readline(longest + 1):
        number += 1
        if len(line) > longest and not line.endswith("\n"):
            del line
            yield number, BadRecord(f"the line has more than {longest:,} characters, which is the limit for a record")
            while (rest := file.readline(1 << 20)) and not rest.endswith("\n"):
                pass
        elif line := line.strip().lstrip("\ufeff").strip():  # files joined with `cat` have byte-order marks inside
            last = number
            yield number, line
        elif number - last > MOST_BLANK_LINES:
            raise DataError(f"{name} has more than {MOST_BLANK_LINES:,} blank lines after line {last}. Remove them.")


def _json_values(file: TextIO, name: str) -> Iterator[tuple[str, Any]]:
    """Each value, or a BadRecord, with its place. The only value of a `.json` file is the file, and has no place."""
    lines = _lines(file, name)
    if not (head := list(islice(lines, 1))):
        return
    (number, first), is_json = head[0], ending(name) == ".json"
    value = _parsed(first)
    if isinstance(first, str) and (_OPENS_A_VALUE.match(first) or (is_json and isinstance(value, BadRecord))):
        head, values = _spread_over_lines(chain(head, lines))
        if not isinstance(values, BadRecord):
            for number, each in enumerate(values, 1):
                yield f", record {number}" if len(values) > 1 else "", each
            return
        if _OPENS_A_VALUE.match(first) and not (head[1:] and isinstance(_parsed(head[-1][1]), dict)):
            raise DataError(f"{name} is neither one JSON value nor a record on each line: {values}. Mend it.")
        rest = chain(head[1:], lines)
    elif is_json and isinstance(value, str):
        rest = chain(head := list(islice(lines, 1)), lines)
        if not head:
            yield "", value
            return
    else:
        rest = chain(lines)
    yield f", line {number}", value
    for number, line in rest:
        yield f", line {number}", _parsed(line)


def _spread_over_lines(lines: Iterator[Line]) -> tuple[list[Line], list[Any] | BadRecord]:
    """An array of records, or indented records as `jq` prints them. Also gives the lines that were read to find out."""
    read: list[Line] = []
    parts, room, last = [], longest_line(), 1
    for number, line in lines:
        read.append((number, line))
        if isinstance(line, BadRecord) or (room := room - len(line) - 64) < 0:
            return read, BadRecord("it is too large to read at once (put a record on each line, with jq -c '.[]')")
        if not is_unicode(line):
            return read, BadRecord(f"in line {number} {_NOT_UTF8}")
        parts.append("\n" * (number - last) + line)
        last = number
    text, values, position = "".join(parts), [], 0
    try:
        while start := _NOT_BLANK.search(text, position):
            value, position = _DECODER.raw_decode(text, start.start())
            values += value if isinstance(value, list) and any(type(v) is not int for v in value[:1]) else [value]
    except json.JSONDecodeError as error:
        return read, BadRecord(f"in line {error.lineno}, {_fault(error)}")
    except (ValueError, RecursionError):
        return read, BadRecord(_TOO_DEEP)
    return read, values


def _parsed(line: str | BadRecord) -> Any:
    try:
        return line if isinstance(line, BadRecord) else parse_line(line)
    except BadRecord as problem:
        return problem


def _fault(error: json.JSONDecodeError) -> str:
    """Names what looks like JSON and is not, such as a comment, a no-break space or a curly quote."""
    before, found = error.doc[: error.pos], error.doc[error.pos : error.pos + 1]
    if error.doc.startswith(("//", "/*", "#", "```"), error.pos):
        return f"a {'code fence' if found == '`' else 'comment'} at column {error.colno}"
    if found in ("]", "}") and before.rstrip().endswith(","):
        return f"a comma before the closing bracket at column {error.colno}"
    odd = "" if found.isascii() else f", which is {unicodedata.name(found, ascii(found))}"
    return f"{error.msg.removesuffix(' at')} at column {error.colno}{odd}"


def _mark_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """A key that is given twice has no value. That is an error only if the key is read."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        counts = Counter(key for key, _ in pairs)
        fields |= {key: BadRecord(f"the key {key!r} is given twice") for key in fields if counts[key] > 1}
    return fields


_DECODER = json.JSONDecoder(object_pairs_hook=_mark_repeats)
