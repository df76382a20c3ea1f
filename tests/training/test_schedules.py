"""Learning rates against values worked out by hand, loss scaling, and the length of a run."""

import pytest

from megatron_lite.config import load_config
from megatron_lite.config.precision import HalfPrecision
from megatron_lite.training.job import open_job
from megatron_lite.training.optim.loss_scale import starting_scale
from megatron_lite.training.optim.schedules import build_schedule
from megatron_lite.utils.errors import ConfigError
from tests.support import TINY, write_config

INFINITE = {"lr_decay_style": "infinite", "lr_plateau": 0.4, "lr_cooldown_iters": 200, "lr_anneal_iters": "20%"}


def schedule(**keys):
    args = load_config([], TINY | {"optimizer.params.lr": 1.0, "min_lr": 0.1, "warmup": 0.1} | keys)
    return build_schedule(args, args.batch_sizes(1), 1000)


@pytest.mark.parametrize(
    ("keys", "rates"),
    [
        ({}, {0: 0.01, 1: 0.01, 50: 0.5, 100: 1, 400: 0.775, 550: 0.55, 1000: 0.1, 1900: 0.1}),
        ({"lr_decay_style": None}, {550: 0.5, 865: 0.15, 990: 0.1}),
        ({"lr_decay_style": "exponential"}, {550: 0.70716, 1000: 0.50007}),
        ({"lr_decay_style": "constant"}, {50: 0.5, 999: 1}),
        ({"lr_decay_style": "inverse_sqrt"}, {400: 0.5, 90000: 0.1}),
        ({"lr_decay_style": "wsd", "lr_anneal_iters": 200}, {800: 1, 900: 0.55, 1000: 0.1, 2000: 0.1}),
        (INFINITE, {100: 1, 200: 0.7, 300: 0.4, 800: 0.4, 900: 0.2, 1000: 0.1}),
        ({"lr_decay_iters": 500}, {25: 0.5, 275: 0.55, 600: 0.1}),
        ({"lr_decay_fraction": 0.5}, {25: 0.5, 275: 0.55}),
        ({"warmup": 0.0025}, {1: 0.4, 2: 0.8}),
        ({"warmup": 0.0005}, {0: 1}),
        ({"warmup": 0}, {0: 1}),
        *(({"warmup": None, "warmup_iters": each}, {10: 0.5}) for each in (20, "2%", "160 samples", "2.56e3 tokens")),
    ],
    ids=str,
)
def test_rates(keys, rates):
    assert {updates: schedule(**keys).rate(updates) for updates in rates} == pytest.approx(rates, rel=1e-4)


def test_a_warmup_from_zero_changes_only_the_first_update():
    today, old = (schedule(warmup=0.004, warmup_from_zero=flag) for flag in (False, True))
    assert [today.rate(n) / today.peak for n in range(3)] == [0.25, 0.25, 0.5]
    assert [old.rate(n) / old.peak for n in range(3)] == [0, 0.25, 0.5]


def test_phases_must_fit():
    assert [schedule(**INFINITE).phase(n) for n in (0, 100, 300, 800)] == ["warmup", "cooldown", "constant", "anneal"]
    with pytest.raises(ConfigError, match="more than the schedule's 1,000 steps"):
        schedule(**INFINITE | {"lr_cooldown_iters": 701})


def test_loss_scale():
    config = HalfPrecision(initial_scale_power=4, loss_scale_window=3, hysteresis=2, min_loss_scale=4)
    state, scales = starting_scale(config, None), []
    for overflow in (1, 1, 0, 0, 0, 1, 0, 1, 1):
        assert state.record(bool(overflow), config)
        scales.append(state.scale)
    assert scales == [16, 8, 8, 8, 16, 16, 16, 8, 4]
    assert not state.record(True, config)

    fixed = HalfPrecision(loss_scale=100)
    state = starting_scale(fixed, state)
    assert [state.record(True, fixed) for _ in range(50)] == [True] * 49 + [False]
    assert state.scale == 100


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({"train_tokens": 1000}, 1000 // 128),
        ({"train_epochs": 2}, 2 * (3799 // 16) // 8),  # the training split has 3,800 tokens
        ({"chinchilla_multiple": 0.5}, 10 * 39_200 // 128),
    ],
    ids=str,
)
def test_the_length_of_a_run(tmp_path, keys, steps):
    assert open_job(load_config(write_config(tmp_path, train_iters=None, **keys)), 1, None).total_steps == steps


def test_the_vocabulary_comes_from_the_tokenizer(tmp_path):
    config = write_config(tmp_path, padded_vocab_size=None, make_vocab_size_divisible_by=100, model_parallel_size=4)
    assert open_job(load_config(config), 4, None).args.model.vocab_size == 600
    with pytest.raises(ConfigError, match="512 ids"):
        open_job(load_config(write_config(tmp_path, padded_vocab_size=300)), 1, None)
