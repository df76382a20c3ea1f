import json
import shutil
from collections import Counter
from itertools import pairwise

import pytest

from megatron_lite.utils.errors import CheckpointError, DataError
from megatron_lite.utils.notices import notices_so_far

BLEND = {"train_data_paths": ["a", "b"], "train_data_weights": [3, 1]}


@pytest.fixture(autouse=True)
def datasets(own_folder, write_pair, numbered):
    return [write_pair(name, numbered(40, first=1 + 10_000 * n, seed=n)) for n, name in enumerate("abc")]


def stored(stream, consumed):
    return json.loads(json.dumps(stream.state(consumed)))


def from_dataset(number, tokens):
    return [row for row in tokens.tolist() if row[0] // 10_000 == number]


@pytest.mark.parametrize("pack_impl", ["packed", "pack_until_overflow", "unpacked", "prepacked"])
def test_a_longer_run_keeps_the_stored_order_however_often_it_is_extended(corpus, pack_impl):
    first = corpus(**BLEND, pack_impl=pack_impl).stream("train", 60)
    second = corpus(**BLEND, pack_impl=pack_impl).stream("train", 300, stored(first, 24))
    third = corpus(**BLEND, pack_impl=pack_impl).stream("train", 700, stored(second, 250))

    assert (first.consumed, second.consumed, third.consumed) == (0, 24, 250)
    assert third.rows(0, 800).tokens.tolist() == first.rows(0, 800).tokens.tolist()
    assert second.rows(24, 300).tokens.tolist() == first.rows(24, 300).tokens.tolist()


def test_unseen_samples_come_before_any_repeat(corpus, datasets):
    opened = corpus(data_path="a", split="1")
    one_pass = (sum(map(len, datasets[0])) - 1) // 8
    stream = opened.stream("train", 1000, stored(opened.stream("train", 20), 20))

    passes = stream.rows(0, 3 * one_pass).targets.reshape(3, -1).tolist()

    assert [max(Counter(targets).values()) for targets in passes] == [1, 1, 1]
    assert passes[0] != passes[1] != passes[2]


def test_moving_the_data_is_no_change(corpus):
    stream = corpus(data_path="a").stream("train", 60)
    for suffix in ("bin", "idx"):
        shutil.move(f"a.{suffix}", f"moved.{suffix}")
    resumed = corpus(data_path="moved").stream("train", 60, stored(stream, 8))
    assert resumed.rows(8, 4).tokens.tolist() == stream.rows(8, 4).tokens.tolist()


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"train_data_weights": [1, 1]}, "the weight of a was 0.75 and is 0.5"),
        ({"train_data_paths": ["a", "c"]}, "the tokens read from c .* are not those that were read from b"),
        ({"train_data_paths": ["a"], "train_data_weights": [1]}, "the datasets were a, b and are a"),
        ({"seq_length": 16}, "seq_length was 8 and is 16"),
        ({"pack_impl": "unpacked"}, "pack_impl was packed and is unpacked"),
    ],
)
def test_a_change_is_refused_by_name_unless_allowed(corpus, change, named):
    state = stored(corpus(**BLEND).stream("train", 60), 8)
    with pytest.raises(DataError, match=f"{named}.*allow_data_change"):
        corpus(**BLEND | change).stream("train", 60, state)
    assert corpus(**BLEND | change, allow_data_change=True).stream("train", 60, state).consumed == 8


def test_one_other_token_or_another_split_is_a_change(corpus, write_pair, datasets):
    state = stored(corpus(data_path="a").stream("train", 60), 8)
    with pytest.raises(DataError, match="differs from the checkpoint"):
        corpus(data_path="a", split="1,1").stream("train", 60, state)
    datasets[0][7][0] += 1
    write_pair("a", datasets[0])
    with pytest.raises(DataError, match="differs from the checkpoint"):
        corpus(data_path="a").stream("train", 60, state)


def test_in_a_new_mix_each_dataset_goes_on_where_it_was(corpus):
    original = corpus(**BLEND).stream("train", 100)
    a, b = (from_dataset(n, original.rows(0, 400).tokens) for n in (0, 1))

    without_b = {"train_data_paths": ["c", "a"]}
    changed = corpus(**without_b, allow_data_change=True).stream("train", 100, stored(original, 40))
    assert from_dataset(0, changed.rows(40, 20).tokens) == a[30:40]
    assert len(from_dataset(2, changed.rows(40, 20).tokens)) == 10
    with pytest.raises(DataError, match="before the data was changed at sample 40"):
        changed.rows(39, 1)

    resumed = corpus(**without_b).stream("train", 100, stored(changed, 50))
    assert resumed.rows(50, 10).tokens.tolist() == changed.rows(50, 10).tokens.tolist()

    only_b = corpus(train_data_paths="b", allow_data_change=True).stream("train", 100, stored(resumed, 60))
    assert only_b.rows(60, 5).tokens.tolist() == b[10:15]


def test_another_seed_counts_only_as_a_deliberate_change(corpus):
    stream = corpus(**BLEND).stream("train", 60)
    kept = corpus(**BLEND, seed=5).stream("train", 60, stored(stream, 8))
    assert kept.rows(8, 8).tokens.tolist() == stream.rows(8, 8).tokens.tolist()
    assert "keeps the checkpoint's seed, 1234" in notices_so_far()[0]

    changed = corpus(**BLEND, seed=5, allow_data_change=True).stream("train", 60, stored(stream, 8))
    fresh = corpus(**BLEND, seed=5).stream("train", 52)
    assert changed.rows(8, 8).tokens.tolist() == fresh.rows(0, 8).tokens.tolist()
    assert "a starts from the beginning of a new order" in "".join(notices_so_far())


def learned(rows):
    """Each (input, target) that is not masked."""
    pairs = zip(rows.tokens[:, :-1].flatten().tolist(), rows.targets.flatten().tolist(), strict=True)
    return [pair for pair in pairs if pair[1] >= 0]


@pytest.mark.parametrize(("lengths", "cached"), [((8, 16), False), ((8, 3, 20, 5), True), ((1, 4), False)])
def test_another_seq_length_goes_on_with_what_is_unread(corpus, datasets, monkeypatch, lengths, cached):
    if cached:
        monkeypatch.setattr("megatron_lite.data.samples._WORTH_CACHING", 0)
    keys = {"data_path": "a", "split": "1", "allow_data_change": True}
    within = {pair for document in datasets[0] for pair in pairwise(document)}
    begins, ends = ({document[place] for document in datasets[0]} for place in (0, -1))
    state, read, seen = None, 0, []
    for length in lengths[:-1]:
        stream, count = corpus(**keys, seq_length=length).stream("train", read + 160 // length, state), 140 // length
        seen += learned(stream.rows(read, count))
        read += count
        state = stored(stream, read)

    stream = corpus(**keys, seq_length=lengths[-1]).stream("train", 1000, state)
    assert "what is unread is packed anew" in "".join(notices_so_far())
    first = read
    while not within.intersection(seen).intersection(pairs := learned(stream.rows(read, 1))):
        seen, read = seen + pairs, read + 1
    assert max(Counter(pair for pair in seen if pair in within).values()) == 1
    assert len(within.difference(seen)) < lengths[-1], "only what fills no sample is left when the first repeat comes"
    assert all(pair in within or (pair[0] in ends and pair[1] in begins) for pair in seen)

    resumed = corpus(**keys, seq_length=lengths[-1]).stream("train", 2000, stored(stream, first + 2))
    assert learned(resumed.rows(first, 300)) == learned(stream.rows(first, 300))


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"pack_impl": "unpacked"}, {"pack_impl": "unpacked", "seq_length": 32}),
        (
            {"pack_impl": "unpacked", "allow_chopped": False, "seq_length": 16},
            {"pack_impl": "unpacked", "seq_length": 32},
        ),
        ({"pack_impl": "pack_until_overflow"}, {"pack_impl": "pack_until_overflow", "seq_length": 40}),
        ({"pack_impl": "prepacked"}, {"seq_length": 1}),
    ],
    ids=str,
)
def test_unread_documents_come_first_under_another_packing(corpus, datasets, before, after):
    keys, begins = {"data_path": "a", "split": "1", "allow_data_change": True}, {each[0] for each in datasets[0]}
    stream = corpus(**keys | before).stream("train", 20)
    read = begins.intersection(stream.rows(0, 12).tokens.flatten().tolist())
    changed = corpus(**keys | after).stream("train", 20, stored(stream, 12))
    later = [token for token in changed.rows(12, 600).tokens[:, :-1].flatten().tolist() if token in begins]
    assert sorted(later[: 40 - len(read)]) == sorted(begins - read)


def test_a_dataset_that_comes_back_after_another_seq_length_goes_on_too(corpus, datasets):
    first = corpus(**BLEND).stream("train", 60)
    second = corpus(train_data_paths="a", seq_length=4, allow_data_change=True).stream("train", 60, stored(first, 40))
    third = corpus(train_data_paths="b", seq_length=4, allow_data_change=True).stream("train", 90, stored(second, 50))
    assert set(learned(third.rows(50, 100))).isdisjoint(learned(first.rows(0, 40)))


VERSION_1 = {
    "version": 1,
    "consumed": 2,
    "start": 0,
    "seed": 1234,
    "seq_length": 3,
    "pack_impl": "packed",
    "allow_chopped": True,
    "members": [
        {
            "name": "tiny",
            "fingerprint": "e4383d56973f48b4503b099a7cbdf692",
            "documents": 4,
            "tokens": 10,
            "weight": 1.0,
            "planned": 3,
            "served": 0,
        }
    ],
    "former_members": [],
}


def test_a_position_of_version_1_is_still_read(corpus, write_pair):
    write_pair("tiny", [[1, 2, 3], [4, 5], [6, 7, 8, 9], [10]])
    stream = corpus(data_path="tiny", split="1", seq_length=3).stream("train", 100, VERSION_1)
    assert stream.rows(stream.consumed, 2).tokens.tolist() == [[1, 2, 3, 4], [6, 7, 8, 9]]


@pytest.mark.parametrize("damage", [{"version": 2}, {"consumed": -1}, {"consumed": "3"}, {"members": []}, {"start": 9}])
def test_a_damaged_position_is_refused(corpus, damage):
    with pytest.raises(CheckpointError, match="data position"):
        corpus(data_path="a").stream("train", 100, VERSION_1 | damage)
