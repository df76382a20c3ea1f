"""The endless sequence of samples of one dataset."""

import threading
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from pydantic import BaseModel

from megatron_lite.config.data import PackImpl
from megatron_lite.config.section import Count, Positive
from megatron_lite.data.index_size import MANY_PASSES, index_bytes, require_memory
from megatron_lite.data.order import Order, best_fit_order, one_document_order, packed_order, whole_documents_order
from megatron_lite.data.source import Source, check_ids
from megatron_lite.data.unread import unread_of_packed, unread_of_whole_documents, whole_documents
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notice

IGNORED = -100  # a target from which nothing is learned

_WORTH_CACHING = 200_000  # entries; a smaller order is built in a few milliseconds


class Rows(NamedTuple):
    tokens: np.ndarray  # int64 [rows, seq_length + 1], padded with 0
    targets: np.ndarray  # int64 [rows, seq_length]
    documents: np.ndarray  # int32 [rows, seq_length]: each input's document, from 0 in each row; padding is one more


@dataclass(frozen=True)
class Packing:
    seq_length: int
    pack_impl: PackImpl
    allow_chopped: bool
    vocab_size: int
    eod_id: int

    def of(self, source: Source) -> "Packing":
        """A conversation is never joined to the next, or spread over two samples."""
        return (
            replace(self, pack_impl="best_fit") if source.holds_conversations and self.pack_impl == "packed" else self
        )


class Fill(NamedTuple):
    """Of one pass over a dataset whose documents stay whole."""

    samples: int
    tokens: int
    trained: int
    cut: int
    left_out: int


class EarlierPacking(BaseModel, frozen=True, extra="forbid"):
    """How much of a dataset was read under a packing that the run has left behind."""

    seq_length: Positive
    pack_impl: PackImpl
    allow_chopped: bool
    planned: Positive | None
    served: Count


class Samples:
    """The order that was planned when the run began and, after it, one freshly shuffled pass after another.

    Nothing here depends on how long the run turns out to be, so a run can be extended without its past changing.
    """

    def __init__(
        self, source: Source, packing: Packing, seed: int, planned: int | None, earlier: Sequence[EarlierPacking] = ()
    ) -> None:
        """The first order holds at least `planned` samples, or one pass if that is None.

        After `earlier` readings, it holds what the last of them left unread of its order.
        """
        self.source, self._packing, self._seed, self._planned = source, packing.of(source), seed, planned
        self._earlier = tuple(earlier)
        self._ends: list[int] = []  # the position at which each order ends
        self._lock = threading.Lock()
        self._order = lru_cache(maxsize=4)(self._fetch_order)

    def locate(self, position: int) -> tuple[Order, int]:
        """The order that holds a position, and the number of the sample in it."""
        order, within = self._order_at(position)
        return order, int(order.shuffle[within])

    def prepare(self, position: int) -> None:
        """Build the orders up to a position, so that training need not. Of very many, only the first."""
        self.locate(0)
        while self._ends[-1] <= position and len(self._ends) < MANY_PASSES:
            self.locate(self._ends[-1])

    def first_order_length(self) -> int:
        return len(self.locate(0)[0].shuffle)

    def passes(self, samples: int) -> float:
        """How many times this many samples, and the earlier readings, go through the dataset."""
        before = self._previous.passes(self._earlier[-1].served) if self._earlier else 0.0
        if self._packing.pack_impl == "packed":
            return before + samples * self._packing.seq_length / self.source.file.token_count
        order = self.locate(0)[0]
        return before + samples * len(order.documents) / len(order.shuffle) / int(self._usable.sum())

    def point_out_long_documents(self) -> None:
        lengths, longest = self.source.lengths, self._packing.seq_length + 1
        if self._packing.pack_impl != "packed" and (too_long := int((lengths > longest).sum())):
            fate = "cut to that length" if self._packing.allow_chopped else "left out"
            if self._packing.allow_chopped and (unusable := int((~self._usable[lengths > longest]).sum())):
                fate += f", except {unusable:,} that are left out because no trained token would remain"
            notice(
                f"{too_long:,} of {len(lengths):,} documents of {self.source.name} exceed {longest} tokens "
                f"and are {fate}"
            )

    def fill(self) -> Fill | None:
        """None unless it is packed by best fit, or is a dataset with labels whose documents stay whole."""
        pack_impl, longest = self._packing.pack_impl, self._packing.seq_length + 1
        if pack_impl in ("packed", "prepacked") or (pack_impl != "best_fit" and self.source.labels is None):
            return None
        lengths, usable = self.source.file.lengths, self._usable
        order = self._order(1 if self._earlier else 0)
        return Fill(
            samples=round(len(order.shuffle) * int(usable.sum()) / len(order.documents)),
            tokens=int(np.minimum(lengths[usable], longest).sum(dtype=np.int64)),
            trained=int(self._trained_tokens[usable].sum(dtype=np.int64)),
            cut=int((usable & (lengths > longest)).sum()),
            left_out=int((~usable & (lengths > 0)).sum()),
        )

    def read_into(self, rows: Rows, row: int, position: int) -> None:
        read_sample(self.source, self._packing, *self.locate(position), rows, row)

    def _order_at(self, position: int) -> tuple[Order, int]:
        """The order that holds a position, and how many of its samples come before that."""
        with self._lock:
            while (start := self._ends[-1] if self._ends else 0) <= position:
                if len(self._ends) >= MANY_PASSES and self._packing.pack_impl != "pack_until_overflow":
                    later, within = divmod(position - start, start - self._ends[-2])  # these passes are equally long
                    return self._order(len(self._ends) + later), within
                self._ends.append(start + len(self._order(len(self._ends)).shuffle))
            number = bisect_right(self._ends, position)
            return self._order(number), position - (self._ends[number - 1] if number else 0)

    def _fetch_order(self, number: int) -> Order:
        file, packing = self.source.file, self._packing
        samples = self._planned if number == 0 else None
        whole_run = max(1.0, (samples or 0) * packing.seq_length / file.token_count)
        if whole_run * (len(file) + file.token_count / packing.seq_length) < _WORTH_CACHING:
            return self._build_order(number, samples)
        key = [self.source.fingerprint, packing.seq_length, packing.pack_impl, packing.allow_chopped]
        count = 4 if self._earlier and number == 0 else 3  # the others have no spans
        arrays = self.source.cache.arrays(
            "order",
            [*key, self._seed, number, samples, *(reading.model_dump() for reading in self._earlier)],
            count,
            lambda: [array for array in self._build_order(number, samples) if array is not None],
            f"Building the sample index of {self.source.name}",
        )
        return Order(*arrays)

    def _build_order(self, number: int, samples: int | None) -> Order:
        seed = [self._seed, number % 2**32] if number else self._seed
        random = np.random.RandomState([self._seed, number % 2**32, len(self._earlier)] if self._earlier else seed)
        seq_length, pack_impl = self._packing.seq_length, self._packing.pack_impl
        size, _ = index_bytes(self.source, seq_length, pack_impl, samples)
        require_memory(size, f"The sample index of {self.source.name}")
        lengths = np.array(self.source.file.lengths)  # an aligned copy in memory, for the random access below
        if self._earlier and number == 0:
            return self._order_of_unread(lengths, random)
        return self._pack(lengths, None if pack_impl == "packed" else self._usable, samples or 1, random)

    def _pack(
        self, lengths: np.ndarray, usable: np.ndarray | None, samples: int, random: np.random.RandomState
    ) -> Order:
        seq_length, pack_impl = self._packing.seq_length, self._packing.pack_impl
        if usable is None:
            return packed_order(lengths, seq_length, samples, random)
        if pack_impl == "pack_until_overflow":
            return whole_documents_order(lengths, usable, seq_length, samples, random)
        if pack_impl == "best_fit":
            return best_fit_order(lengths, usable, seq_length + 1, random)
        # With prepacked, every pass is a shuffle of all the rows.
        return one_document_order(usable, samples if pack_impl == "unpacked" else 1, random)

    def _order_of_unread(self, lengths: np.ndarray, random: np.random.RandomState) -> Order:
        """One pass over what is unread, with each unread part of a document packed like a document."""
        last, is_packed = self._earlier[-1], self._packing.pack_impl == "packed"
        old, served = self._previous._order_at(last.served)
        if self._previous._packing.pack_impl == "packed":
            spans = unread_of_packed(old, served, lengths, last.seq_length)
        else:
            left_out = whole_documents(np.flatnonzero((lengths > 0) & ~self._previous._usable), lengths)
            spans = np.concatenate([unread_of_whole_documents(old, served, lengths), left_out])
        if not is_packed:
            spans = spans[(spans[:, 2] - spans[:, 1] == lengths[spans[:, 0]]) & self._usable[spans[:, 0]]]
        sizes = spans[:, 2] - spans[:, 1]
        if sizes.sum() <= self._packing.seq_length * is_packed:
            return Order(spans[:0, 0], np.zeros((1, 2), np.int64), spans[:0, 0], spans[:0])
        order = self._pack(sizes, None if is_packed else sizes > 0, 1, random)
        spans = spans[order.documents]
        return order._replace(documents=spans[:, 0], spans=spans)

    @cached_property
    def _previous(self) -> "Samples":
        *before, last = self._earlier
        packing = replace(
            self._packing, seq_length=last.seq_length, pack_impl=last.pack_impl, allow_chopped=last.allow_chopped
        )
        return Samples(self.source, packing, self._seed, last.planned, before)

    @cached_property
    def _usable(self) -> np.ndarray:
        """Which documents are read, in the modes that keep them whole."""
        lengths, name, longest = self.source.file.lengths, self.source.name, self._packing.seq_length + 1
        usable = self.source.usable(self._packing.seq_length, self._packing.allow_chopped)
        if usable.any() and self._packing.pack_impl == "best_fit":
            usable &= (lengths <= longest) | (self._trained_tokens > 0)
        if not usable.any():
            chops = self._packing.allow_chopped
            rest = ": a cut would leave nothing to train on" if chops else ", or set allow_chopped: true"
            raise DataError(
                f"Every document of {name} is longer than a sample ({longest} tokens). Raise seq_length{rest}."
            )
        return usable

    @cached_property
    def _trained_tokens(self) -> np.ndarray:
        """Of each document, once it is cut to a sample's length."""
        source, longest = self.source, self._packing.seq_length + 1
        if (labels := source.labels) is None:
            return np.clip(source.file.lengths, 1, longest) - 1

        def count() -> list[np.ndarray]:
            counts = (np.count_nonzero(labels[document][1:longest] >= 0) for document in range(len(labels)))
            return [np.fromiter(counts, np.int32, len(labels))]

        if len(labels) < _WORTH_CACHING // 10:
            return count()[0]
        doing = f"Counting the trained tokens of {source.name}"
        return source.cache.arrays("trained", [source.fingerprint, longest], 1, count, doing)[0]


def blank_rows(count: int, seq_length: int) -> Rows:
    shape = (count, seq_length)
    return Rows(np.zeros((count, seq_length + 1), np.int64), np.empty(shape, np.int64), np.zeros(shape, np.int32))


def read_sample(source: Source, packing: Packing, order: Order, sample: int, rows: Rows, row: int) -> None:
    """Fill one of some blank rows."""
    (first, skip), (last, _) = order.starts[sample : sample + 2].tolist()
    joined = slice(first, last + (packing.pack_impl == "packed"))
    if order.spans is None:
        spans = [(document, 0, None) for document in order.documents[joined].tolist()]
    else:
        spans = order.spans[joined].tolist()

    tokens, labels = rows.tokens[row], np.full(packing.seq_length + 1, IGNORED)
    filled, number, follows_a_cut = 0, 0, False
    for document, begin, end in spans:
        whole = source.file[document]
        piece = whole[begin:end][skip : skip + len(tokens) - filled]
        place, within = slice(filled, filled + len(piece)), slice(begin + skip, begin + skip + len(piece))
        tokens[place] = piece
        labels[place] = piece if source.labels is None else source.labels[document][within]
        if len(piece) and (begin or follows_a_cut or packing.pack_impl == "best_fit" or source.holds_conversations):
            labels[filled] = IGNORED  # it does not follow from the token before it
        rows.documents[row, place] = number
        filled, number, skip = place.stop, number + (len(piece) > 0), 0
        follows_a_cut = end is not None and end < len(whole)
    if packing.pack_impl == "prepacked":
        rows.documents[row, 1:] = np.cumsum(tokens[:-2] == packing.eod_id)
        number = int(rows.documents[row, :filled].max()) + 1
    rows.documents[row, filled:] = number
    rows.targets[row] = np.where(labels[1:] < 0, IGNORED, labels[1:])

    check_ids(source.name, int(tokens.min()), int(tokens.max()), packing.vocab_size)
    if source.labels is not None:
        check_ids(str(source.labels.prefix), 0, int(labels.max()), packing.vocab_size)
