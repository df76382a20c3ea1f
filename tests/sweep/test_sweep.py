"""Naming, checking and scheduling, with a stand-in for the worker that trains nothing."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest

from megatron_lite.cli import main
from megatron_lite.config import NeoXArgs
from megatron_lite.sweep import local
from megatron_lite.utils.notices import forget_notices
from tests import forked

BASE = {
    "num_layers": 1,
    "hidden_size": 16,
    "num_attention_heads": 4,
    "seq_length": 16,
    "train_batch_size": 4,
    "optimizer": {"type": "adam", "params": {"lr": 0.01}},
    "train_iters": 5,
    "save": "kept",
    "load": "kept",
}
WORKER = """
import glob, json, os, sys, time
spec = json.loads(sys.stdin.readline())
(task,) = spec["tasks"]
folder = f"{spec['folder']}/logs/{task['name']}"
task |= {"gpus": os.environ.get("CUDA_VISIBLE_DEVICES")}
for gpu in task["gpus"].split(",") if task["gpus"] else ():
    os.mkdir(f"gpu{gpu}")  # fails if another run has it
while task["gpus"] and len(glob.glob("gpu*")) < 3 and not os.path.exists("full"):
    time.sleep(0.01)
open("full", "w")
with open("started", "a") as file:
    print(json.dumps(task), file=file)
for gpu in task["gpus"].split(",") if task["gpus"] else ():
    os.rmdir(f"gpu{gpu}")
if not os.path.exists(f"crash-{task['name']}"):
    open(f"{folder}/sweep-status", "w").write("finished")
"""
SAMPLE = Path(__file__).parent / "samples" / "sweep-1"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(local, "worker_command", lambda: ["timeout", "60", sys.executable, "-IS", "-c", WORKER])
    monkeypatch.setattr(local, "count_gpus", lambda config: 0)
    Path("base.yml").write_text(json.dumps(BASE))
    Path("wide.yml").write_text("hidden_size: 32")
    Path("mamba.yml").write_text("attention_config: mamba")


def sweep(line, expect=0):
    """Returns what each run that started was given, by name."""
    forget_notices()
    Path("started").write_text("")
    assert main(["sweep", "base.yml", "--output", "out", *line.split()]) == expect
    tasks = map(json.loads, Path("started").read_text().splitlines())
    return {task["name"]: task | {"args": NeoXArgs.from_json(task["config"])} for task in tasks}


def column(name):
    with open("out/results.csv") as file:
        return [row[name] for row in csv.DictReader(file)]


def test_each_combination_gets_its_config_and_places_of_its_own():
    shared = "--set tensorboard_dir=board --set use_wandb=true --set s3_path=memory://runs --set env.A=sesame"
    runs = sweep(f"--variants wide.yml mamba.yml --grid optimizer.params.lr=[1e-3,3e-3] --grid seed=[1,2] {shared}")
    assert list(runs) == column("name") and len(runs) == 8
    assert column("variant") == ["wide"] * 4 + ["mamba"] * 4 and column("seed") == ["1", "2"] * 4

    name = "wide_lr-0.003_seed-2"
    keys = runs[name]["args"].resolved()
    assert (keys["hidden_size"], keys["optimizer"]["params"]["lr"], keys["seed"]) == (32, 0.003, 2)
    assert (keys["save"], keys["load"], keys["log_dir"]) == (*[f"out/checkpoints/{name}"] * 2, f"out/logs/{name}")
    assert (keys["tensorboard_dir"], keys["s3_path"]) == (f"board/out/{name}", "memory://runs/out")
    assert (keys["wandb_run_name"], keys["wandb_group"], keys["env"]) == (name, "out", {"A": "sesame"})
    assert runs["mamba_lr-0.001_seed-1"]["args"].model.hidden_size == 16
    assert not any(b"sesame" in path.read_bytes() for path in Path("out").rglob("*") if path.is_file())


def test_another_load_is_where_every_run_starts():
    assert sweep("--set load=pretrained")["run"]["args"].checkpoint.load == "pretrained"


def test_a_changed_grid_trains_only_what_is_new_and_a_changed_config_gets_new_names(capsys):
    assert list(sweep("--grid train_iters=[5,6]")) == ["train_iters-5", "train_iters-6"]
    assert sweep("--grid train-iters=[6,5] --set log_interval=1 --set checkpoint_factor=2") == {}
    assert list(sweep("--grid train_iters=[5] --grid seed=[1234,1]")) == ["train_iters-5_seed-1"]
    assert (column("name"), column("seed")) == (["train_iters-5", "train_iters-5_seed-1"], ["1234", "1"])

    sweep("--grid train_iters=[5]")
    assert list(sweep("--grid train_iters=[5] --set optimizer.params.lr=1")) == ["train_iters-5_v2"]
    assert "has changed in optimizer.params.lr" in capsys.readouterr().err and column("name") == ["train_iters-5_v2"]
    assert sweep("--grid train_iters=[5]") == {} and column("name") == ["train_iters-5"]
    capsys.readouterr()
    assert list(sweep("--grid train_iters=[6] --set weight_decay=0.3")) == ["train_iters-6_v2"]
    printed = capsys.readouterr().err
    assert "has changed in weight_decay" in printed and "4 earlier run(s)" in printed

    Path("out").rename("moved")
    assert sweep("--grid train_iters=[5] --output moved") == {}


def test_the_global_batch_is_part_of_what_a_run_is():
    line = "--set train_batch_size=null --set train_micro_batch_size_per_gpu=2"
    assert [list(sweep(f"{line} --nproc {ranks}")) for ranks in (1, 2, 1)] == [["run"], ["run_v2"], []]


def test_values_that_give_one_name_or_no_file_name_get_separate_folders():
    runs = sweep("--grid comment=[../x,../X,=x,_x]")
    assert len({name.lower() for name in runs}) == 4 and {path.name for path in Path("out/logs").iterdir()} == set(runs)
    assert column("comment") == ["../x", "../X", "'=x", "_x"]


def test_a_failed_run_does_not_stop_the_rest_and_is_tried_again(capsys):
    Path("crash-seed-1").touch()
    assert len(sweep("--grid seed=[1,2]", expect=1)) == 2 and column("status") == ["failed", "finished"]
    assert "seed-1: failed: the run's launcher ended with code 0" in capsys.readouterr().err
    Path("crash-seed-1").unlink()
    assert list(sweep("--grid seed=[1,2]")) == ["seed-1"]


@pytest.mark.slow
def test_a_real_worker_says_why_its_run_failed(monkeypatch, capsys):
    monkeypatch.setattr(local, "worker_command", lambda: [forked.executable(), "-m", "megatron_lite.sweep.worker"])
    sweep("--set data_path=absent.jsonl --set tokenizer_type=CharLevelTokenizer", expect=1)
    assert re.search(r"run: failed: .*absent.jsonl.*see out/logs/run/output.log", capsys.readouterr().err)


def test_runs_fill_the_gpus_and_never_share_one(monkeypatch, capsys):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,6,7")
    monkeypatch.setattr(local, "count_gpus", lambda config: 3)
    runs = sweep("--grid model_parallel_size=[2,1] --grid seed=[1,2,3]")
    assert len(runs) == 6 and all(len(run["gpus"].split(",")) == run["nproc"] for run in runs.values())
    assert [runs[f"model_parallel_size-{size}_seed-1"]["gpus"] for size in (2, 1)] == ["5,6", "7"]
    assert sweep("--grid model_parallel_size=[1,4]", expect=2) == {}
    assert "needs 4 GPU(s), and this machine has 3" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--grid hidden_size=[16,18]", "in the run hidden_size=18: "),
        ("--grid optimizer.params.lr=[1,-1]", "--grid optimizer.params.lr"),
        ("--grid train_micro_batch_size_per_gpu=[1,3]", "No run was started"),
        ("--grid sed=[1,2]", "Did you mean 'seed'?"),
        ("--grid seed=1,2", "give a key and a list"),
        ("--grid seed=[]", "give a key and a list"),
        ("--grid seed=[1] --grid seed=[2]", "given twice"),
        ("--grid min_lr=[0.001,1e-3]", "are the same"),
        ("--grid seed=[1] --set seed=2", "would override --set seed"),
        ("--set save=mine", "its own save"),
        ("--variants wide.yml ./wide", "twice"),
        ("--variants absent.yml", "no such config file"),
        ("--set num_nodes=2 --nproc 1 --set data_path=corpus", "Add --slurm"),
        ("--sbatch=--time=1", "without --slurm"),
        ("--output base.yml", "cannot be written"),
    ],
)
def test_a_mistake_starts_no_run(capsys, line, message):
    assert sweep(line, expect=2) == {} and message in capsys.readouterr().err and not Path("out").exists()


def test_files_of_others_are_not_overwritten(capsys):
    Path("out/logs/run").mkdir(parents=True)
    Path("out/results.csv").write_text("mine")
    sweep("", expect=2)
    assert "would be lost" in capsys.readouterr().err
    Path("out/results.csv").unlink()
    assert list(sweep("")) == ["run_v2"]

    for text, message in (("{", "is damaged"), ('{"version": 2}', "newer release")):
        Path("out/sweep.json").write_text(text)
        assert sweep("", expect=2) == {} and message in capsys.readouterr().err


def test_a_sweep_of_format_1_goes_on_and_is_reported():
    shutil.copytree(SAMPLE, "out")
    assert list(sweep("--variants wide.yml --grid seed=[1,2]")) == ["wide_seed-2"]
    assert main(["report", "out", "--figures", "figures"]) == 0
    assert Path("figures/runs.csv").read_text() == Path("out/results.csv").read_text()
