"""Prompts, from a file or as they are typed."""

import codecs
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron_lite.errors import DataError


def read_prompts(file: Path, prompt_end: str) -> list[str]:
    try:
        raw = file.read_bytes()
        text = raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except OSError as error:
        raise DataError(f"sample_input_file {file} cannot be read ({error.strerror}). Check the path") from None
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{file}, line {line}: this is not UTF-8 text. Save the file as UTF-8") from None
    if "\0" in text:
        raise DataError(f"{file} is not UTF-8 text. Save it as UTF-8")
    pieces = text.replace("\r\n", "\n").replace("\r", "\n").split(prompt_end)
    if not (prompts := [piece.strip() for piece in pieces if piece.strip()]):
        raise DataError(f"{file} holds no prompt. Write at least one")
    return prompts


def typed_prompts(prompt_end: str) -> Iterator[str]:
    """Until the input ends."""
    pending = ""
    while True:
        if sys.stdin.isatty():
            print("... " if pending.strip() else ">>> ", end="", file=sys.stderr, flush=True)
        line = sys.stdin.readline()
        *whole, pending = (pending + (line or prompt_end)).split(prompt_end)
        yield from (prompt.strip() for prompt in whole if prompt.strip())
        if not line:
            return
