"""Refuse a layout that cannot run, before any process starts, and name the nearest ones that can."""

import math
from collections.abc import Iterator
from itertools import product

from megatron_lite.config.layout import LayoutConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.schedule import BatchConfig
from megatron_lite.config.section import KeyProblem

TENSOR, PIPE, EXPERT = "model_parallel_size", "pipe_parallel_size", "expert_parallel_size"
CONTEXT = "context_parallel_size"


def check_layout(layout: LayoutConfig, model: ModelConfig, batch: BatchConfig, world_size: int) -> None:
    problem = layout_problem(layout, model, batch, world_size)
    if problem is None:
        return

    def distance(other: LayoutConfig) -> float:
        sizes = ("tensor_size", "pipe_size", "context_size", "expert_size")
        ratios = (getattr(other, size) / getattr(layout, size) for size in sizes)
        return sum(abs(math.log2(ratio)) for ratio in ratios) + (other.zero_optimization != layout.zero_optimization)

    nearest = sorted(working_layouts(layout, model, batch, world_size), key=distance)[:3]
    lines = "".join(
        f"\n  {TENSOR}: {each.tensor_size}, {PIPE}: {each.pipe_size}, "
        + f"{CONTEXT}: {each.context_size}, " * (max(each.context_size, layout.context_size) > 1)
        + f"{EXPERT}: {each.expert_size}, " * (max(each.expert_size, layout.expert_size) > 1)
        + f"ZeRO stage {each.zero_optimization.stage}"
        for each in nearest
    )
    advice = f". The nearest layouts that work on {world_size} rank{'s' * (world_size > 1)}:{lines}" if lines else ""
    raise KeyProblem(f"{problem}{advice}", *problem.keys)


def working_layouts(
    layout: LayoutConfig, model: ModelConfig, batch: BatchConfig, world_size: int
) -> Iterator[LayoutConfig]:
    """Every way to divide `world_size` ranks that this model and batch allow, by rising context-parallel size."""
    expert_sizes = _divisors(math.gcd(world_size, *model.expert_counts)) if model.expert_counts else [1]
    for context, tensor in ((each, size) for each in _divisors(world_size) for size in _divisors(world_size // each)):
        for pipe, expert in product(_divisors(world_size // (context * tensor)), expert_sizes):
            zero = layout.zero_optimization
            zero = zero.model_copy(update={"stage": min(zero.stage, 1 if pipe > 1 else 2 if expert > 1 else 3)})
            sizes = {TENSOR: tensor, PIPE: pipe, CONTEXT: context, EXPERT: expert}
            other = layout.model_copy(update={**sizes, "zero_optimization": zero})
            if layout_problem(other, model, batch, world_size) is None:
                yield other


def layout_problem(layout: LayoutConfig, model: ModelConfig, batch: BatchConfig, world_size: int) -> KeyProblem | None:
    tensor, pipe, stage = layout.tensor_size, layout.pipe_size, layout.zero_optimization.stage
    context, together = layout.context_size, layout.ranks_per_sample
    if world_size % together:
        kinds, times = (" x context", f" x {context}") if context > 1 else ("", "")
        return KeyProblem(
            f"tensor x pipeline{kinds} parallelism takes {tensor} x {pipe}{times} ranks, and the job has {world_size}. "
            f"Start a multiple of {together} (on one machine: --nproc {together}; in `plan`: --world-size)",
            *(TENSOR, PIPE, *[CONTEXT] * (context > 1)),
        )
    try:
        for sublayer in model.sublayers:
            sublayer.config.check_tensor_parallel(tensor)
    except KeyProblem as problem:
        return problem
    if context > 1 and (refusal := _context_problem(layout, model)):
        return refusal
    if pipe > model.num_layers:
        return KeyProblem(f"{model.num_layers} layers cannot fill {pipe} stages", PIPE, "num_layers")
    if pipe > 1 and stage > 1:
        return KeyProblem(f"DeepSpeed's pipeline engine cannot run with ZeRO stage {stage}", PIPE, "zero_optimization")
    if layout.expert_size > 1 and (refusal := _expert_problem(layout, model, world_size)):
        return refusal
    if not batch.is_given:
        return None
    try:
        sizes = batch.sizes(world_size // together)
        eval_sizes = batch.eval_sizes(sizes)
    except KeyProblem as problem:
        return problem
    for micro, length in ((eval_sizes.micro, sizes.seq_length), *((sizes.micro, each) for each in batch.lengths)):
        if (refusal := length_problem(layout, micro, length)) and length < sizes.seq_length:
            return KeyProblem(
                f"{refusal}, and the curriculum allows a length of {length}", refusal.keys[0], "curriculum_learning"
            )
        if refusal:
            return refusal
    return None


def length_problem(layout: LayoutConfig, micro: int, length: int) -> KeyProblem | None:
    """With micro-batches of `micro` rows of that length."""
    tensor, context = layout.tensor_size, layout.context_size
    if length % context:
        return KeyProblem(f"{context} ranks cannot share a sequence of {length} tokens equally", CONTEXT, "seq_length")
    if layout.sequence_parallel and micro * length // context % tensor:
        return KeyProblem(
            f"{tensor} ranks cannot share the tokens of a micro-batch equally", "sequence_parallel", "seq_length"
        )
    return None


def _context_problem(layout: LayoutConfig, model: ModelConfig) -> KeyProblem | None:
    tensor, context = layout.tensor_size, layout.context_size
    for sublayer in model.sublayers:
        for name, size in sublayer.config.context_parallel_sizes().items():
            if size % (tensor * context):
                ranks = f"{tensor} x {context}" if tensor > 1 else context
                problem = f"{name} is {size}, which {ranks} ranks cannot share equally"
                return KeyProblem(problem, CONTEXT, *[TENSOR] * (tensor > 1))
    return None


def _expert_problem(layout: LayoutConfig, model: ModelConfig, world_size: int) -> KeyProblem | None:
    ranks, fewest = layout.expert_size, layout.fewest_ranks
    if not model.expert_counts:
        return KeyProblem("no layer has experts to divide", EXPERT)
    if count := next((count for count in model.expert_counts if count % ranks), None):
        return KeyProblem(f"{ranks} ranks cannot share {count} experts equally", EXPERT, "moe_num_experts")
    if world_size % fewest:
        return KeyProblem(
            f"it must divide the data-parallel size, which is {world_size * ranks // fewest}. "
            f"Start a multiple of {fewest} ranks (on one machine: --nproc {fewest}; in `plan`: --world-size)",
            EXPERT,
        )
    if layout.zero_optimization.stage == 3:
        return KeyProblem("expert parallelism cannot run with ZeRO stage 3", EXPERT, "zero_optimization")
    return None


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
