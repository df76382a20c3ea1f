"""Prompts, from a file or as they are typed."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.utils.errors import DataError


def read_prompts(file: Path, prompt_end: str) -> list[str]:
    try:
        raw = file.read_bytes()
        text = raw.decode(json.detect_encoding(raw))
    except OSError as error:
        raise DataError(f"sample_input_file {file} cannot be read ({error.strerror}). Check the path") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise DataError(f"{file}, line {line} has a NUL character. Remove it, or name a file of plain text")
    if not (prompts := _stripped(_with_newlines(text).split(_with_newlines(prompt_end)))):
        raise DataError(f"{file} holds no prompt. Write at least one")
    return prompts


def typed_prompts(prompt_end: str) -> Iterator[str]:
    """Until the input ends."""
    pending, prompt_end = "", _with_newlines(prompt_end)
    while True:
        if sys.stdin.isatty():
            print("... " if pending.strip() else ">>> ", end="", file=sys.stderr, flush=True)
        line = _with_newlines(sys.stdin.readline())
        *whole, pending = (pending + (line or prompt_end)).split(prompt_end)
        yield from _stripped(whole)
        if not line:
            return


def _with_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _stripped(pieces: list[str]) -> list[str]:
    """Piped or concatenated files bring their byte-order marks along."""
    return [prompt for piece in pieces if (prompt := piece.strip().lstrip("\ufeff").lstrip())]
