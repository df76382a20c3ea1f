"""What every tokenizer offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from megatron_lite.config.data import TokenizerConfig, TokenizerType
from megatron_lite.data.fingerprints import digest_of
from megatron_lite.errors import DataError
from megatron_lite.files import atomic_path

END_OF_TEXT = "<|endoftext|>"


class Tokenizer(ABC):
    """Text to ids and back. Encoding never adds a BOS or an end-of-document token."""

    saved_type: ClassVar[TokenizerType]
    saved_file: ClassVar[str | None]

    vocab_size: int
    eod_id: int
    eod_token: str
    bos_id: int | None = None
    bos_token: str | None = None
    adds_bos: bool = False  # whether the tokenizer's own file says that a text begins with BOS

    @abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of a token, by its spelling in the vocabulary."""

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _serialize(self) -> bytes: ...

    @abstractmethod
    def _content(self) -> Any:
        """Everything that decides the ids, as JSON values."""

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out. Ids in the padding of a model's vocabulary have no text."""
        return self._decode([int(id_) for id_ in ids if 0 <= id_ < self.vocab_size])

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.saved_type, self._content(), self.eod_id, self.bos_id, self.adds_bos)

    def save(self, folder: str | Path) -> TokenizerConfig:
        """Write the tokenizer into `folder`. The returned keys load it again, with `root=folder`."""
        if self.saved_file is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with atomic_path(Path(folder) / self.saved_file) as scratch:
                scratch.write_bytes(self._serialize())
        return TokenizerConfig(
            tokenizer_type=self.saved_type,
            vocab_file=self.saved_file,
            eod_token=self.eod_token,
            bos_token=self.bos_token,
        )

    def _choose_markers(
        self, config: TokenizerConfig, ends: Sequence[str | None], begins: Sequence[str | None]
    ) -> None:
        """Take the tokens that the config names, or else the first of the usual ones that the vocabulary has."""
        eod = _first_known(self.token_id, "eod_token", config.eod_token, ends)
        if eod is None:
            raise DataError(
                f"The tokenizer {config.vocab_file} has no {END_OF_TEXT} token. "
                "Name the token that ends a document with eod_token (--eod-token for preprocess)."
            )
        self.eod_token, self.eod_id = eod
        if bos := _first_known(self.token_id, "bos_token", config.bos_token, begins):
            self.bos_token, self.bos_id = bos


def _first_known(
    token_id: Callable[[str], int | None], key: str, chosen: str | None, usual: Sequence[str | None]
) -> tuple[str, int] | None:
    for token in usual if chosen is None else [chosen]:
        if token is not None and (id_ := token_id(token)) is not None:
            return token, id_
    if chosen is not None:
        raise DataError(
            f"{key} is {chosen!r}, which is not a token of this tokenizer. Spell it as the vocabulary does."
        )
    return None
