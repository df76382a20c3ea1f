"""What every tokenizer offers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from megatron_lite.config.data import TokenizerConfig, TokenizerType
from megatron_lite.data.fingerprints import digest_of
from megatron_lite.data.tokenizers.settings import Settings
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.files import atomic_path

END_OF_TEXT = "<|endoftext|>"

# Byte-level BPE writes printable bytes as themselves, and the others, in order, from U+0100 on.
LETTER_OF_BYTE = {byte: 256 + number for number, byte in enumerate([*range(33), *range(127, 161), 173])}


def byte_level_spelling(token: bytes) -> str:
    return token.decode("latin-1").translate(LETTER_OF_BYTE)


class UnencodableText(DataError):
    """The library failed on the text at `index` of a batch."""

    def __init__(self, reason: str, index: int) -> None:
        super().__init__(reason, index)
        self.reason, self.index = reason, index

    def __str__(self) -> str:
        return self.reason


class NoEndToken(DataError):
    """It offers the vocabulary, for a caller that knows the token by its id."""

    spellings: dict[int, str]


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
    appended_ids: Sequence[int] = ()  # what that file puts after a text. We never do, but an export keeps it
    settings: Settings = Settings()  # they decide no id of a corpus, so they are no part of the fingerprint

    @abstractmethod
    def token_id(self, token: str) -> int | None:
        """The id of a token, by its spelling in the vocabulary."""

    @abstractmethod
    def spellings(self) -> dict[int, str]:
        """Every token, as a `tokenizer.json` would write it."""

    @abstractmethod
    def _own_special_tokens(self) -> Iterable[str]: ...

    @abstractmethod
    def _encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abstractmethod
    def _decode(self, ids: list[int]) -> str: ...

    @abstractmethod
    def _serialize(self) -> bytes: ...

    @abstractmethod
    def _content(self) -> Any:
        """Everything that decides the ids, as JSON values."""

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            return self._encode_batch(texts)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # a panic in Rust is not even an Exception
            if len(texts) == 1:
                cause = str(error).strip().partition("\n")[0][:200]
                raise UnencodableText(f"the tokenizer fails on the text {texts[0][:40]!a} ({cause})", 0) from None
        encoded: list[list[int]] = []
        try:
            for text in texts:
                encoded.append(self.encode(text))
        except UnencodableText as error:
            raise UnencodableText(error.reason, len(encoded)) from None
        return encoded

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_prompt(self, text: str) -> list[int]:
        """As an export would: a special token that is spelled out becomes that token."""
        special = self.special_tokens
        parts = re.split(f"({'|'.join(map(re.escape, sorted(special, key=len, reverse=True)))})", text)
        return [id_ for n, part in enumerate(parts) for id_ in ([special[part]] if n % 2 else self.encode(part))]

    def decode(self, ids: Iterable[int]) -> str:
        """Special tokens are spelled out. Ids in the padding of a model's vocabulary have no text."""
        return self._decode([int(id_) for id_ in ids if 0 <= id_ < self.vocab_size])

    def begins_with_bos(self, prepend_bos: bool | None) -> bool:
        """Whether a text does, in a run with that key."""
        return self.bos_id is not None and (self.adds_bos if prepend_bos is None else prepend_bos)

    @property
    def named_tokens(self) -> dict[str, str]:
        """By the roles that transformers knows."""
        named = {**self.settings.named, "bos_token": self.bos_token, "eos_token": self.eod_token}
        return {role: token for role, token in named.items() if token and self.token_id(token) is not None}

    @cached_property
    def special_tokens(self) -> dict[str, int]:
        ids = {token: self.token_id(token) for token in (*self._own_special_tokens(), *self.named_tokens.values())}
        return {token: id_ for token, id_ in ids.items() if id_ is not None}

    @property
    def stop_ids(self) -> tuple[int, ...]:
        """Generation ends at any of these. A chat model has one for the end of its turn."""
        ids = (
            *self.settings.stop_ids,
            self.eod_id,
            self.token_id(self.settings.named.get("eos_token", self.eod_token)),
        )
        return tuple(dict.fromkeys(id_ for id_ in ids if id_ is not None and id_ < self.vocab_size))

    @cached_property
    def fingerprint(self) -> str:
        return digest_of(self.saved_type, self._content(), self.eod_id, self.bos_id, self.adds_bos)

    def save(self, folder: str | Path) -> TokenizerConfig:
        """Write the tokenizer into `folder`. The returned keys load it again, with `root=folder`."""
        if self.saved_file is not None:
            Path(folder).mkdir(parents=True, exist_ok=True)
            with atomic_path(Path(folder) / self.saved_file) as scratch:
                scratch.write_bytes(self._serialize())
            if self.settings != Settings():
                replace(self.settings, named=self.named_tokens, stop_ids=self.stop_ids).write(Path(folder))
        return TokenizerConfig(
            tokenizer_type=self.saved_type,
            vocab_file=self.saved_file,
            eod_token=self.eod_token,
            bos_token=self.bos_token,
            chat_template=None if self.saved_file else self.settings.templates.get("default"),
        )

    def _choose_markers(
        self, config: TokenizerConfig, ends: Sequence[str | None], begins: Sequence[str | None]
    ) -> None:
        """Take the tokens that the config names, or else the first of the usual ones that the vocabulary has."""
        eod = _first_known(self.token_id, "eod_token", config.eod_token, ends)
        if eod is None:
            error = NoEndToken(
                f"The tokenizer {config.vocab_file} has no {END_OF_TEXT} token. "
                "Name the token that ends a document with eod_token (--eod-token for preprocess)."
            )
            error.spellings = self.spellings()
            raise error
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
