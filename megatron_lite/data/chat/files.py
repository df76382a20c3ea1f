"""Conversations as token files: tokens, labels, and GPT-NeoX's file of one reward for each conversation."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from megatron_lite.data.chat.conversation import Conversation
from megatron_lite.data.chat.encoding import ChatEncoder
from megatron_lite.data.preprocess import LABEL_TYPE, Pace, encode_records
from megatron_lite.data.readers import Labelled, Reading, read_placed_records
from megatron_lite.data.readers.fields import has_fields
from megatron_lite.data.readers.remote import shown
from megatron_lite.data.token_file import NOT_LEARNED, TokenFileWriter, write_token_file
from megatron_lite.utils.errors import DataError


class NeoXEncoder(ChatEncoder):
    """As in GPT-NeoX's files, the tokenizer's end token follows the template's tokens."""

    for_reward_model = False
    """Then two follow, and only the last has a label: the score is read there."""

    def encode_one(self, conversation: Conversation) -> Labelled:
        own, end = super().encode_one(conversation), self.template.tokenizer.eod_id
        ids = np.append(own.ids, np.full(1 + self.for_reward_model, end, np.int32))
        if self.for_reward_model:
            return Labelled(ids, np.where(np.arange(len(ids)) == len(ids) - 1, ids, NOT_LEARNED))
        return Labelled(ids, np.append(own.labels, np.int32(end if own.labels[-1] >= 0 else NOT_LEARNED)))


def write_conversations(
    inputs: Sequence[str],
    reading: Reading,
    encoder: ChatEncoder,
    outputs: Iterable[tuple[Path, Path | None]],
    rewards_outputs: Sequence[Path],
    name: str,
    pace: Pace | None = None,
) -> dict[Path, TokenFileWriter]:
    """`outputs` has the prefixes of the tokens and the labels for each conversation that `reading.parse` gives."""
    if other := next((path for path in inputs if not has_fields(path)), None):
        raise DataError(f"{shown(other)} cannot hold conversations, which are read from JSON, Parquet and Arrow.")
    rewards: list[float] = []
    with ExitStack() as stack:
        pairs = list(outputs)
        prefixes = [prefix for pair in pairs for prefix in pair if prefix is not None]
        writers = {prefix: stack.enter_context(write_token_file(prefix, LABEL_TYPE)) for prefix in prefixes}
        batches = encode_records(read_placed_records(inputs, reading), reading, encoder, pace or Pace())
        for encoded in stack.enter_context(closing(batches)):
            for (tokens, labels), field in zip(pairs, encoded, strict=True):
                writers[tokens].add(field.tokens, field.lengths)
                if labels is not None and field.labels is not None:
                    writers[labels].add(field.labels, field.lengths)
            rewards += encoded[0].rewards
        if not writers[prefixes[0]].documents:
            raise DataError(f"{name} holds no conversation: it is empty, or every record was skipped.")
        values = np.array(rewards, np.float32)
        dtype = LABEL_TYPE if np.isin(values, (-1, 0, 1)).all() else values.dtype
        for prefix in rewards_outputs if rewards else ():
            writers[prefix] = stack.enter_context(write_token_file(prefix, dtype))
            writers[prefix].add(values, np.ones(len(values), np.int64))
    return writers
