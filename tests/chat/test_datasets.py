"""Files of conversations: reading, packing, resuming, and GPT-NeoX's token files."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from megatron_lite.cli import main
from megatron_lite.config.data import DataConfig, TokenizerConfig
from megatron_lite.data import load_tokenizer, open_corpus
from megatron_lite.data.chat.rewards import read_rewards
from megatron_lite.data.documents import open_documents
from megatron_lite.data.order import best_fit_order
from megatron_lite.utils.errors import DataError
from tests.chat.samples import CHATML, messages, sums, trained_texts, write_rows, write_tokenizer
from tests.support import ROOT, python, write_config

PLAIN = TokenizerConfig(chat_template="plain")


def corpus(path, seq_length=128, tokenizer=PLAIN, **keys):
    data = DataConfig(**{"train_data_paths": path} | keys)
    return open_corpus(data, load_tokenizer(tokenizer, demo=True), seq_length=seq_length, vocab_size=512, seed=1)


def plain_text(row):
    return "".join(f"{each['role'].title()}:\n{each['content']}\0" for each in row["messages"])


def pieces(rows):
    """The text of each conversation in some rows, told apart by `documents`."""
    for tokens, documents in zip(rows.tokens, rows.documents, strict=True):
        numbers = np.append(documents, documents[-1])
        texts = (bytes(tokens[numbers == number].tolist()).decode() for number in np.unique(numbers))
        yield from (text.rstrip("\0") + "\0" for text in texts if text.strip("\0"))


def one_pass(path, **keys):
    opened = corpus(path, **keys)
    return opened.stream("train", 1).rows(0, opened.epoch_samples())


def test_best_fit_keeps_documents_whole_with_little_padding():
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 3000).astype(np.int32) + 1
    usable = lengths % 10 != 0
    first, second = (best_fit_order(lengths, usable, 1025, np.random.RandomState(seed)) for seed in (0, 1))
    assert sorted(first.documents) == np.flatnonzero(usable).tolist()
    fills = np.add.reduceat(np.minimum(lengths, 1025)[first.documents], first.starts[:-1, 0])
    assert fills.max() == 1025 and fills.mean() > 0.995 * 1025
    assert len(first.shuffle) == len(second.shuffle) and first.documents.tolist() != second.documents.tolist()


def test_each_pass_has_every_conversation_once_and_trains_only_answers():
    opened = corpus(write_rows("a.jsonl", rows := sums(60)))
    count, stream = opened.epoch_samples(), opened.stream("train", 1)
    passes = [stream.rows(start, count) for start in (0, count)]
    assert [Counter(pieces(each)) for each in passes] == [Counter(map(plain_text, rows))] * 2
    assert passes[0].tokens.tolist() != passes[1].tokens.tolist()
    answers = "".join(each["content"] + "\0" for row in rows for each in row["messages"][1::2])
    targets = passes[0].targets
    assert Counter(targets[targets >= 0].tolist()) == Counter(answers.encode())
    tokens = sum(len(plain_text(row)) for row in rows)
    assert stream.describe_packing() == (
        f"{1 - tokens / count / 129:.1%} padding, {len(answers) / tokens:.1%} of the other tokens trained on; "
        "of 60 conversations, 0 cut and 0 dropped"
    )


def test_long_conversations_are_cut_or_dropped():
    rows = [{"messages": messages(*turns)} for turns in (("a", "b"), ("a", "b" * 99), ("a" * 99, "b"))]
    path = write_rows("a.jsonl", rows)
    assert "1 cut and 1 dropped" in corpus(path, 64).stream("train", 1).describe_packing()
    assert "0 cut and 2 dropped" in corpus(path, 64, allow_chopped=False).stream("train", 1).describe_packing()
    with pytest.raises(DataError, match="Raise seq_length: a cut would leave nothing to train on"):
        corpus(path, 8).stream("train", 1)


def test_a_resume_goes_on_or_names_what_changed():
    path = write_rows("a.jsonl", rows := sums(60))
    stream = corpus(path).stream("train", 20)
    state = json.loads(json.dumps(stream.state(10)))
    assert corpus(path).stream("train", 99, state).rows(10, 60).tokens.tolist() == stream.rows(10, 60).tokens.tolist()
    other = TokenizerConfig(chat_template="{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    for changed in ({"tokenizer": other}, {"chat_loss": "all"}, {"allow_chopped": False}, {"seq_length": 256}):
        with pytest.raises(DataError, match="The data differs"):
            corpus(path, **changed).stream("train", 20, state)
    longer = corpus(path, 256, allow_data_change=True).stream("train", 40, state)
    read, place = list(pieces(stream.rows(0, 10))), 10
    while len(read) < 60:
        read, place = read + list(pieces(longer.rows(place, 1))), place + 1
    assert Counter(read) == Counter(map(plain_text, rows))


def test_splits_blends_and_fixed_sets():
    path = write_rows("a.jsonl", rows := sums(60))
    divided = corpus(None, data_path=path, split="5,1,0")
    assert set(pieces(divided.stream("valid", 9).rows(0, 9))) == set(map(plain_text, rows[50:]))

    text = write_rows("b.jsonl", [{"text": "z" * 999}])
    blend = corpus([path, text], valid_sets={"held": path})
    stream = blend.stream("train", 8)
    assert (stream.rows(0, 8).targets[stream.datasets(0, 8) == 1] >= 0).all()  # text is still joined, and not padded
    apart, packed = (blend.fixed_sets(masked)["held"] for masked in (False, True))
    assert len(apart) == 60 > 2 * len(packed)
    assert Counter(pieces(packed.rows(0, len(packed)))) == Counter(map(plain_text, rows))


def test_the_forms_of_published_datasets_read_alike():
    def call(arguments):
        return {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]}

    rows = [*sums(3), *({"messages": [*messages("x"), call(each)]} for each in ({"a": 1}, {"b": "c"}))]
    expected = one_pass(write_rows("clean.jsonl", rows))
    pq.write_table(pa.Table.from_pylist([row | {"tools": None, "hash": b"\xff"} for row in rows]), "nulls.parquet")

    def each_message(change):
        return [{"messages": [change(m) if "content" in m else m for m in row["messages"]]} for row in rows]

    speakers = {"user": "human", "assistant": "gpt"}
    forms = [
        each_message(lambda m: m | {"content": [{"type": "text", "text": each} for each in m["content"]]}),
        each_message(lambda m: m | {"tool_calls": None, "name": None}),
        each_message(lambda m: {"from": speakers[m["role"]], "value": m["content"]}),
        [{"conversations": json.dumps(row["messages"])} for row in rows],
    ]
    for path in ["nulls.parquet", *(write_rows(f"{number}.jsonl", form) for number, form in enumerate(forms))]:
        assert all(map(np.array_equal, one_pass(path), expected)), path

    turns = messages("a", "b", "c", "d")
    targets = one_pass(write_rows("p.jsonl", [{"prompt": json.dumps(turns[:3]), "completion": turns[3:]}])).targets
    assert targets[targets >= 0].tolist() == list(b"d\0")


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"content": "a"}]}, "message 1 of 'messages' has no 'role'"),
        ({"messages": [{"role": "user"}]}, "message 1 of 'messages' has no 'content'"),
        ({"messages": messages("a")}, "nothing to train on"),
        ({"messages": []}, "has no message"),
        ({"messages": "Hello"}, "not a list"),
        ({"text": "Hello"}, "no key 'messages'"),
        ({"messages": messages("a", ("Assitant", "b"))}, "role 'Assitant', which templates know as 'assistant'"),
        ({"messages": messages(("user", [{"type": "image"}]))}, "only text"),
        ({"messages": messages(("system", "s"), "a", "b")}, "refuses a conversation of system, user, assistant: No s"),
        ({"messages": messages(("tool", "s"), "a", "b")}, r"leaves out message 1 \(role tool\)"),
    ],
)
def test_a_bad_row_is_named_by_file_and_line(row, message):
    refusal = "{{ raise_exception('No system') if messages[0].role == 'system' }}"
    write_tokenizer("t", refusal + CHATML.replace("in messages", "in messages if m.role != 'tool'"))
    with pytest.raises(DataError, match=f"a.jsonl, line 3: .*{message}"):
        corpus(write_rows("a.jsonl", [*sums(2), row, *sums(1)]), tokenizer=TokenizerConfig(vocab_file="t"))


def test_batch_marks_the_trained_spans(capsys):
    path = write_rows("a.jsonl", [{"messages": messages("a", "b")}])
    config = write_config(".", data_path=path, split="1", chat_template="plain", seq_length=20)
    assert main(["batch", str(config), "--step", "1", "--text"]) == 0
    assert json.loads(capsys.readouterr().out)[0] == "User:\na<|endoftext|>Assistant:\n⟦b<|endoftext|>⟧"


def test_preprocess_writes_neox_files(capsys):
    tokenizer = write_tokenizer("t")
    rows = [{"chosen": messages("a", "b", "c", "d"), "rejected": messages("a", "e"), "score": n - 0.5} for n in (0, 2)]
    rows = [row | {"good": row["score"] > 0} for row in rows]
    write_rows("a.jsonl", [*rows, {"chosen": messages("a", "b"), "rejected": messages("a"), "score": 1}])
    common = ["preprocess-chat", "--input", "a.jsonl", "--tokenizer-path", "t", "--jsonl-keys", "chosen", "rejected"]

    def written(prefix, *flags):
        assert main([*common, "--skip-bad-records", "--output-prefix", prefix, *flags]) == 0
        ids, labels = (open_documents(f"{prefix}_chosen{kind}_document") for kind in ("", "_label"))
        assert len(ids) == len(open_documents(f"{prefix}_rejected_label_document")) == 2 and ids.dtype == np.int32
        return tokenizer.decode(ids[0]), trained_texts(tokenizer, ids[0], labels[0])

    text = "".join(f"<|start|>{each['role']}\n{each['content']}<|end|>\n" for each in rows[0]["chosen"])
    assert written("sft", "--reward-key", "score") == (text + "<|endoftext|>", ["b<|end|>", "d<|end|>"])
    assert read_rewards(Path("sft_chosen_reward_document")).tolist() == [-0.5, 1.5]
    assert written("kto", "--only-last", "--reward-key", "score", "--binary-reward")[1] == ["d<|end|>"]
    assert np.fromfile("kto_rejected_reward_document.bin", np.int32).tolist() == [-1, 1]
    written("flags", "--reward-key", "good")  # KTO leaves out a reward of 0
    assert read_rewards(Path("flags_chosen_reward_document")).tolist() == [-1, 1]

    assert main([*common, "--output-prefix", "bad"]) == 2
    assert "a.jsonl, line 3: there is nothing to train on" in capsys.readouterr().err and not list(Path().glob("bad*"))
    write_rows("a.jsonl", rows)
    assert written("rm", "--for-rm") == (text + "<|endoftext|>" * 2, ["<|endoftext|>"])
    assert written("user", "--generation-role", "user")[1] == ["a<|end|>", "c<|end|>"]
    assert main([*common, "--output-prefix", "all", "--no-mask"]) == 0
    assert sorted(path.name for path in Path().glob("all*.bin")) == [f"all_{key}_document.bin" for key in common[-2:]]


@pytest.mark.wide
def test_neox_script_with_workers_writes_the_same_files():
    write_tokenizer("t")
    flags = ["--input", write_rows("a.jsonl", sums(30)), "--tokenizer-path", "t", "--dataset-impl", "mmap", "--ftfy"]
    python(ROOT / "tools/preprocess_data_with_chat_template.py", *flags, "--output-prefix", "two", "--workers", 2)
    assert main(["preprocess-chat", *flags, "--output-prefix", "one"]) == 0
    for name in ("messages_document.bin", "messages_label_document.bin"):
        assert Path(f"one_{name}").read_bytes() == Path(f"two_{name}").read_bytes()
