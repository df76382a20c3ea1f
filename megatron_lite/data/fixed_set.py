"""A dataset read once, in file order, so that every evaluation scores the same tokens."""

import numpy as np

from megatron_lite.data.order import Order, best_fit_order
from megatron_lite.data.samples import IGNORED, Packing, Rows, blank_rows, read_sample
from megatron_lite.data.source import Source
from megatron_lite.utils.errors import DataError


class FixedSet:
    """Packed, each token but the first is a target once. Otherwise each document begins a row, and may take several."""

    def __init__(self, source: Source, packing: Packing, most_tokens: int | None = None, masked: bool = False) -> None:
        """With `masked`, documents that are packed by best fit share rows, which then changes no loss."""
        packing = packing.of(source)
        self.all_tokens = source.file.token_count
        first, tokens = source.file.span[0], min(most_tokens or self.all_tokens, self.all_tokens)
        self.source = (
            source if tokens == self.all_tokens else source.part(source.file.between_tokens(first, first + tokens))
        )
        self._packing, lengths = packing, self.source.file.lengths.astype(np.int64)
        self._order = (_joined if packing.pack_impl == "packed" else _apart)(lengths, packing.seq_length)
        if masked and packing.pack_impl == "best_fit" and len(self):
            self._order = _sharing_rows(self._order, packing.seq_length + 1)
        if not len(self):
            raise DataError(f"{source.name} has nothing to predict: it needs a document of at least two tokens.")

    def __len__(self) -> int:
        return len(self._order.shuffle)

    def rows(self, first: int, count: int) -> Rows:
        """Rows beyond the last are padding."""
        rows = blank_rows(count, self._packing.seq_length)
        rows.targets.fill(IGNORED)
        for sample in range(first, min(first + count, len(self))):
            read_sample(self.source, self._packing, self._order, sample, rows, sample - first)
        return rows

    def describe(self) -> str:
        tokens = self.source.file.token_count
        return (
            f"{tokens:,} tokens" if tokens == self.all_tokens else f"the first {tokens:,} of {self.all_tokens:,} tokens"
        )


def _joined(lengths: np.ndarray, seq_length: int) -> Order:
    ends = np.cumsum(lengths)
    last = int(lengths.sum()) - 1
    if last < 1:
        return _apart(lengths[:0], seq_length)
    firsts = np.append(np.arange(0, last, seq_length), last)
    documents = np.searchsorted(ends, firsts, side="right")
    starts = np.stack([documents, firsts - (ends - lengths)[documents]], 1)
    return Order(np.arange(len(lengths)), starts, np.arange(len(firsts) - 1))


def _apart(lengths: np.ndarray, seq_length: int) -> Order:
    windows = -(-np.maximum(lengths - 1, 0) // seq_length)
    documents = np.repeat(np.arange(len(lengths)), windows)
    begins = (np.arange(len(documents)) - np.repeat(np.cumsum(windows) - windows, windows)) * seq_length
    rows = np.arange(len(documents) + 1)
    spans = np.stack([documents, begins, lengths[documents]], 1)
    return Order(documents, np.stack([rows, np.zeros_like(rows)], 1), rows[:-1], spans)


def _sharing_rows(apart: Order, capacity: int) -> Order:
    assert apart.spans is not None
    documents, begins, ends = apart.spans.T
    sizes = np.minimum(ends - begins, capacity)
    order = best_fit_order(sizes, sizes > 0, capacity, np.random.RandomState(0))
    spans = np.stack([documents, begins, begins + sizes], 1)[order.documents]
    return Order(spans[:, 0], order.starts, np.arange(len(order.shuffle)), spans)
