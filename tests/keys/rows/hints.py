"""The keys that never change a result. One run has them all."""

from megatron_lite.config.neox_keys import HINTS
from tests.keys.runs import LOSS
from tests.keys.table import in_one_run, rows

WHATEVER_THE_VALUE = {
    "data_impl": "mmap",
    "zero_optimization.allgather_partitions": False,
    "zero_optimization.allgather_bucket_size": 8,
    "bf16.loss_scale": 8,
    "bf16.initial_scale_power": 100,
    "bf16.loss_scale_window": 1,
    "bf16.hysteresis": 1,
    "bf16.min_loss_scale": 8,
}
BF16 = {"precision": "bfloat16", "force_precision": True, "zero_optimization": {"stage": 1}}

ROWS = in_one_run(*rows(LOSS, dict.fromkeys(HINTS, True) | WHATEVER_THE_VALUE, BF16, is_inert=True))
