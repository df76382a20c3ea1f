"""Muon."""

from tests.keys.runs import LOSS
from tests.keys.table import row, rows

MUON = {"optimizer.type": "muon"}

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
]
