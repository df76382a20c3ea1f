"""What a sample order has not served yet, so that a run can pack it anew for another `seq_length`.

Both functions give spans: rows of (document, first token, end token).
"""

import numpy as np

from megatron_lite.data.order import Order


def unread_of_packed(order: Order, served: int, lengths: np.ndarray, seq_length: int) -> np.ndarray:
    """The served samples lie all over the joined documents, so most of what is left are parts of documents."""
    spans = whole_documents(order.documents, lengths) if order.spans is None else order.spans
    edges = np.concatenate([[0], (spans[:, 2] - spans[:, 1]).cumsum()])  # of the spans, in the joined tokens

    is_unread = np.ones(len(order.shuffle) + 1, np.int8)  # the last is the rest that fills no sample
    is_unread[order.shuffle[:served]] = 0
    turns = np.flatnonzero(np.diff(is_unread, prepend=np.int8(0), append=np.int8(0))) * seq_length
    begins, ends = turns[0::2], np.minimum(turns[1::2] + 1, edges[-1])  # a sample's last target lies in the next

    # Cut each unread stretch at the edges within it.
    firsts = np.searchsorted(edges, begins, "right") - 1
    counts = np.searchsorted(edges, ends, "left") - firsts
    places = np.arange(counts.sum()) + np.repeat(firsts - (counts.cumsum() - counts), counts)
    unread = spans[places]
    unread[:, 1] += np.maximum(0, np.repeat(begins, counts) - edges[places])
    unread[:, 2] -= np.maximum(0, edges[places + 1] - np.repeat(ends, counts))
    return unread[unread[:, 2] > unread[:, 1]]


def unread_of_whole_documents(order: Order, served: int, lengths: np.ndarray) -> np.ndarray:
    is_unread = np.ones(len(order.shuffle), bool)
    is_unread[order.shuffle[:served]] = False
    return whole_documents(order.documents[np.repeat(is_unread, np.diff(order.starts[:, 0]))], lengths)


def whole_documents(documents: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    return np.stack([documents, np.zeros_like(documents), lengths[documents]], axis=1, dtype=np.int64)
