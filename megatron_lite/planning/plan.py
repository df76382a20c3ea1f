"""The plan of a run, as plain data, from the config and at most the first row of each dataset."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.config.stored import storable_config
from megatron_lite.data import load_tokenizer
from megatron_lite.model.parameters import ParameterSpec
from megatron_lite.monitoring.throughput import flops_per_token
from megatron_lite.planning.calibration import scaled_to_logs, scaled_to_rate
from megatron_lite.planning.fitting import keys_that_fit, memory_savings
from megatron_lite.planning.hardware import CPU, USUAL_GPU, Gpu, find_gpu, own_device
from megatron_lite.planning.matching import Quantity, matches, size_of
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.search import Candidate, rank_layouts
from megatron_lite.planning.timing import TimeModel, traffic
from megatron_lite.planning.tracing import UntraceableLayer
from megatron_lite.planning.whole_run import describe_totals, planned_budget, run_seconds
from megatron_lite.planning.workload import ModelStatistics, Workload
from megatron_lite.training.conversations import with_expected_masking
from megatron_lite.training.job import with_vocabulary
from megatron_lite.training.preferences import with_packed_examples
from megatron_lite.training.progress import Budget
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.notices import notice

ASSUMED_VOCABULARY = 50_304
PLAN_VERSION = 1

_NEEDING_A_BATCH = (
    *("tokens_per_step", "steps", "layout", "peak_memory_bytes", "memory", "fits", "keys_that_fit"),
    *("memory_savings", "sent_bytes_per_step", "time", "tokens", "dropped_tokens", "flops", "step_sizes"),
)


def make_plan(
    args: NeoXArgs,
    world_size: int | None = None,
    gpu_name: str | None = None,
    memory_gib: float | None = None,
    *,
    measured: float | Path | None = None,
    match: Mapping[Quantity, float | NeoXArgs] | None = None,
) -> dict[str, Any]:
    """For a named GPU or a memory size, with times and a ranking of layouts. Otherwise for this machine's device.

    `measured` is this config's tokens per second on each rank, or the `log_dir` of any earlier run.
    `match` has the sizes, or the other models, for which to suggest a width and a depth.
    """
    world_size = world_size or args.launch.global_num_gpus or args.layout.fewest_ranks
    args = with_expected_masking(with_packed_examples(_with_some_vocabulary(args)))
    times = None
    with _unless_untraceable():
        times = _time_model(args, gpu_name, memory_gib, measured)
    gpu = times.gpu if times and times.gpu is not CPU else None
    device = torch.device("cuda" if gpu else "cpu") if times else own_device(args.launch.device)
    statistics, ranking = ModelStatistics(args, device), None
    with _unless_untraceable():
        if times and isinstance(measured, float | int):
            args.check_layout(world_size)
            times = scaled_to_rate(times, Workload.of(statistics, args, world_size), measured)
        if times and gpu:
            samples = args.batch.global_batch or args.batch_sizes(world_size).samples
            ranking = rank_layouts(statistics, samples, world_size, times)
    args = _with_a_working_layout(args, world_size, ranking)

    flops = flops_per_token(statistics.whole, statistics.seq_length, args.layout)
    plan = {
        "version": PLAN_VERSION,
        "parameters": statistics.whole.parameter_count,
        "active_parameters": statistics.whole.active_parameter_count,
        "layers": dict(Counter(layer.name for layer in args.model.layers)),
        "world_size": world_size,
        "device": gpu.name if gpu else device.type,
        "precision": str(statistics.dtype).removeprefix("torch."),
        "flops_per_token": flops._asdict(),
        "checkpoint_bytes": _checkpoint_bytes(statistics),
        **dict.fromkeys(_NEEDING_A_BATCH),
    }
    if args.batch.is_given:
        work = Workload.of(statistics, args, world_size)
        plan |= {"tokens_per_step": work.sizes.tokens, "layout": _describe_layout(work)}
        if budget := planned_budget(work):
            plan |= describe_totals(work, budget)
        with _unless_untraceable():
            plan |= _describe_costs(work, budget, gpu, times)
    targets = {
        quantity: size_of(_with_some_vocabulary(target))[quantity] if isinstance(target, NeoXArgs) else target
        for quantity, target in (match or {}).items()
    }
    return plan | {
        "usable_memory_bytes": gpu and gpu.usable_bytes,
        "layouts": None if ranking is None else [_describe_candidate(each) for each in ranking],
        "matches": [each for quantity, target in targets.items() for each in matches(args, quantity, target)],
        "config": storable_config(args.resolved()),
    }


def _time_model(
    args: NeoXArgs, gpu_name: str | None, memory_gib: float | None, measured: float | Path | None
) -> TimeModel | None:
    if isinstance(measured, Path):
        times = scaled_to_logs(measured)
        if times.gpu is CPU and (gpu_name or memory_gib):
            raise UserError(
                f"--measured {measured}: that run was on a CPU, which says nothing of a GPU's speed. "
                "Leave out --gpu and --memory, or give the logs of a run on a GPU."
            )
        gpu = find_gpu(gpu_name) if gpu_name else times.gpu
        return replace(times, gpu=replace(gpu, memory_gib=memory_gib) if memory_gib else gpu)
    if gpu_name is None and memory_gib is None:
        if measured is None:
            return None
        if own_device(args.launch.device).type == "cpu":
            return TimeModel(CPU)
    if gpu_name is None:
        notice(f"no --gpu is named, so the plan is for the {USUAL_GPU}")
    return TimeModel(find_gpu(gpu_name or USUAL_GPU, memory_gib))


@contextmanager
def _unless_untraceable() -> Iterator[None]:
    try:
        yield
    except UntraceableLayer as error:
        notice(f"memory and time cannot be planned: {error}")


def _describe_costs(work: Workload, budget: Budget | None, gpu: Gpu | None, times: TimeModel | None) -> dict[str, Any]:
    memory, sent = peak_memory(work), [traffic(work, stage)._asdict() for stage in work.stages]
    fits = gpu and memory.total <= gpu.usable_bytes
    return {
        "peak_memory_bytes": memory.total,
        "memory": {
            "bytes": memory.kinds,
            "pipeline_stage": memory.stage,
            "moment": memory.moment,
            "offloaded_bytes": memory.offloaded,
        },
        "fits": fits,
        "keys_that_fit": keys_that_fit(work, gpu.usable_bytes) if gpu and not fits else None,
        "memory_savings": [
            {"keys": keys, "peak_memory_bytes": peak, "step_seconds": times and sum(times.step_time(changed))}
            for keys, changed, peak in memory_savings(work)
        ],
        "sent_bytes_per_step": {group: int(max(each[group] for each in sent)) for group in sent[0]},
        "time": times and _describe_time(work, times, budget),
    }


def _describe_layout(work: Workload) -> dict[str, Any]:
    layout = work.layout
    mode = "selective" if layout.checkpoint_selectively else "full" if layout.checkpoint_activations else "none"
    return {
        "tensor": layout.tensor_size,
        "pipeline": layout.pipe_size,
        "context": layout.context_size,
        "data": work.sizes.dp_size,
        "expert": layout.expert_size,
        "zero": work.zero["stage"],
        "micro_batch": work.sizes.micro,
        "accumulation": work.sizes.accumulation,
        "recomputation": mode,
    }


def _describe_time(work: Workload, times: TimeModel, budget: Budget | None) -> dict[str, Any]:
    parts = times.step_time(work)
    seconds, tokens = sum(parts), work.step_tokens / work.world_size
    flops = flops_per_token(work.statistics.whole, work.sizes.seq_length, work.layout)
    has_peak = times.gpu is not CPU or work.args.logging.peak_theoretical_tflops
    tokens_at_peak = tokens / times.peak_flops(work)
    return {
        "step_seconds": seconds,
        "parts": parts._asdict(),
        "compute_seconds": times.compute_seconds(work, times.slowest_stage(work)),
        "tokens_per_sec_per_gpu": tokens / seconds,
        "run_seconds": budget and run_seconds(work, budget, times),
        "model_flops_utilization": 100 * flops.model * tokens_at_peak / seconds if has_peak else None,
        "efficiency": flops.hardware * tokens_at_peak / parts.compute if has_peak else None,
        "is_calibrated": times.measurement is not None,
        "assumptions": times.assumptions(work),
    }


def _describe_candidate(candidate: Candidate) -> dict[str, Any]:
    figures = {"peak_memory_bytes": candidate.peak_memory_bytes, "step_seconds": candidate.step_seconds}
    return _describe_layout(candidate.work) | figures | {"keys": candidate.keys}


def _checkpoint_bytes(statistics: ModelStatistics) -> int:
    states = 0 if statistics.args.checkpoint.no_save_optim else statistics.state_bytes
    specs, weights = statistics.whole.specs, statistics.whole.weights

    def trained_bytes(spec: ParameterSpec) -> float:
        widening = 4 / statistics.master_bytes if spec.fp32 else 1
        return widening * (statistics.master_bytes + states) + statistics.ema_bytes

    return sum(
        round(spec.sharding.numel * trained_bytes(spec))
        if weights[name].requires_grad
        else spec.sharding.numel * statistics.dtype.itemsize
        for name, spec in specs.items()
    )


def _with_a_working_layout(args: NeoXArgs, world_size: int, ranking: list[Candidate] | None) -> NeoXArgs:
    try:
        args.check_layout(world_size)
    except ConfigError:
        if not ranking:
            raise
        notice(
            f"the config's own layout cannot run on {world_size:,} ranks, so this is the plan of the fastest that can"
        )
        return ranking[0].work.args
    return args


def _with_some_vocabulary(args: NeoXArgs) -> NeoXArgs:
    if args.model.padded_vocab_size is not None:
        return args
    try:
        return with_vocabulary(args, load_tokenizer(args.tokenizer))
    except UserError:
        notice(f"no tokenizer can be read and padded_vocab_size is not set, so {ASSUMED_VOCABULARY:,} is assumed")
        return args.with_keys(padded_vocab_size=ASSUMED_VOCABULARY)
