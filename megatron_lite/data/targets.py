"""Which targets count, and how much text they stand for."""

from typing import NamedTuple

import numpy as np

from megatron_lite.config.optimization import LossConfig
from megatron_lite.data.samples import IGNORED, Rows
from megatron_lite.data.tokenizers import Tokenizer


class TextSize(NamedTuple):
    characters: int
    utf8_bytes: int


def mask_targets(inputs: np.ndarray, targets: np.ndarray, loss: LossConfig, eod_id: int) -> None:
    if loss.eod_mask_loss:
        targets[inputs == eod_id] = IGNORED
    targets[np.isin(targets, loss.masked_target_ids)] = IGNORED


def truncated(rows: Rows, length: int) -> Rows:
    """The first `length` inputs of each row, and their targets."""
    targets, documents = (np.ascontiguousarray(each[:, :length]) for each in (rows.targets, rows.documents))
    return rows._replace(tokens=rows.tokens[:, : length + 1], targets=targets, documents=documents)


def text_size(targets: np.ndarray, tokenizer: Tokenizer) -> TextSize:
    """Of [rows, length] targets, negative where nothing is predicted. A document's end counts as one of each."""
    characters = utf8_bytes = 0
    for row in targets:
        row = row[row >= 0]
        is_end = row == tokenizer.eod_id
        text, ends = tokenizer.decode(row[~is_end].tolist()), int(np.count_nonzero(is_end))
        characters += len(text) + ends
        # A character that the row's edge has cut comes back as U+FFFD, whose three bytes were not in the text.
        utf8_bytes += len(text.encode()) - 2 * text.count("\ufffd") + ends
    return TextSize(characters, utf8_bytes)
