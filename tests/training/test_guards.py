"""A bad batch, or a number that is not finite, never reaches the weights."""

import json
import random

import pytest
import torch

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import load_config
from megatron_lite.config.optimization import GuardConfig
from megatron_lite.model.ffn.mlp import MLP
from megatron_lite.training.guards import SpikeHistory
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.utils.errors import TrainingError
from tests.support import metric_lines, run_record, series, train_here, train_on_ranks, write_config

RUN = {"train_iters": 30, "lr_decay_style": "constant", "pack_impl": "prepacked", "split": "1", "append_eod": False}
GUARD = {"spike_window": 8, "spike_threshold": 4}


def planted(folder, bad_steps, **more):
    """Keys for rows that are easy to learn, except that those read at `bad_steps` are noise."""
    path, noise = folder / "rows.jsonl", random.Random(0)
    keys = RUN | {"data_path": path} | more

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


ONE_LAYER = {"num_layers": 1, "attention_config": None, "train_micro_batch_size_per_gpu": 8}


def results(log_dir):
    return [{key: value for key, value in line.items() if "runtime/" not in key} for line in metric_lines(log_dir)]


def saved_steps(folder):
    return sorted(int(path.name[11:]) for path in folder.glob("global_step*") if not path.suffix)


def test_a_stop_at_any_step_of_a_spike_changes_nothing(tmp_path):
    keys = planted(tmp_path, [20, 21, 22], train_iters=24) | ONE_LAYER | GUARD | {"rollback_after_spikes": 3}
    unbroken = train_here(tmp_path, "unbroken", **keys, save=tmp_path / "whole")
    assert [(event["step"], event["back_to"]) for event in events(unbroken, "rollback")] == [(22, 0)]
    assert (len(series(unbroken)), max(series(unbroken)[19:]) < 3) == (24, True)

    # In the first, pruning must spare step 18. The second has no checkpoint from before the spike.
    for name, stops, kept, back_to in (("a", (18, 20, 21), [18, 21], 18), ("b", (21,), [21], 19)):
        folder = tmp_path / f"{name}-saved"
        own = keys | {"save": folder, "load": folder, "keep_last_n_checkpoints": 1}
        for stop in stops:
            train_here(tmp_path, name, **own, exit_interval=stop)
        assert saved_steps(folder) == kept
        log_dir = train_here(tmp_path, name, **own, exit_interval=21)
        assert [(event["step"], event["back_to"]) for event in events(log_dir, "rollback")] == [(22, back_to)]
        assert results(log_dir) == results(unbroken)
        assert saved_steps(folder) == [24]


def test_a_rollback_does_not_go_past_a_change_of_batch(tmp_path):
    keys = planted(tmp_path, [20, 21, 22], train_iters=24) | ONE_LAYER | GUARD | {"rollback_after_spikes": 2}
    keys |= {"save": tmp_path / "saved", "load": tmp_path / "saved", "checkpoint_factor": 10}
    train_here(tmp_path, **keys, exit_interval=20)
    keys |= {"train_batch_size": 4, "train_micro_batch_size_per_gpu": 4}
    train_here(tmp_path, **keys, exit_interval=21)
    log_dir = train_here(tmp_path, **keys)
    passed_over = [(event["back_to"], event["samples_passed_over"]) for event in events(log_dir, "rollback")]
    assert passed_over == [(20, [160, 168]), (20, [168, 176])]
    assert series(log_dir, "train/tokens")[-1] == 16 * (20 * 8 + 4 * 4)


@pytest.fixture
def spoil(monkeypatch):
    """From the given call on, the MLP gives a NaN, in its output or only in its gradient."""

    def arrange(first_call, last_call, in_gradient=False):
        calls, forward = [], MLP.forward

        def spoiled(mlp, x, context):
            calls.append(None)
            y = forward(mlp, x, context)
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


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"skip_spikes": True, "train_iters": 40}, r"Steps 3 to 12 were all skipped.* not finite: .*blocks\.0"),
        ({"skip_spikes": True, "train_iters": 5}, "Steps 3 to 5 were all skipped"),
        ({"fp16": {"enabled": True, "loss_scale": 8}, "force_precision": True, "train_iters": 5}, "makes 3 in a row"),
    ],
    ids=["lasting", "to the end", "fixed scale"],
)
def test_a_lasting_nan_ends_the_run_and_spares_a_good_checkpoint(tmp_path, spoil, keys, words):
    spoil(3, 999)
    saving = {"save": tmp_path / "saved", "checkpoint_factor": 2, "keep_last_n_checkpoints": 1}
    with pytest.raises(TrainingError, match=words):
        train_here(tmp_path, **ONE_LAYER, **keys, **saving)
    assert saved_steps(tmp_path / "saved") == [2, 10 if keys["train_iters"] == 40 else 4]


def test_a_shift_of_the_loss_becomes_normal_or_skipping_gives_up():
    def steps_skipped(noise):
        config, history = GuardConfig(skip_spikes=True), SpikeHistory()
        assert not any(history.judge(2 + noise * (step % 2), 1.0, config) for step in range(128))
        while history.judge(10.0, 1.0, config) and not history.skipping_is_futile(config):
            pass
        return history.in_a_row

    assert (steps_skipped(noise=0.01), steps_skipped(noise=0)) == (0, 128)


def test_fp16_gives_up_at_the_smallest_scale(tmp_path, spoil):
    spoil(2, 99)
    fp16 = {"enabled": True, "initial_scale_power": 3, "min_loss_scale": 4}
    with pytest.raises(TrainingError, match=r"Step 4 overflows fp16 at loss scale 4.*blocks\.1"):
        train_here(tmp_path, **ONE_CALL_A_STEP, fp16=fp16, force_precision=True)
