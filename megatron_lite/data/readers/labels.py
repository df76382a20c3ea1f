"""The fields beside a row of token ids that say which tokens are padding, and which are learned."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from megatron_lite.data.readers.records import LABELS_KEY, BadRecord, Labelled, Reading, Record
from megatron_lite.data.token_file import NOT_LEARNED

_PADDING_KEY = "attention_mask"
_LOSS_MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks", "label_mask", "labels_mask")
LABEL_FIELDS = (LABELS_KEY, _PADDING_KEY, *_LOSS_MASK_KEYS)

_OFF = "use_labels: false (--no-use-labels for preprocess)"


def record_of(fields: Mapping[str, Any], keys: Sequence[str], reading: Reading) -> Record:
    """The documents under `keys`. A lone row of ids loses its padding, and gets its labels."""
    if reading.parse:
        return reading.parse(fields)
    record = reading.documents(keys, fields)
    if len(keys) > 1 or keys[0] in LABEL_FIELDS or not (present := [key for key in LABEL_FIELDS if key in fields]):
        return record
    (ids,) = record
    if not isinstance(ids, np.ndarray):
        if reading.use_labels and "input_ids" in fields and (masks := [key for key in present if key != _PADDING_KEY]):
            reading.remark(
                f"all of '{keys[0]}' is learned: the field '{masks[0]}' belongs to 'input_ids'. "
                "To use it, set jsonl_key: input_ids (--jsonl-keys for preprocess)"
            )
        return record
    reading.met.add("labels")
    if not reading.use_labels:
        return record
    rows = {key: row for key in present if (row := _row(key, fields[key], keys[0], len(ids), reading)) is not None}
    labels = _aligned(rows.pop(LABELS_KEY), ids, reading) if LABELS_KEY in rows else ids
    kept = rows.pop(_PADDING_KEY) != 0 if _PADDING_KEY in rows else slice(None)
    for key, mask in rows.items():
        if ((mask != 0) & (mask != 1)).any():
            raise BadRecord(f"'{key}' holds weights, and only 0 and 1 are supported ({_OFF} leaves it unread)")
        labels = np.where(mask, labels, NOT_LEARNED)
    return (labelled(ids[kept], labels[kept]),)


def labelled(ids: np.ndarray, labels: np.ndarray) -> np.ndarray | Labelled:
    return ids if np.array_equal(ids, labels) else Labelled(ids, labels)


def _row(key: str, value: Any, ids_key: str, length: int, reading: Reading) -> np.ndarray | None:
    """The field as one number for each token, or None if it is about something else, such as a document's class."""
    if isinstance(value, BadRecord):
        raise value
    if value is None:
        return None
    is_list = isinstance(value, np.ndarray) or (isinstance(value, list) and set(map(type, value)) != {str})
    if not is_list or (len(value) != length and ids_key != "input_ids"):
        reading.remark(f"the field '{key}' is not used where it does not give one number for each token of '{ids_key}'")
        return None
    if len(value) != length:
        raise BadRecord(f"'{key}' has {len(value):,} entries for {length:,} token ids ({_OFF} leaves it unread)")
    if key == LABELS_KEY:
        return np.asarray(reading.document(key, value))
    if not isinstance(value, np.ndarray) and not set(map(type, value)) <= {int, bool, float}:
        raise BadRecord(f"'{key}' is not a list of numbers")
    return np.asarray(value)


def _aligned(labels: np.ndarray, ids: np.ndarray, reading: Reading) -> np.ndarray:
    """Hugging Face's labels stand beside the ids that they repeat. Megatron's are shifted: each is the next id."""
    learned = labels >= 0
    if (labels == ids)[learned].all():
        return labels
    if learned[:-1].any() and (labels[:-1] == ids[1:])[learned[:-1]].all():
        reading.remark(f"'{LABELS_KEY}' holds each token's successor, so it is not shifted again")
        return np.where(np.concatenate([learned[:1], learned[:-1]]), ids, NOT_LEARNED)
    reading.remark(f"'{LABELS_KEY}' holds other ids than the tokens, and they are the targets; {_OFF} leaves it unread")
    return labels
