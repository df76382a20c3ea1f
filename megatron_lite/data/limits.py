"""Bounds on one record, so that a damaged file or a decompression bomb is refused before memory runs out."""

import resource
from functools import cache

import psutil

MOST_BLANK_LINES = 1 << 22  # in a row


def longest_line() -> int:
    """In characters: a line of JSON, a JSON file that is read whole, or a value in a table."""
    return min(1 << 28, longest_text())


def longest_text() -> int:
    """In characters. A text file is one document, and real ones have gigabytes, so only memory bounds it."""
    return _memory() // 16


def longest_piece() -> int:
    """In characters: what a tokenizer is given at once, if a text has no place where it can be cut."""
    return _memory() // 256


@cache
def _memory() -> int:
    cap = resource.getrlimit(resource.RLIMIT_AS)[0]
    return min(psutil.virtual_memory().total, cap if cap > 0 else 1 << 62)
