"""The endless sequence of samples of one dataset."""

import threading
from bisect import bisect_right
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np

from megatron_lite.config.data import PackImpl
from megatron_lite.data.index_size import MANY_PASSES, index_bytes, require_memory
from megatron_lite.data.order import Order, one_document_order, packed_order, whole_documents_order
from megatron_lite.data.source import Source, check_ids
from megatron_lite.errors import DataError
from megatron_lite.notices import notice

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


class Samples:
    """The order that was planned when the run began and, after it, one freshly shuffled pass after another.

    Nothing here depends on how long the run turns out to be, so a run can be extended without its past changing.
    """

    def __init__(self, source: Source, packing: Packing, seed: int, planned: int | None) -> None:
        """The first order holds at least `planned` samples, or one pass if that is None."""
        self.source, self._packing, self._seed, self._planned = source, packing, seed, planned
        self._ends: list[int] = []  # the position at which each order ends
        self._lock = threading.Lock()
        self._order = lru_cache(maxsize=4)(self._fetch_order)

    def locate(self, position: int) -> tuple[Order, int]:
        """The order that holds a position, and the number of the sample in it."""
        with self._lock:
            while (start := self._ends[-1] if self._ends else 0) <= position:
                if len(self._ends) >= MANY_PASSES and self._packing.pack_impl != "pack_until_overflow":
                    later, within = divmod(position - start, start - self._ends[-2])  # these passes are equally long
                    order = self._order(len(self._ends) + later)
                    return order, int(order.shuffle[within])
                self._ends.append(start + len(self._order(len(self._ends)).shuffle))
            number = bisect_right(self._ends, position)
            order = self._order(number)
        return order, int(order.shuffle[position - (self._ends[number - 1] if number else 0)])

    def prepare(self, position: int) -> None:
        """Build the orders up to a position, so that training need not. Of very many, only the first."""
        self.locate(0)
        while self._ends[-1] <= position and len(self._ends) < MANY_PASSES:
            self.locate(self._ends[-1])

    def first_order_length(self) -> int:
        return len(self.locate(0)[0].shuffle)

    def passes(self, samples: int) -> float:
        """How many times this many samples go through the dataset."""
        if self._packing.pack_impl == "packed":
            return samples * self._packing.seq_length / self.source.file.token_count
        order = self.locate(0)[0]
        return samples * len(order.documents) / len(order.shuffle) / int(self._usable.sum())

    def read_into(self, rows: Rows, row: int, position: int) -> None:
        source, packing = self.source, self._packing
        order, sample = self.locate(position)
        (first, skip), (last, _) = order.starts[sample : sample + 2].tolist()
        documents = order.documents[first : last + (packing.pack_impl == "packed")].tolist()

        tokens, labels = rows.tokens[row], np.full(packing.seq_length + 1, IGNORED)
        filled = number = 0
        for document in documents:
            piece = source.file[document][skip : skip + len(tokens) - filled]
            place = slice(filled, filled + len(piece))
            tokens[place] = piece
            labels[place] = piece if source.labels is None else source.labels[document][skip : skip + len(piece)]
            rows.documents[row, place] = number
            filled, number, skip = place.stop, number + (len(piece) > 0), 0
        if packing.pack_impl == "prepacked":
            rows.documents[row, 1:] = np.cumsum(tokens[:-2] == packing.eod_id)
            number = int(rows.documents[row, :filled].max()) + 1
        rows.documents[row, filled:] = number
        rows.targets[row] = np.where(labels[1:] < 0, IGNORED, labels[1:])

        check_ids(source.name, int(tokens.min()), int(tokens.max()), packing.vocab_size)
        if source.labels is not None:
            check_ids(str(source.labels.prefix), 0, int(labels.max()), packing.vocab_size)

    def _fetch_order(self, number: int) -> Order:
        file, packing = self.source.file, self._packing
        samples = self._planned if number == 0 else None
        whole_run = max(1.0, (samples or 0) * packing.seq_length / file.token_count)
        if whole_run * (len(file) + file.token_count / packing.seq_length) < _WORTH_CACHING:
            return self._build_order(number, samples)
        key = [self.source.fingerprint, packing.seq_length, packing.pack_impl, packing.allow_chopped]
        arrays = self.source.cache.arrays(
            "order",
            [*key, self._seed, number, samples],
            len(Order._fields),
            lambda: self._build_order(number, samples),
            f"Building the sample index of {self.source.name}",
        )
        return Order(*arrays)

    def _build_order(self, number: int, samples: int | None) -> Order:
        random = np.random.RandomState([self._seed, number % 2**32] if number else self._seed)
        seq_length, pack_impl = self._packing.seq_length, self._packing.pack_impl
        size, _ = index_bytes(self.source, seq_length, pack_impl, samples)
        require_memory(size, f"The sample index of {self.source.name}")
        lengths = np.array(self.source.file.lengths)  # an aligned copy in memory, for the random access below
        if pack_impl == "packed":
            return packed_order(lengths, seq_length, samples or 1, random)
        if pack_impl == "pack_until_overflow":
            return whole_documents_order(lengths, self._usable, seq_length, samples or 1, random)
        if pack_impl == "unpacked":
            return one_document_order(self._usable, samples or 1, random)
        return one_document_order(self._usable, 1, random)  # prepacked: every pass is a shuffle of all the rows

    @cached_property
    def _usable(self) -> np.ndarray:
        """Which documents are read, in the modes that keep them whole."""
        lengths, name, longest = self.source.file.lengths, self.source.name, self._packing.seq_length + 1
        too_long = lengths > longest
        usable = (lengths > 0) & (self._packing.allow_chopped | ~too_long)
        if not usable.any():
            raise DataError(
                f"Every document of {name} is longer than a sample ({longest} tokens). "
                "Raise seq_length, or set allow_chopped: true."
            )
        if too_long.any():
            fate = "cut to that length" if self._packing.allow_chopped else "left out"
            notice(f"{too_long.sum():,} of {len(lengths):,} documents of {name} exceed {longest} tokens and are {fate}")
        return usable
