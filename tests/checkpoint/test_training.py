"""Checkpoints of real training runs. The measure throughout is the losses of a run that was never stopped."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.utils.notices import notices_so_far
from tests.checkpoint import toy
from tests.support import ROOT, command, metric_lines, run_record, series, train_here, write_config

pytestmark = pytest.mark.slow

RUN = {"train_iters": 8, "hidden_dropout": 0.1, "train_batch_size": 2}
SAMPLE = Path(__file__).parent / "samples" / "training-1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    """Its losses, and its save folder."""
    folder = tmp_path_factory.mktemp("unbroken")
    keys = {"checkpoint_factor": 2, "checkpoint_scale": "log", "extra_save_iters": [0, 3]}
    return series(train_here(folder, **RUN, **keys, save=folder / "save")), folder / "save"


def events(log_dir, name):
    return [event for event in run_record(log_dir)["events"] if event["event"] == f"checkpoint_{name}"]


def test_a_run_stopped_twice_has_the_same_losses_and_weights(tmp_path, unbroken):
    losses, reference = unbroken
    assert toy.names_in(reference) == toy.saved(0, 1, 2, 3, 4, 8)
    save = tmp_path / "save"
    keys = {"save": save, "load": save, "checkpoint_factor": 2, "keep_last_n_checkpoints": 2, "exit_interval": 3}
    for kept, background in (((2, 3), True), ((4, 6), False), ((6, 8), True)):
        log_dir = train_here(tmp_path, **RUN, **keys, background_save=background)
        assert toy.names_in(save) == toy.saved(*kept)
        last = events(log_dir, "saved")[-1]
        assert (last["paused_seconds"] < last["seconds"]) == background
    assert series(log_dir) == losses

    resumed, expected = Checkpoint.open(save), Checkpoint.open(reference)
    assert resumed.kinds == {"weight", "exp_avg", "exp_avg_sq"}
    for name in expected.shapes:
        for kind in expected.kinds_of(name):
            assert torch.equal(resumed.read(name, kind), expected.read(name, kind))
    assert list(resumed.config_files.values()) == [(tmp_path / "run.yml").read_text()]
    assert list(resumed.load_tokenizer().encode("Az")) == [65, 122]


@pytest.mark.parametrize("iteration", [0, 3])
def test_iteration_goes_back_in_the_runs_own_folder(tmp_path, unbroken, iteration):
    losses, reference = unbroken
    save = shutil.copytree(reference, tmp_path / "save")
    for last_step in (5, 8):  # the second launch must not go back again
        log_dir = train_here(tmp_path, **RUN, save=save, load=save, iteration=iteration, exit_interval=5)
        assert Checkpoint.open(save).step == last_step
    assert series(log_dir) == losses[iteration:]
    assert (save / "global_step8.superseded").exists()


def test_finetune_starts_from_the_weights_alone_and_resumes_itself(tmp_path, unbroken):
    base = Checkpoint.open(unbroken[1])
    keys = {**RUN, "train_iters": 4, "load": unbroken[1], "finetune": True}
    whole = train_here(tmp_path, "whole", **keys)
    for _ in range(2):
        parts = train_here(tmp_path, "parts", **keys, save=tmp_path / "save", extra_save_iters=0, exit_interval=2)
    assert [line["step"] for line in metric_lines(parts)] == [1, 2, 3, 4]
    assert series(parts) == series(whole)
    first = Checkpoint.open(tmp_path / "save" / "global_step0")
    assert first.state["run_id"] != base.state["run_id"]
    for name in base.shapes:
        assert torch.equal(first.read(name), base.read(name))
        assert not first.read(name, "exp_avg").any()


def test_leaving_out_the_optimizer_keeps_the_weights_and_the_data_position(tmp_path, unbroken):
    losses, reference = unbroken
    keys = {**RUN, "load": reference, "iteration": 4, "no_load_optim": True}
    not_loaded = series(train_here(tmp_path, "not-loaded", **keys))
    for _ in range(2):  # a restart keeps the moments that the first launch gathered
        in_parts = train_here(tmp_path, "in-parts", **keys, save=tmp_path / "parts", exit_interval=5)
    assert series(in_parts) == not_loaded

    save = tmp_path / "light"
    for _ in range(2):
        light = train_here(tmp_path, "not-saved", **RUN, save=save, load=save, no_save_optim=True, exit_interval=4)
    assert Checkpoint.open(save).kinds == {"weight"}
    assert any("moments start anew" in message for message in notices_so_far())
    for changed in (not_loaded, series(light)[4:]):
        assert changed[0] == losses[4]
        assert changed[-1] != losses[-1]


def test_two_ranks_name_a_damaged_step_once_and_go_on_from_the_one_before(tmp_path, unbroken):
    losses, reference = unbroken
    save = shutil.copytree(reference, tmp_path / "save")
    toy.damage(save / "global_step8")
    keys = {**RUN, "hidden_dropout": 0, "train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 1}}
    expected = series(train_here(tmp_path, "one", **keys, load=save, iteration=4))
    result = command("train", write_config(tmp_path, **keys, save=save, load=save), "--nproc", 2)
    assert result.stderr.count("global_step8 is damaged: optimizer-00000-000.safetensors") == 1
    assert series(tmp_path / "run") == pytest.approx(expected, rel=1e-4)
    assert len(expected) == len(losses) - 4
    assert len(events(tmp_path / "run", "damaged")) == 1
    assert (save / "global_step8.damaged").exists()
    assert len(list((save / "global_step8").glob("weights-*"))) == 2


def test_a_refusal_is_one_message_and_touches_nothing(tmp_path, unbroken):
    save = shutil.copytree(unbroken[1], tmp_path / "save")
    result = command("train", write_config(tmp_path, **RUN, save=save), "--nproc", 1, expect=2)
    assert result.stderr.count("would overwrite") == 1
    assert "Traceback" not in result.stderr
    assert toy.names_in(save) == toy.names_in(unbroken[1])


@pytest.mark.wide
def test_a_run_outlives_an_s3_outage_and_the_loss_of_its_disk(tmp_path, s3):
    run = {**RUN, "train_iters": 44, "train_batch_size": 8}
    losses = series(train_here(tmp_path, "unbroken", **run))
    save, log_dir = tmp_path / "save", tmp_path / "run"
    remote = {"s3_path": f"s3://bucket/{tmp_path.name}", "s3_options": {"endpoint_url": s3.endpoint}}
    keys = {**run, **remote, "save": save, "load": save, "checkpoint_factor": 10, "keep_last_n_checkpoints": 1}
    config = write_config(tmp_path, **keys, exit_interval=40)

    def wait_for(path):
        deadline = time.monotonic() + 300
        while not path.exists():
            assert job.poll() is None and time.monotonic() < deadline, (tmp_path / "output").read_text()
            time.sleep(0.01)

    with (tmp_path / "output").open("w") as output:
        arguments = [sys.executable, "-m", "megatron_lite", "train", config, "--nproc", "1"]
        job = subprocess.Popen(arguments, stdout=output, stderr=output, cwd=ROOT)
    try:
        wait_for(log_dir / "metrics.jsonl")
        s3.stop()
        wait_for(save / "global_step40")
        assert (save / "global_step30").exists()
        s3.start()
        assert job.wait(300) == 0
    finally:
        job.terminate()
        job.wait()
    assert events(log_dir, "upload_failed")
    assert len(s3.client.glob(f"bucket/{tmp_path.name}/save/global_step[1-4]0/manifest.json")) == 4
    assert toy.names_in(save) == toy.saved(40)

    shutil.rmtree(save)
    train_here(tmp_path, **keys)
    assert [event["step"] for event in events(log_dir, "fetched")] == [40]
    assert series(log_dir) == losses
    secrets = [os.environ[name].encode() for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")]
    for path in filter(Path.is_file, tmp_path.rglob("*")):
        assert not any(secret in path.read_bytes() for secret in secrets), path


def test_the_stored_checkpoint_of_a_real_run_still_resumes(tmp_path):
    """Step 3 of `run.yml`, and the losses of that run, as the first release wrote them. Never regenerate it."""
    folder = shutil.copytree(SAMPLE, tmp_path / "sample")
    command("train", "run.yml", "--nproc", 1, cwd=folder)
    losses = json.loads((SAMPLE / "losses.json").read_text())
    assert series(folder / "logs" / "run") == pytest.approx(losses[3:], rel=1e-5)
