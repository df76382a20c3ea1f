"""Any tokenizer's vocabulary in one spelling: the bytes that each token stands for, a space marking a word's start."""

import json
import re
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple, Self

from megatron_lite.data import Tokenizer
from megatron_lite.data.tokenizers.base import LETTER_OF_BYTE
from megatron_lite.data.tokenizers.hugging_face import HuggingFaceTokenizer
from megatron_lite.data.tokenizers.sentence_piece import SentencePieceTokenizer
from megatron_lite.utils.errors import DataError

_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_BYTE_OF_LETTER = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}


class TokenKind(IntEnum):
    """Of two tokens with the same bytes, the one of the lower kind is the one that text gives."""

    SPECIAL = 0
    ADDED = 1
    PIECE = 2
    FALLBACK = 3


class Token(NamedTuple):
    spelling: str
    """As its own vocabulary writes it."""
    content: bytes
    kind: TokenKind = TokenKind.PIECE

    @property
    def begins_word(self) -> bool:
        return self.content.startswith(b" ")

    @property
    def word(self) -> str | None:
        """Without the word-start mark. None if it holds only a part of some character."""
        try:
            return self.content.decode().removeprefix(" ")
        except UnicodeDecodeError:
            return None


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Tokenizer
    tokens: dict[int, Token]
    """By id, in order. An id that has no spelling is left out."""

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> Self:
        return cls(tokenizer, dict(sorted(_tokens_of(tokenizer).items())))


def _tokens_of(tokenizer: Tokenizer) -> dict[int, Token]:
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return _hugging_face_tokens(tokenizer.backend)
    read = _piece if isinstance(tokenizer, SentencePieceTokenizer) else _byte_level
    special = tokenizer.special_tokens
    return {
        id_: (_special if spelling in special else read)(spelling) for id_, spelling in tokenizer.spellings().items()
    }


def _hugging_face_tokens(backend: Any) -> dict[int, Token]:
    parts = json.loads(backend.to_str())
    model = parts["model"]
    if model.get("end_of_word_suffix"):
        raise DataError("This tokenizer marks the ends of words, so its tokens match no others. Use another tokenizer.")
    is_byte_level = '"ByteLevel"' in json.dumps([parts["pre_tokenizer"], parts["decoder"]])
    continuation = model.get("continuing_subword_prefix")

    def read(spelling: str) -> Token:
        if is_byte_level:
            return _byte_level(spelling)
        if continuation and spelling.startswith(continuation):
            return Token(spelling, spelling.removeprefix(continuation).encode())
        if continuation or model["type"] == "WordLevel":
            return Token(spelling, b" " + spelling.encode())
        return _piece(spelling)

    tokens = {id_: read(spelling) for spelling, id_ in backend.get_vocab(with_added_tokens=False).items()}
    for id_, added in backend.get_added_tokens_decoder().items():
        text = added.content if is_byte_level else added.content.replace("▁", " ")
        tokens[id_] = _special(added.content) if added.special else Token(added.content, text.encode(), TokenKind.ADDED)
    return tokens


def _byte_level(spelling: str) -> Token:
    return Token(spelling, spelling.translate(_BYTE_OF_LETTER).encode("latin-1", errors="backslashreplace"))


def _piece(spelling: str) -> Token:
    if fallback := _FALLBACK.fullmatch(spelling):
        return Token(spelling, bytes.fromhex(fallback[1]), TokenKind.FALLBACK)
    return Token(spelling, spelling.replace("▁", " ").encode())


def _special(spelling: str) -> Token:
    return Token(spelling, spelling.encode(), TokenKind.SPECIAL)
