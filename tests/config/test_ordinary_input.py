"""A value that means what we do anyway, or a number that follows from the others, is no reason to stop."""

import json

import numpy as np
import pytest

from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch.start.hostfile import read_hostfile, select_slots
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.support import metric_lines, train_here, write_config

BASE = {
    "num_layers": 4,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "seq_length": 16,
    "train_batch_size": 8,
    "train_iters": 10,
    "optimizer": {"type": "adam"},
}


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ({"fp16": True}, {"fp16": {"enabled": True}}),
        ({"optimizer": "Lion"}, {"optimizer.type": "lion"}),
        ({"optimizer": {"params": {"lr": 0.5}}}, {"optimizer.params.lr": 0.5}),
        ({"optimizer.params": {"weight_decay": 0.5}}, {"weight_decay": 0.5}),
        ({"optimizer.params": {"weight_decay": 0.5}, "weight_decay": 0.5}, {"weight_decay": 0.5}),
        ({"optimizer.params": {"adam_w_mode": True, "amsgrad": False, "torch_adam": True}}, {}),
        ({"zero_optimization": {"stage": None, "offload_optimizer": None, "reduce_bucket_size": "auto"}}, {}),
        ({"gradient_accumulation_steps": "auto", "warmup": "None", "save": "None"}, {}),
        ({"lora": False, "qk_norm": False, "sliding_window_width": False}, {}),
        ({"init_method": "small-init"}, {"init_method": "small_init"}),
        ({"data_path": ["corpus"]}, {"data_path": "corpus"}),
        ({"attention_config": "mamba"}, {"attention_config": ["mamba"] * 4}),
        ({"attention_config": [["mamba", "global"], 2]}, {"attention_config": ["mamba", "global"] * 2}),
        ({"attention_config": [[["global"], 1], [["global"] * 2, 3]], "num_layers": None}, {"num_layers": 7}),
        ({"head_size": 16, "num_attention_heads": None}, {"head_size": 16, "num_attention_heads": 2}),
        ({"train_tokens": 1280}, {}),
        ({"exit_interval": 0, "gc_interval": -1, "rollback_after_spikes": 0}, {}),
        ({"probe_interval": 0, "checkpoint_factor": 0}, {}),
        ({"include": ["a:0", "b"]}, {"include": "a:0@b"}),
    ],
    ids=lambda keys: ",".join(keys),
)
def test_it_is_read_as_what_it_means(written, meant):
    assert load_config([], BASE | written).resolved() == load_config([], BASE | meant).resolved()


def test_keys_that_agree_are_no_conflict():
    for keys in ({"expansion_factor": 3}, {"ffn_hidden_size": 96}):
        assert load_config([], BASE | keys | {"intermediate_size": 96}).model.function()["ffn_hidden_size"] == 96
    assert load_config([], BASE | {"fp16": {"enabled": False, "type": "bfloat16"}}).precision.format == "fp32"
    assert load_config([], BASE | {"data_path": "a", "train_data_paths": [], "train_data_weights": []}).data.data_path
    for split in ("50%, 25%, 25%", "50 25 25", "2:1:1", "2,1,1,"):
        assert load_config([], {"split": split}).data.split_fractions == (0.5, 0.25, 0.25)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer.params": {"weight_decay": 0.5}, "weight_decay": 0.1}, "weight_decay .* differ"),
        ({"optimizer.params": {"adam_w_mode": False}}, "adam_w_mode"),
        ({"train_tokens": 2560}, "train_iters .* train_tokens"),
        ({"head_size": 12, "num_attention_heads": None}, "num_attention_heads"),
        ({"hidden_dropout": "auto"}, "hidden_dropout"),
    ],
)
def test_what_means_something_else_is_still_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        load_config([], BASE | keys)


def test_zeros_as_neox_and_other_trainers_mean_them(tmp_path):
    keys = {"seed": 0, "iteration": 0, "warmup": 0, "warmup_iters": 2, "eval_interval": 0, "eval_micro_batch_size": 64}
    lines = metric_lines(train_here(tmp_path, train_iters=3, eval_iters=1, **keys))
    assert [line["step"] for line in lines if "validation/lm_loss" in line] == [3]
    assert lines[0]["train/learning_rate"] == pytest.approx(1e-2 / 2)


def test_hostfiles_of_other_launchers(tmp_path):
    def read(text):
        (tmp_path / "hosts").write_text(text)
        return read_hostfile(tmp_path / "hosts")

    hosts = {"a": [0, 1], "b": [0, 1]}
    assert read("a:2\nb\u00a0slots=2 max_slots=4\n") == hosts and not notices_so_far()
    assert read("a slots=2\nb slots=2\na slots=2\n") == hosts and "line 3: a is listed twice" in notices_so_far()[0]
    assert select_slots(LaunchConfig(num_gpus=2), read("a\na\nb\nb\n")) == hosts
    with pytest.raises(ConfigError, match="HOST slots=N on each line, or set num_gpus"):
        select_slots(LaunchConfig(), read("a\nb\n"))
    with pytest.raises(ConfigError, match=r"line 2: .* each host of a range"):
        read("a slots=2\nnode[1-4] slots=2\n")


def test_the_text_of_a_batch_says_when_it_leaves_ids_out(tmp_path, capsys):
    np.save(tmp_path / "ids.npy", np.array([97, 98, 50256] * 200, dtype="uint16"))
    run = write_config(tmp_path, data_path=tmp_path / "ids.npy")
    assert main(["batch", str(run), "--step", "1", "--text"]) == 0
    assert "ids up to 50,256, and the tokenizer only 512" in capsys.readouterr().err


def test_command_lines_as_people_type_them(tmp_path, capsys):
    def batch(*words):
        assert main(["batch", *map(str, words)]) == 0
        return json.loads(capsys.readouterr().out)

    run, more = write_config(tmp_path, train_iters=1000, train_batch_size=None), tmp_path / "more.yml"
    more.write_text("seed: 5\n")
    rows = batch(run, more, "--step", 1000, "--world-size", 2)
    assert len(rows) == 4 and rows != batch(run, "--step", 1000, "--world-size", 2)
    assert batch("run", "--step=1e3", "more", "--world_size", 2, "--conf-dir", tmp_path) == rows
    assert batch("\u2013step", "1,000", "\u2014world-size=2", run, more) == rows

    with pytest.raises(SystemExit, match="2"):
        main(["plan", str(run), "--train-iters", "5"])
    assert "--set train_iters=VALUE" in capsys.readouterr().err
    for words, advice in ((["--set", "seed=1", "gas=2"], "--set before each"), ([str(tmp_path)], "is a folder")):
        assert main(["plan", str(run), *words]) == 2 and advice in capsys.readouterr().err
