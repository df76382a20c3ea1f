"""A bad batch, or a number that is not finite, never reaches the weights."""

import json
import random

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import load_config
from megatron_lite.errors import TrainingError
from megatron_lite.model.mlp import MLP
from megatron_lite.training.lookup import batch_of_step
from tests.support import metric_lines, run_record, series, train_here, train_on_ranks, write_config

RUN = {"train_iters": 30, "lr_decay_style": "constant", "pack_impl": "prepacked", "split": "1", "append_eod": False}
GUARD = {"spike_window": 8, "spike_threshold": 4}


def planted(folder, bad_steps):
    """Keys for rows that are easy to learn, except that those read at `bad_steps` are noise."""
    path, noise = folder / "rows.jsonl", random.Random(0)
    keys = RUN | {"data_path": path}

    def write(rows):
        path.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in rows))

    rows = [[100 + number] + [5 + (number + place) % 9 for place in range(16)] for number in range(400)]
    write(rows)
    for step in bad_steps:
        for row in batch_of_step(load_config(write_config(folder, "lookup", **keys)), step, None)[0]:
            rows[row[0] - 100][1:] = noise.choices(range(20, 100), k=16)
    write(rows)
    return keys


def events(log_dir, kind):
    return [event for event in run_record(log_dir)["events"] if event["event"] == kind]


def test_an_outlier_is_skipped(tmp_path):
    keys = planted(tmp_path, [20]) | {"save": tmp_path / "saved", "extra_save_iters": [19, 20]}
    log_dir = train_here(tmp_path, **keys, **GUARD, skip_spikes=True)
    assert [(event["step"], event["reason"]) for event in events(log_dir, "step_skipped")] == [(20, "spike")]
    before, after = (Checkpoint.open(tmp_path / f"saved/global_step{step}") for step in (19, 20))
    for name in before.shapes:
        assert all(torch.equal(before.read(name, kind), after.read(name, kind)) for kind in before.kinds)

    lenient = train_here(
        tmp_path, "lenient", **keys | {"save": None}, skip_spikes=True, spike_window=8, spike_threshold=99
    )
    assert events(lenient, "step_skipped") == []


@pytest.mark.slow
def test_a_lasting_spike_is_rolled_back_and_that_survives_a_resume(tmp_path):
    keys = planted(tmp_path, [20, 21, 22]) | GUARD | {"rollback_after_spikes": 3, "checkpoint_factor": 8}
    unbroken = train_here(tmp_path, "unbroken", **keys, save=tmp_path / "whole")
    (rollback,) = events(unbroken, "rollback")
    assert (rollback["step"], rollback["back_to"], rollback["samples_passed_over"]) == (22, 16, [19 * 8, 22 * 8])
    assert [line["step"] for line in metric_lines(unbroken)] == list(range(1, 31))
    assert max(series(unbroken)[15:]) < 1.5

    keys |= {"save": tmp_path / "saved", "load": tmp_path / "saved", "log_dir": tmp_path / "broken"}
    legs = {"first": keys | {"exit_interval": 19}, "second": keys | {"exit_interval": 25}, "third": keys}
    train_on_ranks(2, tmp_path, {name: leg | {"zero_optimization": {"stage": 2}} for name, leg in legs.items()})
    assert len(events(tmp_path / "broken", "rollback")) == 1
    assert series(tmp_path / "broken") == pytest.approx(series(unbroken), rel=1e-3)

    with pytest.raises(TrainingError, match="Steps 20 to 22 are spikes, and max_rollbacks"):
        train_here(tmp_path, "strict", **keys | {"save": tmp_path / "strict", "load": None}, max_rollbacks=0)


def test_a_run_that_stops_within_a_spike_goes_on_counting(tmp_path):
    keys = planted(tmp_path, [20, 21, 22]) | GUARD | {"rollback_after_spikes": 3, "exit_interval": 21}
    for _ in range(2):
        log_dir = train_here(tmp_path, **keys, save=tmp_path / "saved", load=tmp_path / "saved")
    assert [(event["step"], event["back_to"]) for event in events(log_dir, "rollback")] == [(22, 19)]
    assert max(series(log_dir)[21:]) < 1.5


def test_a_spike_before_any_checkpoint_goes_back_to_the_start(tmp_path):
    keys = planted(tmp_path, [20, 21]) | GUARD | {"rollback_after_spikes": 2, "save": tmp_path / "saved"}
    log_dir = train_here(tmp_path, **keys)
    assert [event["back_to"] for event in events(log_dir, "rollback")] == [0]
    assert len(series(log_dir)) == 30


@pytest.fixture
def spoil(monkeypatch):
    """From the given call on, the MLP gives a NaN, in its output or only in its gradient."""

    def arrange(first_call, last_call, in_gradient=False):
        calls, forward = [], MLP.forward

        def spoiled(mlp, x):
            calls.append(None)
            y = forward(mlp, x)
            if first_call <= len(calls) <= last_call and not in_gradient:
                return y * torch.nan
            if first_call <= len(calls) <= last_call and y.requires_grad:
                y.register_hook(lambda gradient: gradient * torch.nan)
            return y

        monkeypatch.setattr(MLP, "forward", spoiled)

    return arrange


ONE_CALL_A_STEP = {
    "train_micro_batch_size_per_gpu": 8,
    "num_layers": 3,
    "attention_config": ["mamba", "global", "mamba"],
}


@pytest.mark.parametrize(
    ("in_gradient", "words"),
    [(False, r"step 3 the loss is not finite.* that of blocks\.1\."), (True, r"step 3 the gradient.* blocks\.1\.mlp")],
)
def test_a_nan_stops_the_run_and_names_its_layer(tmp_path, spoil, in_gradient, words):
    spoil(3, 99, in_gradient)
    with pytest.raises(TrainingError, match=words):
        train_here(tmp_path, **ONE_CALL_A_STEP, save=tmp_path / "saved", checkpoint_factor=1)
    newest = Checkpoint.open(tmp_path / "saved")
    assert newest.step == 2
    assert all(newest.read(name).isfinite().all() for name in newest.shapes)
    assert run_record(tmp_path / "run")["status"] == "failed"


@pytest.mark.parametrize("stage", [0, 3])
def test_with_the_guard_a_nan_is_passed_over(tmp_path, spoil, stage):
    spoil(3, 4)
    log_dir = train_here(tmp_path, **ONE_CALL_A_STEP, skip_spikes=True, zero_optimization={"stage": stage})
    assert [loss is None for loss in series(log_dir)] == [step == 3 for step in range(1, 11)]
    assert "blocks.1" in events(log_dir, "step_skipped")[0]["layer"]


def test_fp16_gives_up_at_the_smallest_scale(tmp_path, spoil):
    spoil(2, 99)
    fp16 = {"enabled": True, "initial_scale_power": 3, "min_loss_scale": 4}
    with pytest.raises(TrainingError, match=r"Step 4 overflows fp16 at loss scale 4.*blocks\.1"):
        train_here(tmp_path, **ONE_CALL_A_STEP, fp16=fp16, force_precision=True)
