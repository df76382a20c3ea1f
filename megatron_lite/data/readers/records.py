"""What all readers share: the shape of a record, the checks on its values, and the count of what was skipped."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

Document = str | np.ndarray  # text, or ready token ids
Record = tuple[Document, ...]  # one document for each key that is read

LABELS_KEY = "labels"  # the one field whose ids may be negative
USUAL_KEYS = ("text", "content", "input_ids")


class BadRecord(Exception):
    """One record is unusable. The reader that catches this knows where it stands."""


@dataclass
class Reading:
    """The options of one reading of the inputs, and what it has skipped."""

    keys: Sequence[str | None]  # None: the first of the usual keys that a file has
    vocab_size: int
    eod_id: int
    skip_bad_records: bool = False
    bad_shard_tolerance: float = 0.0
    token_dtype: str | None = None

    skipped_records: int = 0
    first_skipped: list[str] = field(default_factory=list)

    def reject(self, place: str, problem: BadRecord) -> None:
        if not self.skip_bad_records:
            raise DataError(f"{place}: {problem}. Mend it, or run preprocess with --skip-bad-records.")
        self.skipped_records += 1
        if len(self.first_skipped) < 5:
            self.first_skipped.append(f"{place}: {problem}")

    def choose_keys(self, present: Collection[str]) -> list[str]:
        usual = next((key for key in USUAL_KEYS if key in present), USUAL_KEYS[0])
        keys = [usual if key is None else key for key in self.keys]
        require_keys(keys, present)
        if None in self.keys and usual != USUAL_KEYS[0]:
            notice(f"reading the field '{usual}' of records that have no '{USUAL_KEYS[0]}'")
        return keys

    def document(self, key: str, value: Any) -> Document:
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, str):
            if not is_unicode(value):
                raise BadRecord(f"'{key}' holds half of a surrogate pair, which is no character")
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            return self.token_ids(value, may_be_negative=key == LABELS_KEY)
        if isinstance(value, list) and set(map(type, value)) <= {int}:
            return self.token_ids(np.array(value), may_be_negative=key == LABELS_KEY)
        raise BadRecord(f"'{key}' is {'null' if value is None else f'{value!r:.40}'}, not text or a list of token ids")

    def token_ids(self, ids: np.ndarray, may_be_negative: bool = False) -> np.ndarray:
        for extreme in (ids.min(), ids.max()) if len(ids) else ():
            if not (-(2**31) if may_be_negative else 0) <= int(extreme) < self.vocab_size:
                raise BadRecord(f"the token id {extreme} is outside the tokenizer's 0 to {self.vocab_size - 1}")
        return ids.astype(np.int32)

    def require_one_key(self, path: str) -> None:
        if len(self.keys) > 1:
            raise DataError(f"{path} has no fields, so several --jsonl-keys cannot be read from it. Give one.")


def require_keys(keys: Sequence[str], present: Collection[str]) -> None:
    for key in keys:
        if key not in present:
            others = ", ".join(repr(name) for name in list(present)[:10]) or "none"
            raise BadRecord(f"there is no key '{key}' (it has {others}; --jsonl-keys, or jsonl_key, chooses one)")


def is_unicode(text: str) -> bool:
    """False for text with lone surrogates, which is also how undecodable bytes are marked."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
