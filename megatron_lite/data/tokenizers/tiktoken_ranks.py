"""`TiktokenTokenizer`: a named encoding, or a file of base64 byte strings and their ranks."""

import base64
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers.base import END_OF_TEXT, Tokenizer
from megatron_lite.extras import import_extra

SAVED_VERSION = 1

# A file of ranks says nothing of how text is split or of special tokens. These are the conventions of Llama 3.
_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", *(f"<|reserved_special_token_{n}|>" for n in range(254))]


class TiktokenTokenizer(Tokenizer):
    saved_type = "TiktokenTokenizer"
    saved_file = "tiktoken.json"

    def __init__(self, config: TokenizerConfig, file_or_name: Path | str) -> None:
        tiktoken = import_extra("tiktoken", extra="tiktoken", needed_for="TiktokenTokenizer")
        if isinstance(file_or_name, str):
            self.backend = tiktoken.get_encoding(file_or_name)
        else:
            pattern, ranks, special = _read(file_or_name)
            self.backend = tiktoken.Encoding(
                file_or_name.name, pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
            )
        self.vocab_size = self.backend.n_vocab
        self._known_ids = {*self.backend._mergeable_ranks.values(), *self.backend._special_tokens.values()}
        self._choose_markers(config, ends=[END_OF_TEXT, "<|end_of_text|>"], begins=["<|begin_of_text|>"])

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [self.backend.encode_ordinary(text) for text in texts]

    def token_id(self, token: str) -> int | None:
        try:
            return self.backend.encode_single_token(token)
        except KeyError:
            return None

    def _decode(self, ids: list[int]) -> str:
        return self.backend.decode([id_ for id_ in ids if id_ in self._known_ids])  # named encodings have gaps

    def _serialize(self) -> bytes:
        return json.dumps({"version": SAVED_VERSION, **self._content()}).encode()

    def _content(self) -> dict[str, Any]:
        ranks = {base64.b64encode(token).decode(): rank for token, rank in self.backend._mergeable_ranks.items()}
        return {"pattern": self.backend._pat_str, "special_tokens": self.backend._special_tokens, "ranks": ranks}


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
