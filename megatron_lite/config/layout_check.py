"""Refuse a layout that cannot run, before any process starts, and name the nearest ones that can."""

import math
from collections.abc import Iterator

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.schedule import BatchConfig
from megatron_lite.config.section import KeyProblem

TENSOR, PIPE = "model_parallel_size", "pipe_parallel_size"


def check_layout(layout: LayoutConfig, model: ModelConfig, batch: BatchConfig, world_size: int) -> None:
    problem = layout_problem(layout, model, batch, world_size)
    if problem is None:
        return

    def distance(other: LayoutConfig) -> float:
        ratios = (other.tensor_size / layout.tensor_size, other.pipe_size / layout.pipe_size)
        return sum(abs(math.log2(ratio)) for ratio in ratios) + (other.zero_optimization != layout.zero_optimization)

    nearest = sorted(working_layouts(layout, model, batch, world_size), key=distance)[:3]
    lines = "".join(
        f"\n  {TENSOR}: {each.tensor_size}, {PIPE}: {each.pipe_size}, ZeRO stage {each.zero_optimization.stage}"
        for each in nearest
    )
    advice = f". The nearest layouts that work on {world_size} rank{'s' * (world_size > 1)}:{lines}" if lines else ""
    raise KeyProblem(f"{problem}{advice}", *problem.keys)


def working_layouts(
    layout: LayoutConfig, model: ModelConfig, batch: BatchConfig, world_size: int
) -> Iterator[LayoutConfig]:
    """Every way to divide `world_size` ranks that this model and batch allow."""
    for tensor in _divisors(world_size):
        for pipe in _divisors(world_size // tensor):
            zero = layout.zero_optimization
            zero = zero.model_copy(update={"stage": min(zero.stage, 1)}) if pipe > 1 else zero
            other = layout.model_copy(update={TENSOR: tensor, PIPE: pipe, "zero_optimization": zero})
            if layout_problem(other, model, batch, world_size) is None:
                yield other


def layout_problem(layout: LayoutConfig, model: ModelConfig, batch: BatchConfig, world_size: int) -> KeyProblem | None:
    tensor, pipe, stage = layout.tensor_size, layout.pipe_size, layout.zero_optimization.stage
    if world_size % (tensor * pipe):
        return KeyProblem(
            f"tensor x pipeline parallelism takes {tensor} x {pipe} ranks, and the job has {world_size}. "
            f"Start a multiple of {tensor * pipe} (on one machine: --nproc {tensor * pipe}; in `plan`: --world-size)",
            TENSOR,
            PIPE,
        )
    try:
        for sublayer in model.sublayers:
            sublayer.config.check_tensor_parallel(tensor)
    except KeyProblem as problem:
        return problem
    if pipe > model.num_layers:
        return KeyProblem(f"{model.num_layers} layers cannot fill {pipe} stages", PIPE, "num_layers")
    if pipe > 1 and stage > 1:
        return KeyProblem(f"DeepSpeed's pipeline engine cannot run with ZeRO stage {stage}", PIPE, "zero_optimization")
    if not batch.is_given:
        return None
    try:
        sizes = batch.sizes(world_size // (tensor * pipe))
        eval_sizes = batch.eval_sizes(sizes)
    except KeyProblem as problem:
        return problem
    if layout.sequence_parallel and any(each.micro * each.seq_length % tensor for each in (sizes, eval_sizes)):
        return KeyProblem(
            f"{tensor} ranks cannot share the tokens of a micro-batch equally", "sequence_parallel", "seq_length"
        )
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
