"""`TiktokenTokenizer`: a named encoding, or a file of base64 byte strings and their ranks."""

import base64
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers.base import END_OF_TEXT, Tokenizer, byte_level_spelling
from megatron_lite.data.tokenizers.settings import Settings
from megatron_lite.utils.extras import import_extra

SAVED_VERSION = 1

# A file of ranks says nothing of how text is split or of special tokens. These are the conventions of Llama 3.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", *(f"<|reserved_special_token_{n}|>" for n in range(254))]
# Those that Llama 3.1 has a use for. Saved files and fingerprints keep the reserved names, which remain valid.
_LLAMA_3_NAMES = {
    f"<|reserved_special_token_{n}|>": f"<|{name}|>"
    for n, name in enumerate(
        ["finetune_right_pad_id", "step_id", "start_header_id", "end_header_id", "eom_id", "eot_id", "python_tag"], 2
    )
}
_LLAMA_3_STOPS = ("<|end_of_text|>", "<|eom_id|>", "<|eot_id|>")
LLAMA_3_RANKS = 128_000

# The library's regular expressions overflow their stack on a million spaces in a row.
_LONG_RUN = 900_000
_LONG_WHITESPACE = re.compile(rf"(?<!\s)\s{{{_LONG_RUN}}}")


class TiktokenTokenizer(Tokenizer):
    saved_type = "TiktokenTokenizer"
    saved_file = "tiktoken.json"

    def __init__(self, config: TokenizerConfig, file_or_name: Path | str, settings: Settings) -> None:
        tiktoken = import_extra("tiktoken", extra="tiktoken", needed_for="TiktokenTokenizer")
        if isinstance(file_or_name, str):
            self.backend = tiktoken.get_encoding(file_or_name)
        else:
            pattern, ranks, special = _read(file_or_name)
            self.backend = tiktoken.Encoding(
                file_or_name.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
            )
        self.vocab_size = self.backend.n_vocab
        self.ranks: dict[bytes, int] = self.backend._mergeable_ranks
        self._special: dict[str, int] = self.backend._special_tokens
        if self._special.keys() == set(_SPECIAL_TOKENS):
            self._special = {_LLAMA_3_NAMES.get(token, token): id_ for token, id_ in self._special.items()}
            settings = replace(
                settings, stop_ids=settings.stop_ids or tuple(map(self._special.__getitem__, _LLAMA_3_STOPS))
            )
        self.settings = settings
        self._bytes = {id_: token for token, id_ in self.ranks.items()}
        self._bytes |= {id_: token.encode() for token, id_ in self._special.items()}
        self._choose_markers(config, ends=[END_OF_TEXT, "<|end_of_text|>"], begins=["<|begin_of_text|>"])
        self.eod_token = self.decode([self.eod_id])  # under its present name

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [
            self.backend._encode_only_native_bpe(text)  # the same pattern, run by Python's `regex`
            if len(text) >= _LONG_RUN and _LONG_WHITESPACE.search(text)
            else self.backend.encode_ordinary(text)
            for text in texts
        ]

    def token_id(self, token: str) -> int | None:
        try:
            return self._special[token] if token in self._special else self.backend.encode_single_token(token)
        except KeyError:
            return None

    def spellings(self) -> dict[int, str]:
        special = {id_: token for token, id_ in self._special.items()}
        return {id_: byte_level_spelling(token) for token, id_ in self.ranks.items()} | special

    def _own_special_tokens(self) -> Iterable[str]:
        return self._special

    def _decode(self, ids: list[int]) -> str:
        return b"".join(self._bytes.get(id_, b"") for id_ in ids).decode(errors="replace")  # named encodings have gaps

    def _serialize(self) -> bytes:
        return json.dumps({"version": SAVED_VERSION, **self._content()}).encode()

    def _content(self) -> dict[str, Any]:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self.ranks.items()}
        return {"pattern": self.backend._pat_str, "special_tokens": self.backend._special_tokens, "ranks": ranks}


def holds_ranks(file: Path) -> bool:
    """Llama 3's ranks and Llama 2's SentencePiece model are both called `tokenizer.model`."""
    with file.open(encoding="utf-8-sig", errors="replace") as lines:
        return re.fullmatch(r"[A-Za-z0-9+/]+=*\s+\d+\s*", lines.readline(200)) is not None


def _read(file: Path) -> tuple[str, dict[bytes, int], dict[str, int]]:
    text = file.read_text(encoding="utf-8-sig")
    if text.startswith("{"):
        saved = json.loads(text)
        if saved.get("version") != SAVED_VERSION:
            raise ValueError(f"it is JSON, but not a saved tiktoken encoding of version {SAVED_VERSION}")
        pattern, pairs, special = saved["pattern"], saved["ranks"].items(), saved["special_tokens"]
    else:
        pairs = [line.split() for line in text.splitlines() if line.strip()]
        pattern, special = _PATTERN, {token: len(pairs) + n for n, token in enumerate(_SPECIAL_TOKENS)}
    ranks = {base64.b64decode(token, validate=True): int(rank) for token, rank in pairs}
    # The library panics on either of these, and only when some text meets the gap.
    if len({*ranks.values(), *special.values()}) != len(pairs) + len(special):
        raise ValueError("two of its tokens have the same rank")
    if any(bytes([byte]) not in ranks for byte in range(256)):
        raise ValueError("it lacks some of the 256 single bytes")
    return pattern, ranks, special
