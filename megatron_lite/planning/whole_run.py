"""Add up the steps of a run whose batch size or sequence length follows a schedule."""

from dataclasses import replace
from typing import Any

import numpy as np

from megatron_lite.monitoring.throughput import flops_per_token
from megatron_lite.planning.timing import TimeModel
from megatron_lite.planning.workload import Workload
from megatron_lite.training.job import budget_of
from megatron_lite.training.optim.ema import point_out_long_half_life
from megatron_lite.training.progress import Budget, StepSize
from megatron_lite.training.state import ReadingOrder
from megatron_lite.training.step_sizes import dropped_tokens, point_out_misfits

_LENGTHS_COSTED = 65  # FLOPs per token are piecewise linear in the length, or nearly, so the others are interpolated


def planned_budget(work: Workload) -> Budget | None:
    """None if the run has no length, or one that depends on the data."""
    args = work.args
    if not args.run.budget_keys or args.run.train_epochs is not None:
        return None
    order = ReadingOrder.from_the_start(args.batch_sizes(work.world_size), args.batch)
    return budget_of(args, None, order.batches)


def describe_totals(work: Workload, budget: Budget) -> dict[str, Any]:
    point_out_misfits(work.args, budget)
    point_out_long_half_life(work.args.optimization, budget)
    costs = _step_flops(work, budget)
    schedule = [
        {"from_step": size.after + 1, "batch_size": size.samples, "seq_length": size.seq_length} for _, size, _ in costs
    ]
    return {
        "steps": budget.steps,
        "tokens": int(budget.batches.amount(budget.steps, "tokens")),
        "dropped_tokens": dropped_tokens(budget),
        "flops": sum(steps * flops for steps, _, flops in costs),
        "step_sizes": schedule if work.args.batch.is_scheduled else None,
    }


def run_seconds(work: Workload, budget: Budget, times: TimeModel) -> float:
    """A step on shorter rows is taken to need time in proportion to its FLOPs."""
    costs, length = _step_flops(work, budget), work.sizes.seq_length
    whole_row = (
        work.args.loss.sequences_per_sample * length * flops_per_token(work.statistics.whole, length, work.layout).model
    )
    seconds = {
        samples: sum(times.step_time(replace(work, sizes=work.sizes.resized(samples, length))))
        for samples in {size.samples for _, size, _ in costs}
    }
    return sum(steps * seconds[size.samples] * flops / (size.samples * whole_row) for steps, size, flops in costs)


def _step_flops(work: Workload, budget: Budget) -> list[tuple[int, StepSize, float]]:
    """The number of steps of each size, that size, and the FLOPs of one such step."""
    spans = budget.batches.between(0, budget.steps)
    lengths = sorted({size.seq_length for _, size in spans})
    costed = sorted({*lengths[:: len(lengths) // _LENGTHS_COSTED + 1], *lengths[-1:]})
    sequences = work.args.loss.sequences_per_sample
    flops = [sequences * flops_per_token(work.statistics.whole, length, work.layout).model for length in costed]
    return [(steps, size, size.tokens * float(np.interp(size.seq_length, costed, flops))) for steps, size in spans]
