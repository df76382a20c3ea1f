"""Put into words how the size of a run's steps changes: for the summary, for notices and for `plan`."""

from megatron_lite.config import NeoXArgs
from megatron_lite.training.progress import BatchHistory, Budget, StepSize
from megatron_lite.utils.notices import notice

_SIZES_SHOWN = 5
_MANY_GRAPHS = 8


def describe_sizes(batches: BatchHistory, done: int, last: int) -> str:
    """Those of the steps after `done`, up to `last`."""

    def described(size: StepSize) -> str:
        return f"{size.samples:,} x {size.seq_length:,} tokens from step {size.after + 1:,}"

    sizes = [size for _, size in batches.between(done, max(last, done + 1))]
    if len(sizes) <= _SIZES_SHOWN:
        return ", ".join(map(described, sizes))
    return f"{described(sizes[0])}, {len(sizes) - 2:,} more sizes, {described(sizes[-1])}"


def dropped_tokens(budget: Budget) -> int:
    return sum(steps * size.dropped for steps, size in budget.batches.between(0, budget.steps))


def point_out_schedules(args: NeoXArgs, budget: Budget) -> None:
    if not (args.batch.is_scheduled and budget.steps):
        return
    spans = budget.batches.between(0, budget.steps)
    if dropped := dropped_tokens(budget):
        read = dropped + budget.batches.amount(budget.steps, "tokens")
        last = max(size.after + steps for steps, size in spans if size.dropped)
        notice(
            f"curriculum_learning drops the end of each sample up to step {last:,}: "
            f"{dropped:,} of the {read:,.0f} tokens that the run reads ({dropped / read:.1%}) are never trained on, "
            "and no budget or schedule in tokens counts them"
        )
    point_out_misfits(args, budget)


def point_out_misfits(args: NeoXArgs, budget: Budget) -> None:
    """What is likely a mistake, which `plan` says too."""
    if not (args.batch.is_scheduled and budget.steps):
        return
    if (final := budget.batches.sizes[-1]).after >= budget.steps:
        notice(
            f"the run ends at step {budget.steps:,}, before batch_size_schedule or curriculum_learning reaches "
            f"{final.samples:,} x {final.seq_length:,} tokens at step {final.after + 1:,}"
        )
    spans = budget.batches.between(0, budget.steps)
    if args.kernels.compile and (lengths := len({size.seq_length for _, size in spans})) > _MANY_GRAPHS:
        notice(
            f"compile builds the layers anew for each of the curriculum's {lengths:,} lengths. "
            "A larger difficulty_step makes them fewer"
        )
