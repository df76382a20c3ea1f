"""`deepy.py` and the `train` verb, up to the point where they launch."""

import json

import pytest

import megatron_lite.launch
from megatron_lite import cli
from megatron_lite.cli import deepy
from tests.launch.jobs import TINY_RUN


@pytest.fixture
def launched(monkeypatch, tmp_path):
    """The config and the number of ranks of each launch."""
    calls = []
    monkeypatch.setattr(megatron_lite.launch, "launch", lambda load, nproc, *_, **__: calls.append((load(), nproc)))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").mkdir()
    (tmp_path / "configs" / "run.yml").write_text(json.dumps(TINY_RUN | {"wandb_group": "from the file"}))
    (tmp_path / "configs" / "site.yml").write_text("load: old")
    return calls


def test_neox_flags_override_the_files(launched):
    flags = "--wandb_group g --wandb_team t --wandb_run_name 7 --iteration 20 -H hosts --nproc 3"
    assert deepy.main(f"./train.py -d configs run {flags} site.yml".split()) == 0
    ((args, nproc),) = launched
    assert (args.logging.wandb_group, args.logging.wandb_team, args.logging.wandb_run_name) == ("g", "t", "7")
    assert (args.checkpoint.load, args.checkpoint.iteration, args.launch.hostfile, nproc) == ("old", 20, "hosts", 3)


@pytest.mark.parametrize(
    ("more", "save", "load"),
    [([], "here", "here"), (["configs/site.yml"], "here", "old"), (["--set", "save=mine"], "mine", None)],
)
def test_default_save_yields_to_the_config(launched, more, save, load):
    assert cli.main(["train", "configs/run.yml", *more, "--default-save", "here"]) == 0
    checkpoint = launched[0][0].checkpoint
    assert (checkpoint.save, checkpoint.load) == (save, load)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("configs/run.yml configs/site.yml", "the first argument must be a script"),
        ("train.py configs/run.yml --autotuning tune", "autotuner"),
        ("train.py configs/absent.yml", "no such config file"),
    ],
)
def test_mistakes_exit_2(launched, capsys, command, message):
    assert deepy.main(command.split()) == 2
    assert message in capsys.readouterr().err
