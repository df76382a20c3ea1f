"""Parallelism, ZeRO and activation checkpointing. They change no result, so the rows look at what is launched."""

import json
from pathlib import Path
from unittest.mock import patch

import torch.distributed as dist

from tests.keys.runs import MATMULS, launched, launches_of_steps
from tests.keys.table import Observation, ShownBy, all_at_once, row, rows
from tests.support import on_ranks


def launch_each(configs):
    for number, keys in enumerate(configs):
        calls = launches_of_steps(keys | {"log_dir": f"logs/{number}"})
        if dist.get_rank() == 0:
            Path(f"{number}.json").write_text(json.dumps(calls))


@all_at_once
def on_two_ranks(configs):
    on_ranks(2, "tests.keys.rows.layout:launch_each", configs)
    return [json.loads(Path(f"{number}.json").read_text()) for number in range(len(configs))]


def pinned_tensors(keys):
    """A CPU has no pages to lock, but DeepSpeed asks its accelerator all the same."""
    from megatron_lite.training.engine.deepspeed_patches import import_deepspeed

    accelerator = import_deepspeed("cpu").accelerator.get_accelerator()
    with patch.object(accelerator, "pin_memory", side_effect=lambda tensor, *_, **__: tensor) as spy:
        launched(keys)
    return spy.call_count


def zero(observation, values, base, **options):
    """Rows for keys inside `zero_optimization`."""
    values = {f"zero_optimization.{key}": value for key, value in values.items()}
    return rows(observation, values, {"num_layers": 2, "zero_optimization": base}, **options)


def _starting_with(*prefixes):
    return Observation(on_two_ranks, lambda calls: [call for call in calls if call.startswith(prefixes)])


COLLECTIVES = _starting_with("c10d::")
ORDER = _starting_with("c10d::", "aten::mm", "aten::addmm")
EVERYTHING = Observation(on_two_ranks, sorted)  # ZeRO-3 frees a layer's parameters in the order of a set
PINNED = Observation(pinned_tensors)

ONE_STEP = {"train_iters": 1, "num_layers": 2}
CHECKPOINTED = {"checkpoint_activations": True, "num_layers": 2}
TENSOR = ONE_STEP | {"model_parallel_size": 2, "checkpoint_activations": True}
BF16 = ONE_STEP | {"precision": "bfloat16", "force_precision": True}
STAGE_3 = {"stage": 3, "stage3_param_persistence_threshold": 0}
OFFLOADED = {"stage": 3, "offload_optimizer": {"device": "cpu"}, "offload_param": {"device": "cpu"}}

ROWS = [
    row("checkpoint_activations", True, MATMULS),
    *rows(MATMULS, {"checkpoint_num_layers": 2, "checkpoint_selectively": True}, CHECKPOINTED),
    *rows(
        COLLECTIVES,
        {
            "model_parallel_size": 2,
            "pipe_parallel_size": 2,
            "context_parallel_size": 2,
            "deepspeed_extra_args": {"communication_data_type": "bf16"},
        },
        ONE_STEP,
        wide=True,
    ),
    *rows(COLLECTIVES, {"sequence_parallel": True, "partition_activations": True}, TENSOR, wide=True),
    row("fp32_allreduce", True, COLLECTIVES, BF16, wide=True),
    *zero(COLLECTIVES, {"stage": 3, "reduce_bucket_size": 1000}, {"stage": 2}, wide=True),
    *zero(
        EVERYTHING,
        {"contiguous_gradients": False, "offload_optimizer.device": "cpu", "cpu_offload": True},
        {"stage": 2},
        wide=True,
    ),
    *zero(
        ORDER,
        {
            "reduce_scatter": False,
            "stage3_param_persistence_threshold": 100,
            "stage3_prefetch_bucket_size": 0,
            "stage3_max_live_parameters": 0,
        },
        STAGE_3,
        wide=True,
    ),
    # Prefetching would keep all of so small a model for the backward pass.
    *zero(ORDER, {"stage3_max_reuse_distance": 0}, STAGE_3 | {"stage3_prefetch_bucket_size": 0}, wide=True),
    *zero(EVERYTHING, {"sub_group_size": 1000}, STAGE_3, wide=True),
    *zero(PINNED, {"offload_param.device": "cpu"}, OFFLOADED | {"offload_param": {"pin_memory": True}}, wide=True),
    *zero(PINNED, {"offload_optimizer.pin_memory": True, "offload_param.pin_memory": True}, OFFLOADED, wide=True),
    ShownBy("zero_optimization.overlap_comm", "tests/training/test_overlap.py::test_bucket_sizes_follow_the_model"),
]
