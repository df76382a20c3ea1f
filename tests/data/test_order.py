"""The sample order, against the rules of GPT-NeoX written out in the slowest and plainest way."""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from megatron_lite.data import order
from megatron_lite.utils.errors import DataError
from megatron_lite.utils.notices import notices_so_far


def naive_packed(documents, seq_length, samples, seed):
    passes = 1
    while (passes * sum(map(len, documents)) - 1) // seq_length < samples:
        passes += 1
    random, deck = np.random.RandomState(seed), list(range(len(documents))) * passes
    random.shuffle(deck)
    joined = [(token, place) for place, document in enumerate(deck) for token in documents[document]]
    rows = [joined[start : start + seq_length + 1] for start in range(0, len(joined) - seq_length, seq_length)]
    random.shuffle(rows)
    return [[token for token, _ in row] for row in rows], [[place for _, place in row[:-1]] for row in rows]


def naive_blend(weights, count):
    served = [0] * len(weights)
    for position in range(count):
        behind = [weight * max(position, 1) - done for weight, done in zip(weights, served, strict=True)]
        dataset = behind.index(max(behind))
        yield dataset, served[dataset]
        served[dataset] += 1


def naive_whole_documents(documents, seq_length, samples, seed, allow_chopped):
    random, positions, deck, rows = np.random.RandomState(seed), list(range(samples)), list(documents), []
    random.shuffle(positions)
    while len(rows) <= samples:
        random.shuffle(deck)
        for document in deck:
            if len(document) > seq_length + 1 and not allow_chopped:
                continue
            if rows and len(rows[-1]) + len(document) <= seq_length + 1:
                rows[-1] += document
            else:
                rows.append(list(document))
    return [rows[position][: seq_length + 1] for position in positions]


def unpadded(rows):
    return [[token for token in row if token] for row in rows.tokens.tolist()]


@pytest.mark.parametrize(("seq_length", "samples", "kind"), [(8, 20, "H"), (8, 300, "i"), (1, 50, "q"), (700, 5, "h")])
def test_packed_order(corpus, write_pair, numbered, monkeypatch, seq_length, samples, kind):
    monkeypatch.setattr(order, "_BLOCK", 7)
    documents = write_pair("a", [[], *numbered(20), [], [], *numbered(20, first=1000), []], kind)
    tokens, places = naive_packed(documents, seq_length, samples, seed=1234)

    rows = corpus(data_path="a", split="1", seq_length=seq_length).stream("train", samples).rows(0, len(tokens))

    assert rows.tokens.tolist() == tokens
    assert rows.targets.tolist() == [row[1:] for row in tokens]
    assert rows.documents.tolist() == [np.unique(row, return_inverse=True)[1].tolist() for row in places]
    assert [array.dtype for array in rows] == [np.int64, np.int64, np.int32]


def test_the_order_never_changes(corpus, write_pair):
    write_pair("a", [[1, 2, 3], [4, 5], [6, 7, 8, 9], [10]])
    stream = corpus(data_path="a", split="1", seq_length=3).stream("train", 3)
    assert stream.rows(0, 3).tokens.tolist() == [[4, 5, 6, 7], [7, 8, 9, 10], [1, 2, 3, 4]]
    assert stream.rows(3, 3).tokens.tolist() == [[6, 7, 8, 9], [1, 2, 3, 6], [4, 5, 10, 1]]  # a pass beyond the plan


def test_the_data_seed_wins(corpus, write_pair, numbered):
    documents = write_pair("a", numbered(40))
    rows = corpus(data_path="a", split="1", seed=1, data_seed=0).stream("train", 10).rows(0, 10)
    assert rows.tokens.tolist() == naive_packed(documents, 8, 10, seed=0)[0][:10]


@pytest.mark.parametrize(
    ("split", "count", "edges"),
    [("80,10,10", 50, [0, 40, 45, 50]), ("1/1/1", 10, [0, 4, 7, 10]), ([2, 1, 1], 10, [0, 6, 8, 10])],
)
def test_splits_are_contiguous(corpus, write_pair, numbered, split, count, edges):
    documents = write_pair("a", numbered(count))
    opened = corpus(data_path="a", split=split)
    for n, name in enumerate(["train", "valid", "test"]):
        expected = naive_packed(documents[edges[n] : edges[n + 1]], 8, 12, seed=1234)[0][:12]
        assert opened.stream(name, 12).rows(0, 12).tokens.tolist() == expected


def test_an_empty_split_is_refused_only_if_it_has_weight_and_is_read(corpus, write_pair, numbered):
    write_pair("a", numbered(50))
    assert corpus(data_path="a", split="9,1").stream("test", 5) is None
    assert corpus(train_data_paths="a").stream("valid", 5) is None
    assert corpus(data_path="a").stream("test", 0) is None
    with pytest.raises(DataError, match="leaves the test part of a without a document"):
        corpus(data_path="a").stream("test", 5)
    write_pair("empty", [])
    with pytest.raises(DataError, match="empty, in valid_data_paths, holds no documents"):
        corpus(train_data_paths="a", valid_data_paths=["a", "empty"]).stream("valid", 5)


@pytest.mark.parametrize(
    ("split", "paths_key", "weights_key"),
    [
        ("train", "train_data_paths", "train_data_weights"),
        ("valid", "valid_data_paths", "valid_data_weights"),
        ("test", "test_data_paths", "test_data_weights"),
    ],
)
def test_blend(corpus, write_pair, numbered, split, paths_key, weights_key):
    datasets = [write_pair(name, numbered(30 + n, first=1 + 2000 * n, seed=n)) for n, name in enumerate("abcd")]
    weights, samples = [0.5, 0.2, 0.3], 700
    members = [naive_packed(datasets[n], 8, math.ceil(samples * w * 1.005), 1234)[0] for n, w in enumerate(weights)]
    opened = corpus(**{paths_key: list("abcd"), weights_key: [5, 2, 3, 0]})
    stream = opened.stream(split, samples)

    with ThreadPoolExecutor(4) as pool:
        backwards = list(pool.map(lambda first: stream.rows(first, 1).tokens[0].tolist(), reversed(range(samples))))

    assert backwards[::-1] == [members[dataset][item] for dataset, item in naive_blend(weights, samples)]
    assert [source["weight"] for source in opened.describe()[split]] == weights


def test_a_list_plans_half_a_percent_more_than_data_path(corpus, write_pair):
    documents = write_pair("a", [[n, n, n] for n in range(1, 28)])  # exactly 10 samples in one pass
    for keys, planned in [({"data_path": "a", "split": "1"}, 10), ({"train_data_paths": "a"}, 11)]:
        rows = corpus(**keys).stream("train", 10).rows(0, 10)
        assert rows.tokens.tolist() == naive_packed(documents, 8, planned, 1234)[0][:10]


@pytest.mark.slow
def test_a_long_blend_is_compiled_and_gives_the_same_order(corpus, write_pair, monkeypatch):
    for n, name in enumerate("abc"):
        write_pair(name, [[n] * 5000])
    stream = corpus(train_data_paths=list("abc"), train_data_weights=[1, 2, 4], seq_length=1).stream("train", 100_100)
    expected = [dataset for dataset, _ in naive_blend([1 / 7, 2 / 7, 4 / 7], 101_000)]
    assert stream.rows(99_500, 1500).tokens[:, 0].tolist() == expected[99_500:]

    monkeypatch.setattr("megatron_lite.data.blend._MOST_PREPARED", 500)
    keys = {"train_data_paths": list("abc"), "train_data_weights": [1, 2, 4], "seq_length": 1}
    endless = corpus(**keys).stream("train", 10**12)
    for first in (100_900, 450, 1000):
        assert endless.rows(first, 100).tokens[:, 0].tolist() == expected[first : first + 100]


@pytest.mark.parametrize(("alpha", "share"), [(1.0, 0.9), (0.5, 0.75), (0, 0.5)])
def test_weights_by_number_of_documents(corpus, write_pair, alpha, share):
    write_pair("a", [[1] * 9] * 90)
    write_pair("b", [[2] * 9] * 10)
    keys = {"weight_by_num_documents": True, "weighted_sampler_alpha": alpha, "train_data_weights": [0, 1]}
    rows = corpus(train_data_paths=["a", "b"], **keys).stream("train", 200).rows(0, 200)
    assert (rows.tokens[:, 0] == 1).mean() == pytest.approx(share, abs=0.006)


@pytest.mark.parametrize("allow_chopped", [True, False])
def test_pack_until_overflow(corpus, write_pair, numbered, allow_chopped):
    documents = write_pair("a", numbered(40, longest=12))
    opened = corpus(data_path="a", split="1,1", pack_impl="pack_until_overflow", allow_chopped=allow_chopped)

    rows = opened.stream("valid", 50).rows(0, 50)

    assert unpadded(rows) == naive_whole_documents(documents[20:], 8, 50, 1234, allow_chopped)
    assert (rows.targets == np.where(rows.tokens[:, 1:] == 0, -100, rows.tokens[:, 1:])).all()
    owner = {0: -1} | {token: n for n, document in enumerate(documents) for token in document}
    for tokens, numbers in zip(rows.tokens, rows.documents, strict=True):
        assert numbers.tolist() == [0, *np.cumsum(np.diff([owner[token] for token in tokens[:-1]]) != 0)]
    assert any(("cut to" if allow_chopped else "left out") in text for text in notices_so_far())


def test_unpacked(corpus, write_pair, numbered):
    documents = write_pair("a", numbered(10, longest=12))
    positions = list(range(25))
    np.random.RandomState(1234).shuffle(positions)

    rows = unpadded(corpus(data_path="a", split="1", pack_impl="unpacked").stream("train", 25).rows(0, 30))

    assert rows[:25] == [documents[position % 10][:9] for position in positions]
    assert sorted(rows[25:]) == [document[:9] for document in documents[5:]]  # the rest of the third pass


def test_nothing_short_enough(corpus, write_pair):
    write_pair("a", [[1] * 10])
    with pytest.raises(DataError, match="longer than a sample"):
        corpus(train_data_paths="a", pack_impl="unpacked", allow_chopped=False).stream("train", 1)


def test_ready_rows_stay_whole(corpus, write_pair):
    write_pair("a", [[5, 0, 6, 7, 0], [1, 2, 0, 3]])
    rows = corpus(train_data_paths="a", pack_impl="prepacked", seq_length=4).stream("train", 6).rows(0, 6)
    expected = [([1, 2, 0, 3, 0], [2, 0, 3, -100], [0, 0, 0, 1]), ([5, 0, 6, 7, 0], [0, 6, 7, 0], [0, 0, 1, 1])]
    served = list(zip(*(array.tolist() for array in rows), strict=True))
    assert [sorted(served[n : n + 2]) for n in (0, 2, 4)] == [expected] * 3
    assert notices_so_far() == ["training makes 3.00 passes over a"]

    corpus(train_data_paths="a", seq_length=4)
    assert "pack_impl: prepacked" in notices_so_far()[-1]


@pytest.mark.parametrize(
    ("split", "key", "pack_impl"),
    [
        ("train", "train_label_data_paths", "packed"),
        ("valid", "valid_label_data_paths", "unpacked"),
        ("test", "test_label_data_paths", "packed"),
    ],
)
def test_labels(corpus, write_pair, numbered, split, key, pack_impl):
    documents = write_pair("a", numbered(20))
    write_pair("labels", [[token + 1000 if token % 3 else -1 for token in document] for document in documents], "i")
    keys = {f"{split}_data_paths": "a", key: "labels", "pack_impl": pack_impl}

    rows = corpus(**keys).stream(split, 30).rows(0, 30)

    assert (rows.targets == np.where(rows.tokens[:, 1:] % 3, rows.tokens[:, 1:] + 1000, -100)).all()
    write_pair("labels", documents[::-1])
    with pytest.raises(DataError, match="labels does not hold the labels of a"):
        corpus(**keys)


def test_a_run_in_epochs_ends_each_pass_before_the_next(corpus, write_pair):
    documents = write_pair("a", [[2 * n, 2 * n + 1] for n in range(1, 41)])
    opened = corpus(train_data_paths="a", seq_length=1)
    assert opened.epoch_samples() == 79

    first, second = opened.stream("train", 158, by_epochs=True).rows(0, 158).tokens.reshape(2, 79, 2).tolist()

    assert first == naive_packed(documents, 1, 1, 1234)[0]
    assert len({row[0] for row in second}) == 79
    assert first != second
