"""Our Triton attention in the interpreter, on lengths that straddle its blocks."""

import pytest
import torch

from megatron_lite.kernels.comparison import TOLERANCES
from tests.kernels import cases

CASES = {
    "documents": {"length": 70, "head_size": 20},
    "alibi": {"length": 37, "alibi": True, "documents": False, "batch": 1, "example_kv_heads": 4},
    "everything": {"length": 101, "window": 9, "alibi": True, "batch": 1, "example_kv_heads": 1, "value_head_size": 6},
    "one token": {"length": 1, "batch": 1},
    "fp16": {"length": 130, "batch": 1, "alibi": True, "dtype": torch.float16},
}


def errors_in(case):
    arguments = cases.example("attention", **case)
    errors = cases.errors_of("attention", "triton", arguments)
    return (
        errors if case["length"] > 1 else {name: errors[name] for name in ("output", "gradient of v")}
    )  # others are 0


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_results_and_gradients_match_the_reference(interpreted, case):
    errors = interpreted(errors_in, CASES[case])
    assert max(errors.values()) < TOLERANCES[CASES[case].get("dtype", torch.float32)], errors
