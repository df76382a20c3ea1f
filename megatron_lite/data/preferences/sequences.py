"""From a sample's number to its sequences, and from sequences to rows."""

from typing import NamedTuple

import numpy as np
import xxhash

from megatron_lite.config.optimization import LossConfig
from megatron_lite.data.preferences.examples import Examples
from megatron_lite.data.samples import IGNORED
from megatron_lite.data.stream import SampleStream
from megatron_lite.data.targets import mask_targets


class Sequence(NamedTuple):
    """It ends with its last target, so its inputs are all its tokens but one."""

    tokens: np.ndarray  # int64 [length + 1]
    targets: np.ndarray  # int64 [length], negative where nothing counts

    @property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.tokens.tobytes() + self.targets.tobytes())

    @property
    def prompt_length(self) -> int:
        """The tokens before its first target."""
        return int((self.targets >= 0).argmax()) + 1


class Example(NamedTuple):
    sequences: list[Sequence]  # the chosen and the rejected one, or a single one
    reward: float


def read_example(stream: SampleStream, sample: int, loss: LossConfig) -> Example:
    source, number = stream.document(sample)
    assert isinstance(source, Examples)
    sequences = []
    for tokens, labels in source.read(number):
        tokens, targets = tokens[: stream.seq_length + 1], labels[1 : stream.seq_length + 1]
        length = int(np.flatnonzero(targets >= 0)[-1]) + 1
        sequences.append(Sequence(tokens[: length + 1], targets[:length]))
        if loss.examples and not loss.examples.is_scored:
            mask_targets(tokens[:length], targets[:length], loss, stream.eod_id)
    return Example(sequences, 0.0 if source.rewards is None else float(source.rewards[number]))


def mismatched(first: Sequence, second: Sequence, seq_length: int) -> Sequence:
    """The prompt of the first with the completion of the second, cut to `seq_length`."""
    prompt, skipped = first.prompt_length, second.prompt_length
    tokens = np.concatenate([first.tokens[:prompt], second.tokens[skipped:]])
    targets = np.concatenate([first.targets[: prompt - 1], second.targets[skipped - 1 :]])
    return Sequence(tokens[: seq_length + 1], targets[:seq_length])


class RowFormat(NamedTuple):
    multiple: int  # a row is padded to a multiple of this
    packs: bool  # all sequences share one row; else each has its own


class LaidOut(NamedTuple):
    tokens: np.ndarray  # int64 [rows, length]
    targets: np.ndarray  # int64 [rows, length]
    documents: np.ndarray  # int32 [rows, length], from 0 in each row; padding is one more
    spans: np.ndarray  # int64 [sequences, 2]: where each begins and ends in the flattened rows


def lay_out(sequences: list[Sequence], form: RowFormat) -> LaidOut:
    lengths = np.array([len(each.targets) for each in sequences])
    rows, needed = (1, lengths.sum()) if form.packs else (len(sequences), lengths.max())
    shape = (rows, needed + -needed % form.multiple)
    firsts = lengths.cumsum() - lengths if form.packs else np.arange(rows) * shape[1]
    tokens, targets = np.zeros(shape, np.int64), np.full(shape, IGNORED, np.int64)
    documents = np.full(shape, len(sequences) // rows, np.int32)
    for number, (sequence, first, length) in enumerate(zip(sequences, firsts, lengths, strict=True)):
        span = slice(first, first + length)
        tokens.reshape(-1)[span], targets.reshape(-1)[span] = sequence.tokens[:-1], sequence.targets
        documents.reshape(-1)[span] = number * form.packs
    return LaidOut(tokens, targets, documents, np.stack([firsts, firsts + lengths], 1))
