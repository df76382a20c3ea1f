"""The batch, the length of the run, the loss, the optimizer, its schedule and the guards."""

import gc
from contextlib import suppress
from unittest.mock import patch

import megatron_lite as ml
from megatron_lite.utils.errors import TrainingError
from tests.keys.runs import LOSS, MATMULS, STEPS, ends_with, metric, opened, served, steps_with, trained
from tests.keys.table import Observation, row, rows
from tests.support import run_record, series


def collections(keys):
    with patch.object(gc, "collect", wraps=gc.collect) as spy:
        trained(keys)
    return spy.call_count


class Doubled(ml.Objective):
    def loss(self, output, batch):
        return -2 * output.log_probs(batch.targets).sum()


def norms_with_a_plugin(keys):
    if "train_impl" in keys:
        ml.register_objective("doubled", Doubled)
    return series(trained(keys).logs, "train/grad_norm")


def guarded(keys):
    """The events of a run that may give up."""
    with suppress(TrainingError):
        trained(keys)
    return run_record("logs/run")["events"]


def count_of(kind):
    return Observation(guarded, lambda events: sum(kind in each["event"] for each in events))


LENGTH = Observation(opened, lambda job: job.total_steps)
RATES = Observation(opened, lambda job: [job.state.schedule.rate(updates) for updates in range(20)])
NORM = metric("train/grad_norm")
LOGGED_RATES = metric("train/learning_rate")

VALIDATED = {"eval_iters": 1}
TWENTY = {"train_iters": 20}
INFINITE = TWENTY | {"lr_decay_style": "infinite", "min_lr": 1e-4, "lr_plateau": 5e-3}
INFINITE |= {"lr_anneal_iters": 4, "lr_cooldown_iters": 4}
LONGER = {"load": "../trunk", "save": "saved", "train_iters": 7}
# Without learning the losses are noise, in which a low threshold finds spikes.
GUARDED = {"skip_spikes": True, "spike_threshold": 0.01, "spike_window": 4, "optimizer.params.lr": 0, "train_iters": 3}
ROLLING_BACK = GUARDED | {"save": "saved", "max_rollbacks": 1}

ROWS = [
    row("train_batch_size", 2, metric("train/tokens"), becomes=[16, 32, 48]),
    row("train_micro_batch_size_per_gpu", 2, MATMULS),
    row("gradient_accumulation_steps", 2, MATMULS),
    row("eval_micro_batch_size", 2, MATMULS, VALIDATED),
    row("train_iters", 1, STEPS, becomes=[1]),
    row("train_tokens", 64, LENGTH, {"train_iters": None, "train_tokens": 32}, becomes=2),
    row("train_epochs", 2, LENGTH, {"train_iters": None, "train_epochs": 1}),
    row("chinchilla_multiple", 0.002, LENGTH, {"train_iters": None, "chinchilla_multiple": 0.001}),
    row("exit_interval", 2, STEPS, {"save": "saved"}, becomes=[1, 2]),
    row("eval_iters", 2, metric("validation/lm_loss"), VALIDATED),
    row("eval_interval", 2, steps_with("validation/"), VALIDATED, becomes=[2, 3]),
    row("eval_at_start", True, steps_with("validation/"), VALIDATED, becomes=[0, 3]),
    row("char_level_ppl", True, steps_with("validation/bits_per_byte"), VALIDATED, becomes=[3]),
    row("seed", 5, served("train")),
    row("seed", 5, LOSS, {"data_seed": 1}),
    row("init_seed", 5, LOSS),
    row("gc_interval", 1, Observation(collections)),
    *rows(LOSS, {"eod_mask_loss": True, "masked_target_ids": ord(" "), "document_masking": True}),
    row("train_impl", "doubled", Observation(norms_with_a_plugin)),
    row("z_loss", 0.1, NORM),
    *rows(
        LOSS,
        {
            "optimizer.type": "lion",
            "optimizer.params.lr": 0.02,
            "optimizer.params.betas": [0.5, 0.5],
            "optimizer.params.eps": 0.1,
            "weight_decay": 5,
            "no_weight_decay": "matrix",
        },
    ),
    *rows(LOSS, {"optimizer.params.momentum": 0.9, "gradient_clipping": 0.1}, {"optimizer.type": "sgd"}),
    row("lr_decay_style", "cosine", LOGGED_RATES),
    *rows(
        RATES,
        {"min_lr": 5e-3, "warmup": 0.5, "warmup_iters": 5, "lr_decay_iters": 10, "lr_decay_fraction": 0.5},
        TWENTY,
    ),
    row("warmup_from_zero", True, RATES, TWENTY | {"warmup_iters": 5}),
    *rows(RATES, {"lr_anneal_iters": 8, "lr_plateau": 2e-3, "lr_cooldown_iters": 8}, INFINITE),
    *rows(
        ends_with("schedule differs"),
        {"override_lr_scheduler": True, "use_checkpoint_lr_scheduler": True},
        LONGER,
        becomes=False,
    ),
    row("skip_spikes", True, ends_with("not finite"), {"optimizer.params.lr": 1e30, "train_iters": 2}, becomes=False),
    *rows(count_of("skip"), {"spike_threshold": 1e6, "spike_window": 100}, GUARDED, becomes=0),
    row("rollback_after_spikes", 1, count_of("rollback"), ROLLING_BACK, becomes=1),
    row("max_rollbacks", 0, count_of("rollback"), ROLLING_BACK | {"rollback_after_spikes": 1}, becomes=0),
]
