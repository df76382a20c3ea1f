"""Number formats and kernels."""

from tests.keys.runs import LAUNCHES, LOSS, MATMULS, ends_with, metric
from tests.keys.table import ShownBy, row, rows

SCALE = metric("train/loss_scale")
FORCED = {"force_precision": True}
FP16 = FORCED | {"precision": "fp16", "fp16.initial_scale_power": 4}
OVERFLOWING = FP16 | {"fp16.initial_scale_power": 40, "train_iters": 2}
BF16 = FORCED | {"precision": "bfloat16"}
FLOAT8 = {"float8_recipe": "tensorwise", "float8_emulate": True}

ROWS = [
    *rows(MATMULS, {"precision": "bfloat16", "fp16.enabled": True, "bf16.enabled": True}, FORCED),
    row("force_precision", False, MATMULS, BF16),
    row("fp16.loss_scale", 8, SCALE, FP16, becomes=[8, 8, 8]),
    row("fp16.initial_scale_power", 5, SCALE, FP16, becomes=[32, 32, 32]),
    row("fp16.loss_scale_window", 2, SCALE, FP16, becomes=[16, 32, 32]),
    row("fp16.hysteresis", 1, SCALE, OVERFLOWING, becomes=[2**39, 2**38]),
    row("fp16.min_loss_scale", 1e12, SCALE, OVERFLOWING, becomes=[2**40, 1e12]),
    row("pure_bf16", True, LOSS, BF16),
    row("kahan_summation", True, LOSS, BF16 | {"pure_bf16": True}),
    row("data_types.grad_accum_dtype", "fp32", LAUNCHES, BF16 | {"gradient_accumulation_steps": 2}),
    row("allow_tf32", True, MATMULS),
    *rows(LOSS, {"float8_recipe": "rowwise", "float8_filter": "*.mlp.*"}, FLOAT8, wide=True),
    row("float8_emulate", True, ends_with("float8_emulate"), FLOAT8 | {"float8_emulate": False}, wide=True),
    row("kernel_backends", {"attention": "reference"}, LAUNCHES),
    ShownBy("compile", "tests/training/test_compile.py::test_with_generated_code_and_zero_3"),
]
