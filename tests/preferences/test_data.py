"""Preferences as the hub and GPT-NeoX have them, and what is wrong with some."""

import json
import math

import pyarrow
import pyarrow.parquet
import pytest

from megatron_lite import cli
from megatron_lite.config import load_config
from megatron_lite.training.job import open_job
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.utils.errors import ConfigError, DataChanged, DataError
from megatron_lite.utils.notices import notices_so_far
from tests.preferences.cases import row, run_keys, said, write_rows
from tests.support import run_record, series, train_here, write_config

END = "<|endoftext|>"
ASKED = f"User:\nWhy?{END}Assistant:\n"
WHY, SO, NO = said("user", "Why?"), said("assistant", "So."), said("assistant", "No.")
ANSWERED = [f"{ASKED}⟦So.{END}⟧", f"{ASKED}⟦No.{END}⟧"]


def config_for(folder, objective, data, **keys):
    own = {"data_path": None, "split": None, "train_data_paths": data, "train_batch_size": 2, "seq_length": 64}
    return write_config(folder, **run_keys(folder, objective, **own | keys))


@pytest.mark.parametrize(
    ("objective", "fields", "template", "expected"),
    [
        ("dpo", {"prompt": [WHY], "chosen": [SO], "rejected": [NO]}, "plain", ANSWERED),
        ("dpo", {"prompt": "Why?", "chosen": "So.", "rejected": "No."}, "plain", ANSWERED),
        ("dpo", {"prompt": "Why?", "chosen": [WHY, SO], "rejected": json.dumps([WHY, NO])}, "plain", ANSWERED),
        (
            "dpo",
            {"chosen": [WHY, NO, WHY, SO], "rejected": [WHY, NO, WHY, NO]},
            "plain",
            [f"{ASKED}No.{END}{each}" for each in ANSWERED],
        ),
        ("dpo", {"prompt": "A:", "chosen": " x", "rejected": " y"}, None, [f"A:⟦ x{END}⟧", f"A:⟦ y{END}⟧"]),
        ("dpo", {"chosen": "A: yes", "rejected": "A: yet"}, "plain", [f"A:⟦ yes{END}⟧", f"A:⟦ yet{END}⟧"]),
        ("rm", {"chosen": [WHY, SO], "rejected": [WHY, NO]}, "plain", [f"{ASKED}{x}o.⟦{END}⟧" for x in "SN"]),
        ("kto", {"prompt": "Why?", "completion": "So.", "label": False}, "plain", ANSWERED[:1]),
        ("kto", {"prompt": "A:", "completion": " x", "label": "True"}, None, [f"A:⟦ x{END}⟧"]),
    ],
)
def test_rows_as_the_hub_has_them(tmp_path, capsys, objective, fields, template, expected):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([fields]), tmp_path / "rows.parquet")
    for data in (write_rows(tmp_path / "rows.jsonl", [fields]), tmp_path / "rows.parquet"):
        cli.main(["batch", str(config_for(tmp_path, objective, data, chat_template=template)), "--step", "1", "--text"])
        assert json.loads(capsys.readouterr().out) == expected * 2


@pytest.mark.parametrize(
    ("objective", "fields", "message"),
    [
        ("dpo", {"prompt": [WHY], "chosen": [SO]}, "there is no key 'rejected'"),
        ("dpo", {"chosen": [WHY, {"content": "So."}], "rejected": [WHY, NO]}, "message 2 of 'chosen' has no 'role'"),
        ("rm", {"chosen": [WHY, SO], "rejected": [WHY]}, "nothing to train on"),
        ("kto", {"prompt": [WHY], "completion": [SO]}, "there is no key 'label'"),
        ("kto", {"prompt": [WHY], "completion": [SO], "label": 0.3}, "'label' is 0.3"),
    ],
)
def test_a_bad_row_is_named(tmp_path, objective, fields, message):
    data = write_rows(tmp_path / "rows.jsonl", [row(objective, 1), row(objective, 2), fields])
    with pytest.raises(DataError, match=rf"rows\.jsonl, line 3: .*{message}"):
        open_job(load_config(config_for(tmp_path, objective, data)), 1, None)


def test_a_faulty_first_row_is_not_blamed_on_the_template(tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "chosen": None, "rejected": "b"}])
    with pytest.raises(DataError, match=r"rows\.jsonl, line 1: 'chosen' is None"):
        open_job(load_config(config_for(tmp_path, "dpo", data, chat_template=None)), 1, None)


def test_long_examples_are_cut_or_left_out(tmp_path):
    rows = [
        {"prompt": "a", "chosen": "bc", "rejected": "d"},
        {"prompt": "e", "chosen": "f", "rejected": "0123456789"},
        {"prompt": "0123456789", "chosen": "g", "rejected": "h"},
    ]
    data, keys = (
        write_rows(tmp_path / "rows.jsonl", rows),
        {"chat_template": None, "seq_length": 6, "train_batch_size": 4},
    )

    def read(objective, **others):
        batch = batch_of_step(load_config(config_for(tmp_path, objective, data, **keys | others, train_iters=1)), 1, 1)
        return set(map(batch.tokenizer.decode, batch.tokens))

    whole = {f"abc{END}", f"ad{END}"}
    assert read("dpo") == whole | {f"ef{END}", "e012345"}
    assert read("dpo", allow_chopped=False) == read("rm") == whole

    def opened(seq_length, resume=None):
        job = open_job(load_config(config_for(tmp_path, "dpo", data, **keys | {"seq_length": seq_length})), 1, None)
        return job.corpus.stream("train", 16, resume)

    with pytest.raises(DataChanged, match="are not those"):  # the third row comes in, and with it another order
        opened(12, opened(6).state(4))


def test_a_split_keeps_rewards_with_their_rows(tmp_path):
    job = open_job(load_config(write_config(tmp_path, **run_keys(tmp_path, "kto", eval_iters=1))), 1, None)
    for stream, numbers in ((job.train, range(64)), (job.valid, range(64, 72)), (job.test, range(72, 80))):
        (source,) = stream.sources
        assert source.rewards.tolist() == [1 if n % 3 else -1 for n in numbers]
        assert f"{numbers[0] * 37} x" in job.tokenizer.decode(next(source.read(0))[0].tolist())


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train_impl": "reinforce"}, "does not support online reinforcement learning"),
        ({"dataset_impl": "online"}, "does not support online reinforcement learning"),
        ({"precompute_model_name": "sft"}, "computes them from the weights in `load`"),
        ({"pos_train_data_paths": "a", "neg_train_data_paths": "b"}, "only train_impl: dpo and rm read pairs"),
        ({"train_impl": "dpo", "pos_train_data_paths": ["a", "b"], "neg_train_data_paths": "c"}, "has 1 entries"),
        ({"train_impl": "dpo", "train_data_paths": "a", "train_reward_data_paths": "b"}, "only train_impl: kto"),
        ({"train_impl": "dpo"}, "needs data with preferences"),
        (
            {"train_impl": "kto", "data_path": "a", "train_batch_size": 1, "train_micro_batch_size_per_gpu": 1},
            "least 2",
        ),
    ],
)
def test_refusals(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        load_config(write_config(tmp_path, **{"data_path": None} | keys)).check_trainable(1)


def neox_keys(objective):
    """The post-training keys of GPT-NeoX's four example configs, and the flags that write their files."""
    keys = {"pack_impl": "unpacked", "allow_chopped": False, "data_path": None, "split": None, "eval_iters": 1}
    is_pair = objective in ("dpo", "rm")
    for split in ("train", "valid", "test"):
        for prefix, field in (("pos_", "chosen"), ("neg_", "rejected")) if is_pair else (("", "chosen"),):
            keys[f"{prefix}{split}_data_paths"] = [f"{objective}_{field}_document"]
            keys[f"{prefix}{split}_label_data_paths"] = [f"{objective}_{field}_label_document"]
        keys |= {f"{split}_reward_data_paths": ["kto_chosen_reward_document"]} if objective == "kto" else {}
    own = {
        "normal": ({}, []),
        "dpo": ({"dataset_impl": "pairwise", "dpo_fp32": True, "dpo_beta": 0.01}, ["rejected", "--only-last"]),
        "kto": ({"kto_fp32": True, "kto_beta": 0.1}, ["--reward-key", "label", "--binary-reward"]),
        "rm": ({"dataset_impl": "pairwise"}, ["rejected", "--for-rm"]),
    }
    return keys | {"train_impl": objective, "seq_length": 48} | own[objective][0], own[objective][1]


def preprocess(objective, count=12, prefix=None):
    pairs = (row("dpo", n) for n in range(count))
    rows = [
        {key: each["prompt"] + each[key] for key in ("chosen", "rejected")} | {"label": n % 2}
        for n, each in enumerate(pairs)
    ]
    options = [
        "--tokenizer-path",
        "CharLevelTokenizer",
        "--chat-template",
        "plain",
        "--output-prefix",
        prefix or objective,
    ]
    inputs = ["--input", write_rows("rows.jsonl", rows), "--jsonl-keys", "chosen"]
    cli.main(["preprocess-chat", *options, *inputs, *neox_keys(objective)[1]])


@pytest.mark.parametrize(
    ("objective", "first_loss"), [("normal", None), ("dpo", math.log(2)), ("kto", 0.5), ("rm", None)]
)
def test_the_files_and_keys_of_gpt_neox(tmp_path, monkeypatch, objective, first_loss):
    monkeypatch.chdir(tmp_path)
    preprocess(objective)
    keys = neox_keys(objective)[0] | {"attention_config": ["global"], "num_layers": 1, "train_iters": 4}
    logs = train_here(tmp_path, **keys, train_batch_size=12, train_micro_batch_size_per_gpu=12)
    name = "lm_loss" if objective == "normal" else "loss"
    first = series(logs, f"train/{name}")[0]
    assert series(logs, f"test/{name}")[0] < first == pytest.approx(first_loss or first)
    if objective == "rm":  # the first of the two end tokens that follow the conversation is scored
        batch = batch_of_step(load_config("run.yml"), 1, 1)
        assert all(batch.tokenizer.decode(tokens).count(END) == 3 for tokens in batch.tokens)
        assert "of 12 pairs, 0 cut and 0 dropped" in json.dumps(run_record(logs))


def test_pairs_of_unequal_count(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    preprocess("dpo")
    preprocess("dpo", 11, "fewer")
    fewer = {f"neg_train{kind}_data_paths": f"fewer_rejected{kind}_document" for kind in ("", "_label")}
    with pytest.raises(DataError, match="dpo_chosen_document has 12 documents and fewer_rejected_document has 11"):
        open_job(load_config(write_config(tmp_path, **neox_keys("dpo")[0] | fewer)), 1, None)


def test_a_pair_is_planned_as_two_sequences(tmp_path, capsys):
    def planned(objective, micro):
        keys = {"train_impl": objective, "train_micro_batch_size_per_gpu": micro, "train_batch_size": micro}
        keys["document_masking"] = True  # as pairs have it
        cli.main(["plan", str(write_config(tmp_path, **keys, attention_config="global")), "--json"])
        return json.loads(capsys.readouterr().out)["peak_memory_bytes"]

    assert planned("dpo", 64) == planned("normal", 128) > planned("normal", 64)


def test_data_that_states_no_preference_gets_a_notice(tmp_path):
    answers = [("ab", "ac"), ("ab", "ab"), ("x" * 70 + "a", "x" * 70 + "bb"), ("a" * 70, "b" * 70)]
    pairs = [{"prompt": "Why?", "chosen": chosen, "rejected": rejected} for chosen, rejected in answers]
    rated = [row("kto", 1), row("kto", 2)]
    for objective, rows, words in (("dpo", pairs, "in 2 of the 4 pairs"), ("kto", rated, "KTO needs both kinds")):
        open_job(load_config(config_for(tmp_path, objective, write_rows(tmp_path / "rows.jsonl", rows))), 1, None)
        assert any(words in each for each in notices_so_far())
