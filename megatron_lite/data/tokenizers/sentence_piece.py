"""`SPMTokenizer`: a SentencePiece model."""

from collections.abc import Sequence
from pathlib import Path

from megatron_lite.config.data import TokenizerConfig
from megatron_lite.data.tokenizers.base import END_OF_TEXT, Tokenizer
from megatron_lite.data.tokenizers.settings import Settings
from megatron_lite.utils.extras import import_extra


class SentencePieceTokenizer(Tokenizer):
    saved_type = "SPMTokenizer"
    saved_file = "tokenizer.model"

    def __init__(self, config: TokenizerConfig, file: Path, settings: Settings) -> None:
        sentencepiece = import_extra("sentencepiece", extra="sentencepiece", needed_for="SPMTokenizer")
        self._model, self.settings = file.read_bytes(), settings
        self.backend = sentencepiece.SentencePieceProcessor()
        self.backend.LoadFromSerializedProto(self._model)
        self.vocab_size = self.backend.get_piece_size()
        own_end, own_begin = (
            self.backend.id_to_piece(id_) if id_ >= 0 else None
            for id_ in (self.backend.eos_id(), self.backend.bos_id())
        )
        self._choose_markers(config, ends=[END_OF_TEXT, own_end], begins=[own_begin])

    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        return self.backend.encode(list(texts))

    def token_id(self, token: str) -> int | None:
        id_ = self.backend.piece_to_id(token)  # the unknown token's, for a piece that is not there
        return id_ if self.backend.id_to_piece(id_) == token else None

    def spellings(self) -> dict[int, str]:
        return dict(enumerate(self.backend.id_to_piece(list(range(self.vocab_size)))))

    def _own_special_tokens(self) -> list[str]:
        model = self.backend
        return [piece for id_, piece in self.spellings().items() if model.is_control(id_) or model.is_unknown(id_)]

    def _decode(self, ids: list[int]) -> str:
        text, start = "", 0
        for position, id_ in enumerate(ids):
            if self.backend.is_control(id_):  # which the library would drop
                text += self.backend.decode(ids[start:position]) + self.backend.id_to_piece(id_)
                start = position + 1
        return text + self.backend.decode(ids[start:])

    def _serialize(self) -> bytes:
        return self._model

    def _content(self) -> str:
        return self._model.hex()
