"""One dataset as one split sees it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

from megatron_lite.data.cache import Cache
from megatron_lite.data.fingerprints import digest_of
from megatron_lite.data.token_file import TokenFile
from megatron_lite.utils.errors import DataError


@dataclass(frozen=True)
class Source:
    name: str  # as the config gives it
    file: TokenFile
    fingerprint: str
    cache: Cache
    labels: TokenFile | None = None
    raw_files: frozenset[Path] = frozenset()  # what it was tokenised from, or is read from
    is_plain_text: bool = False
    holds_conversations: bool = False
    weight: float = 1.0
    stage_weights: tuple[float, ...] = ()
    inert_keys: Mapping[str, str] = field(default_factory=dict)  # with the reason why each made no difference

    @property
    def lengths(self) -> np.ndarray:
        """The tokens that each document needs of a sample."""
        return self.file.lengths

    @property
    def token_files(self) -> list[TokenFile]:
        return [file for file in (self.file, self.labels) if file is not None]

    def usable(self, seq_length: int, allow_chopped: bool) -> np.ndarray:
        """Which documents are read, where they stay whole."""
        return (self.lengths > 0) & (allow_chopped | (self.lengths <= seq_length + 1))

    def part(self, file: TokenFile) -> Self:
        """This source, narrowed to some of its tokens."""
        if file.span == self.file.span:
            return self
        labels = None if self.labels is None else self.labels.narrowed_like(file)
        return replace(self, file=file, labels=labels, fingerprint=digest_of(self.fingerprint, file.span))

    def with_labels(self, labels: "Source") -> Self:
        if not np.array_equal(labels.file.lengths, self.file.lengths):
            raise DataError(
                f"{labels.name} does not hold the labels of {self.name}: their documents differ in number or length. "
                "Write both with one run of preprocess."
            )
        return replace(self, labels=labels.file, fingerprint=digest_of(self.fingerprint, labels.fingerprint))


def check_ids(name: str, lowest: int, highest: int, vocab_size: int) -> None:
    if lowest < 0 or highest >= vocab_size:
        raise DataError(
            f"{name} holds the token id {lowest if lowest < 0 else highest}, but the model's vocabulary has ids 0 to "
            f"{vocab_size - 1}. Use the tokenizer that made this file, or check that the file is not damaged."
        )
