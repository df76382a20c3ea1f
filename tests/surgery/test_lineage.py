"""A checkpoint's config.yml, and the permissions of a resume."""

import shutil
from pathlib import Path

import pytest
import tokenizers
import torch
import torch.distributed as dist
import yaml

import megatron_lite as ml
from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.config.loading import parse_override
from megatron_lite.training import train
from megatron_lite.utils.notices import notices_so_far
from tests.support import run_record, series, write_config, write_corpus


def train_from(config, **overrides):
    args = load_config(config, overrides)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        train(args, torch.device("cpu"))
    finally:
        dist.destroy_process_group()
    return args


@pytest.fixture
def project(tmp_path, monkeypatch):
    """A finished run with relative paths, an override, a secret and a tokenizer file, saved at steps 2 and 4."""
    folder = tmp_path / "project"
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train([str(write_corpus(folder))], vocab_size=280, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save(str(folder / "bpe.json"))
    monkeypatch.chdir(folder)
    keys = {"data_path": "corpus.jsonl", "log_dir": "logs/trunk", "save": "save", "load": "save", "train_iters": 4}
    keys |= {"tokenizer_type": "HFTokenizer", "vocab_file": "bpe.json", "env": {"MY_SITE": "hunter2"}}
    train_from(write_config(folder, checkpoint_factor=2, **keys), **{"optimizer.params.lr": 3e-3})
    (folder / "bpe.json").unlink()
    return folder


def test_a_checkpoints_config_goes_on_from_wherever_it_is(project, tmp_path, monkeypatch):
    text = (project / "save/global_step2/config.yml").read_text()
    assert yaml.safe_load(text)["optimizer"]["params"]["lr"] == 3e-3 and "hunter2" not in text
    losses, run_id = series(project / "logs/trunk"), run_record(project / "logs/trunk")["run_id"]
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")

    # One step's folder by itself, with a config that someone has edited.
    shutil.copytree(project / "save/global_step2", "best")
    Path("best/config.yml").write_text(text + "log_interval: 3\n" * ("log_interval" not in text) + "# mine\n")
    for _ in range(2):
        train_from("best/config.yml")
    (logs,) = (project / "logs").glob("trunk-best-continued-*")
    assert series(logs) == losses[2:] and run_record(logs)["parent"]["step"] == 2
    assert Path("best-continued/global_step4/config.yml").exists()

    # An earlier step supersedes nothing, and the newest goes on as the same run, in a moved save folder.
    shutil.move(project / "save", "moved")
    assert Path(load_config("moved/global_step2/config.yml").checkpoint.save).name == "moved-from-2"
    Path("longer.yml").write_text("extends: moved/global_step4/config.yml\ntrain_iters: 5\noverride_lr_scheduler: true")
    train_from("longer.yml")
    assert series(project / "logs/trunk")[:-1] == losses and run_record(project / "logs/trunk")["run_id"] == run_id
    assert Path(load_config("longer.yml").checkpoint.save).name == "moved"  # a restart of that launch

    # The whole project moves, and a copy of the config alone is no checkpoint.
    shutil.move("best", project / "best")
    monkeypatch.chdir(project.rename(tmp_path / "renamed"))
    assert load_config("best/config.yml").data.data_path == "corpus.jsonl"
    with pytest.raises(ml.UserError, match="extends: CHECKPOINT"):
        load_config(shutil.copy("best/config.yml", "copy.yml"))

    ml.save_model(ml.load_model("best"), "weights")
    assert Path(load_config(Path("weights").rename("shipped") / "config.yml").tokenizer.vocab_file).is_file()


def test_the_config_of_an_average_says_when_its_weights_go_unused(project):
    assert main(["average", "save/global_step2", "save/global_step4", "--output", "mean of two"]) == 0
    keys = {"data_path": "corpus.jsonl", "seq_length": 16, "train_batch_size": 4, "train_iters": 1, "eval_iters": 0}
    keys |= {"optimizer": {"type": "adam", "params": {"lr": 1e-3}}}
    train_from("mean of two/config.yml", **keys, save="tuned", load="mean of two", finetune=True)
    assert not any("RANDOM WEIGHTS" in each for each in notices_so_far())
    train_from("mean of two/config.yml", **keys, save="anew", load="anew")
    (said,) = (each for each in notices_so_far() if "RANDOM WEIGHTS" in each)
    assert said.endswith("add --set 'load=mean of two' --set finetune=true")


def test_one_message_lists_every_permission_that_a_resume_needs(project):
    other = {"data_path": str(write_corpus(project, "other.jsonl", 150)), "train_iters": 5}
    for changes, needed in (
        ({}, "override_lr_scheduler"),
        ({"optimizer": {"type": "lion", "params": {"lr": 3e-3}}}, "no_load_optim"),
    ):
        keys = other | changes | {"save": needed}
        with pytest.raises(ml.UserError, match="needs 2 permissions") as refusal:
            train_from("save/global_step4/config.yml", **keys)
        flags = dict(map(parse_override, str(refusal.value).rpartition("all: ")[2].split()[1::2]))
        assert flags == {needed: True, "allow_data_change": True}
        train_from("save/global_step4/config.yml", **keys | flags)
        assert not flags.keys() & yaml.safe_load(Path(needed, "global_step5/config.yml").read_text()).keys()

    evaluated = train_from("save/global_step4/config.yml", train_iters=0, eval_iters=1, save=None, log_dir="scores")
    assert len(series(evaluated.logging.log_dir, "validation/lm_loss")) == 1
