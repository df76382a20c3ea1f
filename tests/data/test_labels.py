"""Labels, padding and loss masks that come with ready token ids."""

import json
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import torch

from megatron_lite.data import opening
from megatron_lite.data import preprocess as pipeline
from megatron_lite.utils.notices import notices_so_far

X = -100
IDS = [5, 6, 7, 8]
ANSWER_ONLY = [([5, 6, 7, 8, 0], [X, X, 7, 8, 0])]


def write_rows(path, rows):
    if path.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    else:
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"labels": [X, X, 7, 8]}, ANSWER_ONLY),
        ({"input_ids": [5.0, 6.0, 7.0, 8.0], "labels": [-100.0, -100.0, 7.0, 8.0]}, ANSWER_ONLY),
        ({"labels": [X, 7, 8, X]}, ANSWER_ONLY),  # shifted, as Megatron's are
        ({"loss_mask": [0.0, 0.0, 1.0, 1.0]}, ANSWER_ONLY),
        ({"completion_mask": [0, 0, 1, 1]}, ANSWER_ONLY),
        ({"assistant_masks": [0, 1, 1, 1], "labels": [5, X, 7, 8]}, ANSWER_ONLY),
        ({"label_mask": [False, False, True, True]}, ANSWER_ONLY),
        ({"labels": [5, 6, 7, X]}, [([5, 6, 7, 8, 0], [5, 6, 7, X, X])]),
        ({"labels": [X, 1, 2, 3]}, [([5, 6, 7, 8, 0], [X, 1, 2, 3, 0])]),
        ({"attention_mask": [0, 1, 1, 0]}, [[6, 7, 0]]),
        ({"attention_mask": [1, 1, 1, 0], "labels": [X, 6, 7, X]}, [([5, 6, 7, 0], [X, 6, 7, 0])]),
        ({"labels": "positive"}, [[5, 6, 7, 8, 0]]),
        ({"labels": None}, [[5, 6, 7, 8, 0]]),
    ],
)
def test_the_fields_beside_the_ids(documents, path, fields, expected):
    assert documents(write_rows(path, [{"input_ids": IDS, **fields}])) == expected


def test_the_loss_is_that_of_transformers(corpus):
    from transformers.loss.loss_utils import ForCausalLMLoss

    row = {"input_ids": [*IDS, 9, 3], "labels": [X, X, X, 8, 9, 3]}
    rows = corpus(train_data_paths=write_rows("a.jsonl", [row]), pack_impl="prepacked").stream("train", 1).rows(0, 1)
    logits = torch.randn(1, 8, 10, generator=torch.Generator().manual_seed(0))
    ours = torch.nn.functional.cross_entropy(logits[0], torch.from_numpy(rows.targets[0]))
    assert rows.tokens.tolist() == [[*row["input_ids"], 0, 0, 0]]
    assert ours == pytest.approx(ForCausalLMLoss(logits[:, :6], torch.tensor([row["labels"]]), 10))


def test_each_split_has_its_own_labels(corpus):
    write_rows("a.jsonl", [{"input_ids": [n, n + 1, n + 2], "labels": [X, X, n + 2]} for n in (10, 20, 30)])
    opened = corpus(data_path="a.jsonl", split="1,1,1", pack_impl="unpacked", seq_length=3)
    targets = [opened.stream(split, 1).rows(0, 1).targets.tolist() for split in ("train", "valid", "test")]
    assert targets == [[[X, 12, 0]], [[X, 22, 0]], [[X, 32, 0]]]


def test_preprocess_writes_labels_that_begin_late(preprocess, read_pair, documents, monkeypatch):
    monkeypatch.setattr(pipeline, "_BATCH_SIZE", 1)
    write_rows("a.jsonl", [{"input_ids": [1, 2]}, {"input_ids": IDS, "labels": [X, X, 7, 8]}, {"input_ids": [3]}])
    tokens = preprocess("a.jsonl", "--append-eod", "--prepend-bos", "--bos-token", "^")
    assert tokens == [[94, 1, 2, 0], [94, *IDS, 0], [94, 3, 0]]
    labels = [tokens[0], [X, X, X, 7, 8, 0], tokens[2]]
    assert read_pair("out/x_labels_document") == labels
    assert "set train_label_data_paths: [out/x_labels_document]" in notices_so_far()[-1]

    assert documents("out/x_text_document", train_label_data_paths="out/*_labels_*") == list(
        zip(tokens, labels, strict=True)
    )
    assert documents("out") == tokens
    assert "all of out is learned; to use the labels in out/x_labels_document" in notices_so_far()[-1]
    preprocess("a.jsonl", "--no-use-labels")
    assert "out/x_labels_document is from an earlier run" in notices_so_far()[-1]


def test_labels_that_are_not_used(documents, write_pair):
    row = {"input_ids": IDS, "labels": [X, X, 7, 8], "attention_mask": [1, 1, 1, 0]}
    assert documents(write_rows("a.jsonl", [row]), use_labels=False) == [[*IDS, 0]]
    write_pair("named", [[1, 2, 3, 4, X]], "i")
    assert documents("a.jsonl", train_label_data_paths="named") == [([*IDS, 0], [1, 2, 3, 4, X])]
    for path in ("b.jsonl", "b.parquet"):
        assert documents(write_rows(path, [row | {"text": "a"}])) == [[97, 0]]
    assert "the field 'labels' belongs to 'input_ids'. To use it, set jsonl_key" in notices_so_far()[-1]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"labels": [7, 8]}, "'labels' has 2 entries for 4 token ids (use_labels: false"),
        ({"labels": ["n/a", X, 7, 8]}, "'labels' holds 'n/a'"),
        ({"labels": [5, 6, 7, 512]}, "the token id 512"),
        ({"loss_mask": [0, 0.5, 1, 1]}, "'loss_mask' holds weights"),
        ({"attention_mask": [1, 1, None, 1]}, "'attention_mask' is not a list of numbers"),
    ],
)
def test_fields_that_do_not_fit(refusal, fields, message):
    assert f"a.jsonl, line 1: {message}" in refusal(write_rows("a.jsonl", [{"input_ids": IDS, **fields}]))


def test_a_cache_of_older_readers_is_not_reused(documents, monkeypatch):
    write_rows("a.jsonl", [{"input_ids": IDS, "labels": [X, X, 7, 8]}])
    with monkeypatch.context() as older:
        older.setattr(opening, "_READERS_VERSION", 1)
        older.setattr("megatron_lite.data.readers.labels.LABEL_FIELDS", ())
        assert documents("a.jsonl") == [[*IDS, 0]]
    assert documents("a.jsonl") == ANSWER_ONLY
    next(Path(".megatron-lite").glob("*-labels.idx")).unlink()
    assert documents("a.jsonl") == ANSWER_ONLY
