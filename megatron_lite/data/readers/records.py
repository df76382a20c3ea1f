"""What all readers share: the shape of a record, the checks on its values, and the count of what was skipped."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

LABELS_KEY = "labels"  # the one field whose ids may be negative
USUAL_KEYS = ("text", "content", "input_ids")

_NAMED = 5  # of each kind of thing that is skipped


@dataclass(frozen=True)
class Labelled:
    """Ready token ids of which not all are learned as they stand."""

    ids: np.ndarray
    labels: np.ndarray  # in line with the ids; negative where nothing is learned

    def __len__(self) -> int:
        return len(self.ids)


Document = str | np.ndarray | Labelled  # text, or ready token ids
Record = tuple[Document, ...]  # one document for each key that is read


class BadRecord(Exception):
    """One record is unusable."""


Item = tuple[str, Record | BadRecord]  # what a reader gives: the place, as in "a.jsonl, line 3", and what is there


@dataclass
class Reading:
    """The options of one reading of the inputs, and what it has met."""

    keys: Sequence[str | None]  # None: the first of the usual keys that a file has
    vocab_size: int
    eod_id: int
    skip_bad_records: bool = False
    bad_shard_tolerance: float = 0.0
    token_dtype: str | None = None
    bos_id: int | None = None
    use_labels: bool = True
    parse: Callable[[Mapping[str, Any]], Any] | None = None  # makes conversations of a whole row, in place of `keys`

    met: set[str] = field(default_factory=set)  # of "text", "ids", "fields", "labels" and "headerless"
    remarks: list[str] = field(default_factory=list)
    inferred_dtype: str | None = None
    _skipped: Counter[str] = field(default_factory=Counter)
    _first_skipped: dict[str, list[str]] = field(default_factory=dict)

    def remark(self, message: str) -> None:
        """A notice that is also kept, so that a run that finds these tokens in the cache can repeat it."""
        if message not in self.remarks:
            self.remarks.append(message)
            notice(message)

    def reject(self, place: str, problem: BadRecord) -> None:
        if not self.skip_bad_records:
            verb = "preprocess-chat" if self.parse else "preprocess"
            raise DataError(f"{place}: {problem}. Mend it, or run {verb} with --skip-bad-records.")
        self.skip("bad records", f"{place}: {problem}")

    def skip(self, kind: str, place: str) -> None:
        self._skipped[kind] += 1
        if self._skipped[kind] <= _NAMED:
            self._first_skipped.setdefault(kind, []).append(place)

    def report_skipped(self) -> None:
        for kind, count in self._skipped.items():
            self.remark("\n  ".join([f"skipped {count:,} {kind}, first:", *self._first_skipped[kind]]))

    def choose_keys(self, present: Collection[str]) -> list[str]:
        self.met.add("fields")
        if self.parse:
            return list(present)
        usual = next((key for key in USUAL_KEYS if key in present), USUAL_KEYS[0])
        keys = [usual if key is None else key for key in self.keys]
        require_keys(keys, present)
        if None in self.keys and usual != USUAL_KEYS[0]:
            self.remark(f"reading the field '{usual}' of records that have no '{USUAL_KEYS[0]}'")
        return keys

    def documents(self, keys: Sequence[str], fields: Mapping[str, Any]) -> Record:
        require_keys(keys, fields)
        return tuple(self.document(key, fields[key]) for key in keys)

    def document(self, key: str, value: Any) -> str | np.ndarray:
        if isinstance(value, BadRecord):
            raise value
        if isinstance(value, str):
            if not is_unicode(value):
                raise BadRecord(f"'{key}' holds half of a surrogate pair, which is no character")
            return value
        if isinstance(value, np.ndarray) and value.dtype.kind in "iu":
            return self.token_ids(value, may_be_negative=key == LABELS_KEY)
        if isinstance(value, list) and any(isinstance(each, dict) for each in value[:1]):
            raise BadRecord(f"'{key}' holds messages, not text (conversations need a dataset of their own)")
        if isinstance(value, list):
            ids = value if set(map(type, value)) <= {int} else [_whole_number(key, each) for each in value]
            return self.token_ids(np.array(ids), may_be_negative=key == LABELS_KEY)
        raise BadRecord(f"'{key}' is {_spelled(value)}, not text or a list of token ids")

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


def _whole_number(key: str, value: Any) -> int:
    """pandas writes 5 as 5.0 once a column has passed through floats."""
    if type(value) is int or (isinstance(value, float) and value.is_integer()):
        return int(value)
    raise BadRecord(f"'{key}' holds {_spelled(value)}, so it is not text or a list of token ids")


def _spelled(value: Any) -> str:
    return "null" if value is None else f"{value!r:.40}"


def is_unicode(text: str) -> bool:
    """False for text with lone surrogates, which is also how undecodable bytes are marked."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False
