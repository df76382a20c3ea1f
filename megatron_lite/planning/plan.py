"""The plan of a run, as plain data, from the config alone."""

from typing import Any

import torch

from megatron_lite.config import NeoXArgs
from megatron_lite.config.stored import storable_config
from megatron_lite.data import load_tokenizer
from megatron_lite.monitoring.throughput import flops_per_token
from megatron_lite.planning import timing
from megatron_lite.planning.fitting import keys_that_fit
from megatron_lite.planning.hardware import USUAL_GPU, Gpu, find_gpu, own_device
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.search import Candidate, rank_layouts
from megatron_lite.planning.workload import ModelStatistics, Workload
from megatron_lite.training.job import run_length, with_vocabulary
from megatron_lite.utils.errors import ConfigError, UserError
from megatron_lite.utils.notices import notice

ASSUMED_VOCABULARY = 50_304
PLAN_VERSION = 1

_NEEDING_A_BATCH = (
    *("tokens_per_step", "steps", "layout", "peak_memory_bytes", "memory", "fits", "keys_that_fit"),
    *("sent_bytes_per_step", "time"),
)


def make_plan(
    args: NeoXArgs, world_size: int | None = None, gpu_name: str | None = None, memory_gib: float | None = None
) -> dict[str, Any]:
    """For a named GPU or a memory size, with times and a ranking of layouts. Otherwise for this machine's device."""
    world_size = world_size or args.launch.global_num_gpus or args.layout.tensor_size * args.layout.pipe_size
    if memory_gib and not gpu_name:
        notice(f"no --gpu is named, so the speeds are those of the {USUAL_GPU}")
    gpu = find_gpu(gpu_name or USUAL_GPU, memory_gib) if gpu_name or memory_gib else None
    args = _with_some_vocabulary(args)
    statistics = ModelStatistics(args, torch.device("cuda") if gpu else own_device(args.launch.device))

    ranking = None
    if gpu:
        samples = args.batch.train_batch_size or args.batch_sizes(world_size).samples
        ranking = rank_layouts(statistics, samples, world_size, gpu)
    args = _with_a_working_layout(args, world_size, ranking)

    flops = flops_per_token(statistics.whole, statistics.seq_length, args.layout)
    plan = {
        "version": PLAN_VERSION,
        "parameters": statistics.whole.parameter_count,
        "world_size": world_size,
        "device": gpu.name if gpu else statistics.device.type,
        "precision": str(statistics.dtype).removeprefix("torch."),
        "flops_per_token": flops._asdict(),
        "checkpoint_bytes": _checkpoint_bytes(statistics),
        **dict.fromkeys(_NEEDING_A_BATCH),
    }
    if args.batch.is_given:
        plan |= _describe(Workload.of(statistics, args, world_size), world_size, gpu)
    return plan | {
        "usable_memory_bytes": gpu and gpu.usable_bytes,
        "layouts": None if ranking is None else [_describe_candidate(each) for each in ranking],
        "config": storable_config(args.resolved()),
    }


def _describe(work: Workload, world_size: int, gpu: Gpu | None) -> dict[str, Any]:
    run, sizes, memory = work.args.run, work.sizes, peak_memory(work)
    steps = run_length(work.args, sizes, None) if run.budget_keys and run.train_epochs is None else None
    sent = [timing.traffic(work, stage)._asdict() for stage in work.stages]
    fits = gpu and memory.total <= gpu.usable_bytes
    return {
        "tokens_per_step": sizes.tokens,
        "steps": steps,
        "layout": _describe_layout(work),
        "peak_memory_bytes": memory.total,
        "memory": {
            "bytes": memory.kinds,
            "pipeline_stage": memory.stage,
            "moment": memory.moment,
            "offloaded_bytes": memory.offloaded,
        },
        "fits": fits,
        "keys_that_fit": keys_that_fit(work, world_size, gpu.usable_bytes) if gpu and not fits else None,
        "sent_bytes_per_step": {group: int(max(each[group] for each in sent)) for group in sent[0]},
        "time": gpu and _describe_time(work, gpu, steps),
    }


def _describe_layout(work: Workload) -> dict[str, Any]:
    layout = work.layout
    recomputation = (
        "selective" if layout.checkpoint_selectively else "full" if layout.checkpoint_activations else "none"
    )
    return {
        "tensor": layout.tensor_size,
        "pipeline": layout.pipe_size,
        "data": work.sizes.replicas,
        "zero": work.zero["stage"],
        "micro_batch": work.sizes.micro,
        "accumulation": work.sizes.accumulation,
        "recomputation": recomputation,
    }


def _describe_time(work: Workload, gpu: Gpu, steps: int | None) -> dict[str, Any]:
    parts, layout = timing.step_time(work, gpu), work.layout
    seconds, ranks = sum(parts), layout.tensor_size * layout.pipe_size * work.sizes.replicas
    useful = flops_per_token(work.statistics.whole, work.sizes.seq_length, layout).model * work.sizes.tokens
    return {
        "step_seconds": seconds,
        "parts": parts._asdict(),
        "run_seconds": steps and steps * seconds,
        "model_flops_utilization": 100 * useful / (seconds * ranks * timing.peak_flops(work, gpu)),
        "efficiency": timing.efficiency(work),
        "assumptions": timing.assumptions(work, gpu),
    }


def _describe_candidate(candidate: Candidate) -> dict[str, Any]:
    figures = {"peak_memory_bytes": candidate.peak_memory_bytes, "step_seconds": candidate.step_seconds}
    return _describe_layout(candidate.work) | figures | {"keys": candidate.keys}


def _checkpoint_bytes(statistics: ModelStatistics) -> int:
    states = 0 if statistics.args.checkpoint.no_save_optim else statistics.state_count
    specs, weights = statistics.whole.specs, statistics.whole.weights
    return sum(
        round(spec.sharding.numel * (4 if spec.fp32 else statistics.master_bytes) * (1 + states))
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
