"""The order of a dataset's samples, for each way of packing documents.

All but `best_fit_order` are GPT-NeoX's orders, draw for draw, which is why they use NumPy's legacy generator.
NumPy promises never to change its stream, so an order can be rebuilt from its seed for good.
"""

from array import array
from bisect import bisect_left, insort
from collections import defaultdict
from typing import NamedTuple

import numpy as np

_BLOCK = 1 << 20  # documents handled at a time


class Order(NamedTuple):
    """Whole passes over a dataset. The sample served at position `i` is number `shuffle[i]`."""

    documents: np.ndarray  # [passes * documents]: the documents, in the order in which they are joined
    starts: np.ndarray  # [samples + 1, 2]: where each sample begins, as (place in `documents`, token within that one)
    shuffle: np.ndarray  # [samples]
    spans: np.ndarray | None = None  # [len(documents), 3]: (document, first token, end token), if only parts are joined


def packed_order(lengths: np.ndarray, seq_length: int, samples: int, random: np.random.RandomState) -> Order:
    """Join the documents of enough passes, shuffled together, and begin a sample at every `seq_length`-th token."""
    tokens = int(lengths.sum(dtype=np.int64))
    passes = -(-(samples * seq_length + 1) // tokens)
    samples = (passes * tokens - 1) // seq_length  # neighbours share a token: one's last target is the next's input
    documents = np.tile(_count_up(len(lengths)), passes)
    random.shuffle(documents)

    starts = np.empty((samples + 1, 2), _type_for(len(documents)))
    position = 0
    for first in range(0, len(documents), _BLOCK):
        edges = position + np.concatenate([[0], lengths[documents[first : first + _BLOCK]].cumsum(dtype=np.int64)])
        begun = -(-edges // seq_length)  # how many samples begin before each edge between documents
        places = np.repeat(np.arange(len(edges) - 1), np.diff(begun))
        starts[begun[0] : begun[-1], 0] = first + places
        starts[begun[0] : begun[-1], 1] = np.arange(begun[0], begun[-1]) * seq_length - edges[places]
        position = int(edges[-1])
    return Order(documents, starts, _permutation(samples, random))


def whole_documents_order(
    lengths: np.ndarray, usable: np.ndarray, seq_length: int, samples: int, random: np.random.RandomState
) -> Order:
    """Fill each sample with shuffled documents until the next would not fit. `usable` is a mask over the documents."""
    shuffle = _permutation(samples, random)
    deck, passes, firsts = _count_up(len(lengths)), [], array("q")
    room = place = 0
    while len(firsts) < samples:
        random.shuffle(deck)
        passes.append(deck[usable[deck]])
        for block in range(0, len(passes[-1]), _BLOCK):
            for length in lengths[passes[-1][block : block + _BLOCK]].tolist():
                if length > room:
                    firsts.append(place)
                    room = seq_length + 1
                room -= length
                place += 1
    return _of_whole_documents(np.concatenate(passes), np.append(firsts, place), shuffle, random)


def best_fit_order(lengths: np.ndarray, usable: np.ndarray, capacity: int, random: np.random.RandomState) -> Order:
    """One pass of best-fit decreasing: from the longest down, each document joins the fullest sample that has room.

    Chance only orders documents of equal length, and the samples. So every pass has as many samples.
    """
    documents = np.flatnonzero(usable).astype(_type_for(len(usable)))
    random.shuffle(documents)
    sizes = np.minimum(lengths[documents], capacity).astype(np.int64)
    by_size = np.argsort(-sizes, kind="stable")

    samples_with: defaultdict[int, list[int]] = defaultdict(list)  # by the room that they have left
    rooms: list[int] = []  # the sizes of room that some sample has, ascending
    sample_of, samples = array("q"), 0
    for size in sizes[by_size].tolist():
        if (place := bisect_left(rooms, size)) == len(rooms):
            room, sample, samples = capacity, samples, samples + 1
        else:
            room = rooms[place]
            sample = samples_with[room].pop()
            if not samples_with[room]:
                del rooms[place]
        sample_of.append(sample)
        if not samples_with[room - size]:
            insort(rooms, room - size)
        samples_with[room - size].append(sample)

    firsts = np.concatenate([[0], np.bincount(sample_of).cumsum()])
    joined = documents[by_size][np.argsort(sample_of, kind="stable")]
    return _of_whole_documents(joined, firsts, _permutation(samples, random), random)


def one_document_order(usable: np.ndarray, samples: int, random: np.random.RandomState) -> Order:
    """Give each document its own sample, going round the file as often as needed."""
    one_pass = np.flatnonzero(usable).astype(_type_for(len(usable)))
    documents = np.tile(one_pass, -(-samples // len(one_pass)))
    return _of_whole_documents(documents, _count_up(len(documents) + 1), _permutation(samples, random), random)


def _of_whole_documents(
    documents: np.ndarray, firsts: np.ndarray, shuffle: np.ndarray, random: np.random.RandomState
) -> Order:
    """The rest of the last pass follows the samples asked for, so that a longer run sees it before anything repeats."""
    rest = len(shuffle) + _permutation(len(firsts) - 1 - len(shuffle), random).astype(_type_for(len(firsts)))
    return Order(documents, np.stack([firsts, np.zeros_like(firsts)], axis=1), np.concatenate([shuffle, rest]))


def _type_for(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 else np.int64


def _count_up(count: int) -> np.ndarray:
    return np.arange(count, dtype=_type_for(count))


def _permutation(count: int, random: np.random.RandomState) -> np.ndarray:
    numbers = _count_up(count)
    random.shuffle(numbers)
    return numbers
