"""`CharLevelTokenizer`: a token is a byte of UTF-8."""

from collections.abc import Sequence

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers.base import END_OF_TEXT, Tokenizer, byte_level_spelling

_SPELLINGS = [END_OF_TEXT.encode(), *(bytes([byte]) for byte in range(1, 256)), *["\ufffd".encode()] * 256]


class ByteTokenizer(Tokenizer):
    saved_type = "CharLevelTokenizer"
    saved_file = None
    vocab_size = len(_SPELLINGS)  # 512, as in NeoX, though no text gives the upper half

    def __init__(self, config: TokenizerConfig) -> None:
        self._choose_markers(config, ends=[END_OF_TEXT], begins=[])

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return [list(text.encode()) for text in texts]

    def token_id(self, token: str) -> int | None:
        return _SPELLINGS.index(token.encode()) if token.encode() in _SPELLINGS[:256] else None

    def spellings(self) -> dict[int, str]:
        return {id_: byte_level_spelling(token) for id_, token in enumerate(_SPELLINGS[:256])}

    def _own_special_tokens(self) -> list[str]:
        return [END_OF_TEXT]

    def _decode(self, ids: list[int]) -> str:
        return b"".join(_SPELLINGS[id_] for id_ in ids).decode(errors="replace")

    def _serialize(self) -> bytes:
        return b""

    def _content(self) -> None:
        return None
