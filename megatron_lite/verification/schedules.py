"""Take a few steps through the sizes that `batch_size_schedule` and `curriculum_learning` spread over a whole run."""

from typing import Any

from megatron_lite.config import NeoXArgs
from megatron_lite.config.schedule import BatchSizes

_STEPS = 96  # fp16 may skip dozens of steps before its first update


def cycling_keys(args: NeoXArgs, sizes: BatchSizes, length_unit: int) -> dict[str, Any]:
    """Schedules that go round the first, the middle and the last of the config's sizes, as far as `sizes` allows."""
    keys: dict[str, Any] = {}
    if entries := args.batch.batch_size_schedule:
        own = args.batch.sizes(sizes.dp_size)
        batches = [own.samples] * (not args.batch.is_scheduled_throughout) + [samples for _, samples in entries]
        counts = _cycle([each // (own.micro * own.dp_size) for each in batches], sizes.accumulation, 1)
        keys["batch_size_schedule"] = [
            [step, count * sizes.micro * sizes.dp_size] for step, count in enumerate(counts, 1)
        ]
    if curriculum := args.batch.curriculum_learning:
        lengths = _cycle(sorted(curriculum.lengths(args.batch.lengths[0])), sizes.seq_length, length_unit)
        keys["curriculum_learning"] = {
            "min_difficulty": min(lengths),
            "max_difficulty": max(lengths) + 1,  # which would end the curriculum
            "schedule_type": "fixed_discrete",
            "schedule_config": {"difficulty": lengths, "max_step": list(range(1, _STEPS))},
        }
    return keys


def samples_of_step(args: NeoXArgs, sizes: BatchSizes, step: int) -> tuple[int, BatchSizes]:
    """The step's first sample and its sizes, read off those keys without the trainer's help."""
    batches = [samples for _, samples in args.batch.batch_size_schedule] or [sizes.samples]
    curriculum = args.batch.curriculum_learning
    lengths = curriculum.schedule_config.difficulty if curriculum else [sizes.seq_length]
    *before, samples = (batches[min(index, len(batches) - 1)] for index in range(step))
    return sum(before), sizes.resized(samples, lengths[min(step, len(lengths)) - 1])


def _cycle(values: list[int], most: int, unit: int) -> list[int]:
    chosen = [min(most, values[index]) for index in (0, len(values) // 2, -1)]
    if min(chosen) == most and min(values) < max(values):  # the run was shrunk below all of them
        chosen[0] = most // 2 // unit * unit or most
    return [chosen[index % len(chosen)] for index in range(_STEPS)]
