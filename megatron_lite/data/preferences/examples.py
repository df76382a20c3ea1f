"""A dataset whose documents are examples: pairs of sequences, or single ones with a reward."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import xxhash

from megatron_lite.data.fingerprints import digest_of
from megatron_lite.data.samples import IGNORED
from megatron_lite.data.source import Source
from megatron_lite.data.token_file import TokenFile
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

_WORTH_CACHING = 20_000  # documents
_NEVER = np.iinfo(np.int32).max


@dataclass(frozen=True, eq=False)
class Examples(Source):
    """Its own `file` and `labels` are those of each example's first sequence."""

    members: tuple[Source, ...] = ()
    """For each sequence of an example, the dataset that holds it."""
    rewards: np.ndarray | None = None
    has_targets: np.ndarray | None = None
    """Whether each example has something to learn from, once it is cut to the run's `seq_length`."""
    scores_the_end: bool = False
    """A reward model reads each document to its last token, whatever its labels."""

    @cached_property
    def lengths(self) -> np.ndarray:
        return np.max([each.file.lengths for each in self.members], axis=0) + self.scores_the_end

    @property
    def token_files(self) -> list[TokenFile]:
        return [file for each in self.members for file in each.token_files]

    def usable(self, seq_length: int, allow_chopped: bool) -> np.ndarray:
        return super().usable(seq_length, allow_chopped) & (True if self.has_targets is None else self.has_targets)

    def read(self, number: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Each sequence's tokens and its unshifted labels, as int64 copies."""
        for member in self.members:
            tokens = member.file[number].astype(np.int64)
            if self.scores_the_end:  # an input needs a target, of which only the position matters
                yield np.append(tokens, tokens[-1]), np.append(np.full(len(tokens), IGNORED), tokens[-1])
            else:
                yield tokens, (tokens if member.labels is None else member.labels[number]).astype(np.int64)

    def part(self, file: TokenFile) -> Self:
        """Only raw data is divided, and it has no empty documents."""
        ends = self.file.span[0] + self.file.lengths.cumsum(dtype=np.int64)
        first = int(np.searchsorted(ends, file.span[0], side="right"))
        own = slice(first, first + len(file))
        return replace(
            super().part(file),
            members=tuple(each.part(each.file.between_documents(own.start, own.stop)) for each in self.members),
            rewards=None if self.rewards is None else self.rewards[own],
            has_targets=None if self.has_targets is None else self.has_targets[own],
        )


def examples_of(members: list[Source], rewards: np.ndarray | None, seq_length: int, scores_the_end: bool) -> Examples:
    """Those with nothing to learn from in `seq_length` tokens are marked as unusable."""
    first, last = members[0], members[-1]
    if len(first.file) != len(last.file):
        raise DataError(
            f"{first.name} has {len(first.file):,} documents and {last.name} has {len(last.file):,}, so they do not "
            "make pairs. Write both with one run of preprocess, with --jsonl-keys chosen rejected."
        )
    examples = Examples(**vars(first), members=tuple(members), rewards=rewards, scores_the_end=scores_the_end)
    needed = examples.lengths if scores_the_end else np.max(list(map(_tokens_to_first_target, members)), axis=0)
    is_empty = needed == _NEVER if rewards is None else (needed == _NEVER) | (rewards == 0)
    usable = ~is_empty & (needed <= seq_length + 1)
    if is_empty.any():
        notice(
            f"{int(is_empty.sum()):,} of the {len(usable):,} examples of {first.name} have no labelled token"
            f"{' or a reward of 0' * (rewards is not None)}, and are left out. "
            f"The first is document {int(is_empty.argmax()):,}, counted from 0"
        )
    if len(usable) and is_empty.all():
        raise DataError(f"{first.name} has nothing to train on. Check its labels and rewards.")
    if rewards is not None and len(kinds := np.unique(rewards[usable] > 0)) == 1:
        kind = "desirable" if kinds[0] else "undesirable"
        notice(f"every example that is read from {first.name} is {kind}, and KTO needs both kinds. Check its labels")
    if len(members) == 2 and (alike := _alike(first, last, usable, seq_length + 1)):
        notice(
            f"in {len(alike):,} of the {len(usable):,} pairs of {first.name}, the chosen and the rejected sequence are "
            f"the same as far as seq_length reaches, so they teach nothing and lower the accuracy. "
            f"The first is document {alike[0]:,}, counted from 0"
        )
    # Which examples are left out decides the order, so a resume must notice if that changes.
    digests = [xxhash.xxh3_128_hexdigest(each.tobytes()) for each in (usable, rewards) if each is not None]
    fingerprint = digest_of([each.fingerprint for each in members], digests, scores_the_end)
    unread = dict.fromkeys(("pack_impl", "chat_loss", "jsonl_key"), "train_impl decides how its examples are read")
    return replace(examples, has_targets=usable, fingerprint=fingerprint, inert_keys={**first.inert_keys, **unread})


def _alike(chosen: Source, rejected: Source, usable: np.ndarray, length: int) -> list[int]:
    """The pairs whose sequences are equal in their first `length` tokens."""
    lengths = [np.minimum(each.file.lengths, length) for each in (chosen, rejected)]
    candidates = np.flatnonzero(usable & (lengths[0] == lengths[1])).tolist()
    return [each for each in candidates if np.array_equal(chosen.file[each][:length], rejected.file[each][:length])]


def _tokens_to_first_target(source: Source) -> np.ndarray:
    """For each document, the length to which it can be cut and still have a target."""
    if (labels := source.labels) is None:
        return np.where(source.file.lengths > 1, 2, _NEVER)

    def find() -> list[np.ndarray]:
        targets = (np.flatnonzero(labels[document][1:] >= 0) for document in range(len(labels)))
        return [np.fromiter((each[0] + 2 if len(each) else _NEVER for each in targets), np.int32, len(labels))]

    if len(labels) < _WORTH_CACHING:
        return find()[0]
    return source.cache.arrays("prompts", source.fingerprint, 1, find, f"Finding the prompts of {source.name}")[0]
