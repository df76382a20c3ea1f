"""Muon, and the running average of the weights."""

from tests.keys.runs import LOSS, metric, steps_with
from tests.keys.table import ShownBy, row, rows

MUON = {"optimizer.type": "muon"}
AVERAGED = {"eval_iters": 1, "ema_decay": 0.9}
AVERAGED_LOSS = metric("validation_ema/lm_loss")

ROWS = [
    row("optimizer.type", "muon", LOSS),
    *rows(
        LOSS,
        {
            "optimizer.params.momentum": 0.5,
            "optimizer.params.nesterov": False,
            "optimizer.params.ns_steps": 1,
            "optimizer.params.ns_coefficients": [1.5, -0.5, 0],
            "optimizer.params.adjust_lr_fn": "original",
        },
        MUON,
    ),
    row("optimizer.params.muon_lr", 0.02, LOSS, MUON | {"optimizer.params.adjust_lr_fn": "original"}),
    row("ema_decay", 0.5, AVERAGED_LOSS, AVERAGED),
    row("ema_half_life", 1, AVERAGED_LOSS, {"eval_iters": 1, "ema_half_life": 10}),
    row("validate_ema", False, steps_with("validation_ema/"), AVERAGED, becomes=[]),
    ShownBy("use_ema", "tests/training/test_ema.py::test_tasks_during_training_can_use_it"),
]
