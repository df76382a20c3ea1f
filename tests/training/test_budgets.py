"""A budget, and all else that is given in tokens, samples or percent, holds when the batch changes at a resume."""

import math

import pytest

from megatron_lite.checkpoint import peek_start
from megatron_lite.config import load_config
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.training import trainer
from megatron_lite.training.job import budget_of, open_job
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.training.optim.schedules import schedule_for
from megatron_lite.training.state import ReadingOrder
from megatron_lite.utils.errors import ConfigError, DataError, UserError
from megatron_lite.utils.notices import notices_so_far
from tests.support import TINY, metric_lines, series, train_here, write_config

SMALL = {"num_layers": 1, "attention_config": None, "train_micro_batch_size_per_gpu": None, "seq_length": 10}


def keys_in(folder, **keys):
    return SMALL | {"save": folder / "saved", "load": folder / "saved", "train_iters": None} | keys


def job_of(folder, world_size=1, **keys):
    args = load_config(write_config(folder, "next", **keys))
    return open_job(args, world_size, peek_start(args.checkpoint))


def test_a_token_budget_holds_across_changes_of_batch_and_length(tmp_path, monkeypatch):
    validated, on_split = {}, trainer.Validation.on_split

    def watch(validation, name, stream, step, first_sample=0):
        validated[name, step] = first_sample
        on_split(validation, name, stream, step, first_sample)

    monkeypatch.setattr(trainer.Validation, "on_split", watch)
    keys = keys_in(tmp_path, train_tokens=640, warmup_iters="160 tokens", checkpoint_factor="25%", min_lr=1e-3)
    keys |= {"eval_iters": 1, "eval_interval": "160 tokens", "allow_data_change": True}
    train_here(tmp_path, **keys, train_batch_size=4, exit_interval=2)
    train_here(tmp_path, **keys, train_batch_size=8, exit_interval=5)
    assert "now ends at step 9 instead of 16" in "".join(notices_so_far())
    log_dir = train_here(tmp_path, **keys | {"seq_length": 20}, train_batch_size=2)

    tokens = [40, 80, 160, 240, 320, *range(360, 641, 40)]
    assert series(log_dir, "train/tokens") == tokens
    rates = [t / 16000 if t <= 160 else 1e-3 + 4.5e-3 * (1 + math.cos(math.pi * (t - 160) / 480)) for t in tokens]
    assert series(log_dir, "train/learning_rate") == pytest.approx(rates)
    assert [line["step"] for line in metric_lines(log_dir) if "validation/lm_loss" in line] == [3, 5, 9, 13]
    assert [validated["validation", step] for step in (3, 5, 9, 13)] == [0, 8, 16, 18]
    assert {int(path.name[11:]) for path in (tmp_path / "saved").glob("global_step*")} == {2, 3, 5, 9, 13}
    with pytest.raises(UserError, match="beyond the run, which has 13 steps"):
        batch_of_step(load_config(tmp_path / "run.yml"), 14, None)


def test_epochs_and_chinchilla_hold_too(tmp_path):
    keys = keys_in(tmp_path, train_micro_batch_size_per_gpu=4, train_batch_size=None)
    train_here(tmp_path, **keys, train_epochs=1, exit_interval=10)  # an epoch is 379 samples of 10 tokens
    assert job_of(tmp_path, 4, **keys, train_epochs=1).total_steps == 10 + (379 - 40) // 16
    longer = keys | {"seq_length": 40, "allow_data_change": True}
    assert job_of(tmp_path, **longer, train_epochs=1).total_steps == 10 + (3800 - 40 - 400) // 160

    with pytest.raises(ConfigError, match=r"length was 94 and is now 189.*override_lr_scheduler"):
        job_of(tmp_path, 4, **keys, train_epochs=2)
    kept = job_of(tmp_path, 4, **keys, train_epochs=2, use_checkpoint_lr_scheduler=True)
    assert (kept.total_steps, kept.state.schedule.length) == (10 + (758 - 40) // 16, 10 + (376 - 40) // 16)

    job = job_of(tmp_path, 4, **keys, chinchilla_multiple=0.5, override_lr_scheduler=True)
    parameters = 514 * 32 + 12 * 32**2 + 13 * 32 + 2 * 32
    assert job.total_steps == job.state.schedule.length == 10 + (10 * parameters - 400) // 160


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({"lr_decay_style": "linear", "warmup": 0.5}, {50: 0.25, 100: 0.5, 125: 1, 150: 0.5, 175: 0}),
        ({"lr_decay_style": "linear", "warmup_iters": 150}, {75: 0.5, 100: 2 / 3, 150: 1, 175: 0}),
        ({"lr_decay_style": "linear", "warmup": 0, "lr_decay_iters": 200}, {100: 0.5, 150: 0.25}),
        ({"lr_decay_style": "linear", "warmup": 0, "lr_decay_fraction": 0.5}, {100: 0.5, 125: 0}),
        ({"lr_decay_style": "inverse_sqrt", "warmup_iters": "100 samples"}, {100: 1, 175: 0.5}),
        ({"lr_decay_style": "wsd", "warmup": 0, "lr_anneal_iters": "80%"}, {80: 1, 100: 15 / 16, 135: 0.5, 175: 0}),
        ({"lr_decay_style": "wsd", "warmup": 0, "lr_anneal_iters": 100}, {75: 1, 125: 0.5}),
        (
            {"lr_decay_style": "infinite", "warmup_iters": "40 samples", "lr_cooldown_iters": "2000 tokens"}
            | {"lr_plateau": 0.4, "min_lr": 0.1, "lr_anneal_iters": "80 samples"},
            {110: 0.7, 135: 0.4, 155: 0.4, 165: 0.2, 175: 0.1},
        ),
    ],
    ids=str,
)
def test_each_phase_advances_in_its_own_unit(keys, rates):
    """400 samples: 100 steps of one, then 75 steps of four."""
    args = load_config([], TINY | {"optimizer.params.lr": 1.0, "train_iters": None, "train_tokens": 4000} | keys)
    order = ReadingOrder.from_the_start(BatchSizes(1, 1, 1, 10))
    before = schedule_for(args, budget_of(args, None, order.batches))
    order.continue_with(101, BatchSizes(4, 1, 1, 10))
    for schedule in (schedule_for(args, budget_of(args, None, order.batches)), before.under(order.batches)):
        assert {updates: schedule.rate(updates) for updates in rates} == pytest.approx(rates)


def test_a_new_batch_still_passes_over_a_spike_that_lies_ahead():
    order = ReadingOrder.from_the_start(BatchSizes(8, 1, 1, 16))
    order.jump(20, 176)  # past samples 152 to 175
    order.continue_with(17, BatchSizes(10, 1, 1, 16))
    assert [order.first_sample(step) for step in range(16, 21)] == [120, 128, 138, 176, 186]
    assert order.batches.amount(20, "samples") == 16 * 8 + 4 * 10


@pytest.mark.parametrize("budget", [{"train_tokens": 79}, {"train_epochs": 0.01}, {"chinchilla_multiple": 1e-5}])
def test_a_budget_of_no_step_is_refused(tmp_path, budget):
    with pytest.raises(ConfigError, match=rf"(?s){next(iter(budget))}.*less than one step of 8 samples \(80 tokens\)"):
        job_of(tmp_path, **keys_in(tmp_path, **budget))


def test_a_phase_of_no_step_is_pointed_out(tmp_path):
    job_of(tmp_path, **keys_in(tmp_path, train_iters=10, warmup_iters="50 tokens"))
    assert "warmup_iters is 50 tokens, which is less than one step" in "".join(notices_so_far())


def test_a_run_with_every_target_masked_is_refused(tmp_path):
    keys = keys_in(tmp_path, train_iters=3)
    with pytest.raises(DataError, match=r"Every target is masked in the first 24 .*masked_target_ids"):
        job_of(tmp_path, **keys, masked_target_ids=list(range(128)))
    assert job_of(tmp_path, **keys, masked_target_ids=list(range(1, 128))).total_steps == 3  # the documents' ends
    assert job_of(tmp_path, **keys | {"train_iters": 0}, masked_target_ids=list(range(128))).total_steps == 0
