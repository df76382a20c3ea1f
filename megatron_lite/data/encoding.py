"""Turning documents into token ids, with their BOS and end-of-document tokens."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from megatron_lite.data.limits import longest_piece
from megatron_lite.data.readers import Document, Labelled
from megatron_lite.data.token_file import NOT_LEARNED, dtype_for
from megatron_lite.data.tokenizers import Tokenizer
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.extras import import_extra

# A tokenizer needs about a hundred times a text's size in memory, so a longer text is encoded in pieces.
_PIECE = 1 << 20  # characters
_SEAM = re.compile(r"(?<=\S\n)(?=\S)|(?<=\w)(?= \w)")
_SEAM_CONTEXT, _SEAMS_TRIED = 1024, 16


class Encoded(NamedTuple):
    tokens: np.ndarray  # of the documents, back to back
    lengths: np.ndarray
    labels: np.ndarray | None  # None if they are the tokens
    rewards: Sequence[float] = ()  # of conversations that have them


@dataclass(frozen=True)
class Encoder:
    tokenizer: Tokenizer
    prepend_bos: bool | None  # None: for text, as the tokenizer's own file says
    append_eod: bool
    mark_ids: bool = True  # whether ready ids get the two tokens as well, where they lack them
    ftfy: bool = False

    def __post_init__(self) -> None:
        if self.prepend_bos and self.tokenizer.bos_id is None:
            raise DataError(
                "A BOS token is asked for, but this tokenizer has none. Name one with bos_token "
                "(--bos-token for preprocess)."
            )

    @property
    def dtype(self) -> np.dtype:
        return dtype_for(self.tokenizer.vocab_size)

    def encode(self, documents: Sequence[Document]) -> Encoded:
        """Empty documents are left out."""
        tokenizer = self.tokenizer
        begin, end = ([tokenizer.bos_id] if self.prepend_bos else []), ([tokenizer.eod_id] if self.append_eod else [])
        begin_text = [tokenizer.bos_id] if self.prepend_bos is None and tokenizer.adds_bos else begin
        texts = iter(self._encode_texts([document for document in documents if isinstance(document, str)]))
        parts: list[Any] = []
        lengths, own_labels, position = [], [], 0
        for document in documents:
            if isinstance(document, str):
                ids, before, after = next(texts), begin_text, end
            else:
                ids = document.ids if isinstance(document, Labelled) else document
                before = begin if self.mark_ids and ids[:1].tolist() != begin else []
                after = end if self.mark_ids and ids[-1:].tolist() != end else []
            if len(ids):
                parts += filter(len, (before, ids, after))
                if isinstance(document, Labelled):
                    own_labels.append((position, _with_markers(document.labels, before, after)))
                lengths.append(len(before) + len(ids) + len(after))
                position += lengths[-1]
        tokens = np.concatenate([np.empty(0, np.int32), *parts], dtype=np.int32)
        labels = tokens.copy() if own_labels else tokens[:0]
        for start, row in own_labels:
            labels[start : start + len(row)] = row
        return Encoded(tokens, np.array(lengths, np.int64), labels if own_labels else None)

    def _encode_texts(self, texts: list[str]) -> list[np.ndarray]:
        if self.ftfy:
            texts = list(map(import_extra("ftfy", extra="ftfy", needed_for="--ftfy").fix_text, texts))
        short = iter(self.tokenizer.encode_batch([text for text in texts if len(text) <= _PIECE]))
        return [_as_array(next(short)) if len(text) <= _PIECE else self._encode_long(text) for text in texts]

    def _encode_long(self, text: str) -> np.ndarray:
        if self.tokenizer.saved_type == "CharLevelTokenizer":  # bytes can be cut anywhere
            pieces = [text[start : start + _PIECE] for start in range(0, len(text), _PIECE)]
        elif (longest := max(map(len, pieces := list(self._pieces(text))))) > longest_piece():
            raise DataError(
                f"{longest:,} characters in a row have no place where this tokenizer lets them be cut, "
                f"and this process has memory to tokenise {longest_piece():,} at once"
            )
        return np.concatenate([_as_array(self.tokenizer.encode(piece)) for piece in pieces])

    def _pieces(self, text: str) -> Iterator[str]:
        """Cut only where the text around the cut gives the same tokens in two parts as in one."""
        start = 0
        for near in range(_PIECE, len(text), _PIECE):
            for seam in islice(_SEAM.finditer(text, near, near + _PIECE // 2), _SEAMS_TRIED):
                cut = seam.start()
                left, right = text[max(start, cut - _SEAM_CONTEXT) : cut], text[cut : cut + _SEAM_CONTEXT]
                left_ids, right_ids, joined_ids = self.tokenizer.encode_batch([left, right, left + right])
                if left_ids + right_ids == joined_ids:
                    yield text[start:cut]
                    start = cut
                    break
        yield text[start:]


def _as_array(ids: list[int]) -> np.ndarray:
    return np.fromiter(ids, np.int32, len(ids))


def _with_markers(labels: np.ndarray, before: list[Any], after: list[int]) -> np.ndarray:
    """An added BOS or end token is learned if the token beside it is."""
    first = before if labels[0] >= 0 else [NOT_LEARNED] * len(before)
    last = after if labels[-1] >= 0 else [NOT_LEARNED] * len(after)
    return np.concatenate([np.array(first, np.int32), labels, np.array(last, np.int32)])
