"""Describe a run as it starts."""

import re
from collections import Counter, defaultdict
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist

from megatron_lite.checkpoint import Start
from megatron_lite.config import NeoXArgs
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.periods import describe_period
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt, trained_count
from megatron_lite.monitoring import RunFacts
from megatron_lite.monitoring.throughput import flops_per_token
from megatron_lite.plugins.loading import PLUGINS
from megatron_lite.training.engine.deepspeed_config import zero_stage
from megatron_lite.training.engine.engine import Engine
from megatron_lite.training.job import Job, stage_steps
from megatron_lite.training.optim.assignment import Optimizers
from megatron_lite.training.preferences import describe_examples
from megatron_lite.training.run_identity import RunIdentity
from megatron_lite.training.step_sizes import describe_sizes, dropped_tokens


def describe_run(job: Job, engine: Engine, kernels: KernelSelector, start: Start | None, run: RunIdentity) -> RunFacts:
    """Collective, since each pipeline stage has chosen kernels for its own layers."""
    args, sizes, mesh = job.args, job.sizes, engine.mesh
    whole = LanguageModel(Build(args.model))
    adapted = adapt(LanguageModel(Build(args.model)), args.adaptation)
    choices: list[Any] = [None] * mesh.pp.size
    dist.all_gather_object(choices, [str(choice) for choice in kernels.choices], mesh.pp.handle)

    layers = " + ".join(f"{count} {name}" for name, count in Counter(each.name for each in args.model.layers).items())
    device = torch.cuda.get_device_name(engine.device) if engine.device.type == "cuda" else "CPU"
    layout = [
        f"{dist.get_world_size()} x {device}",
        f"tensor {mesh.tp.size}{' with sequence parallelism' * engine.model.tp.sequence_parallel}",
        f"pipeline {mesh.pp.size}",
        *[f"context {mesh.cp.size}"] * (mesh.cp.size > 1),
        f"data {mesh.dp.size}" + f" with expert {mesh.ep.size}" * (mesh.ep.size > 1),
        _describe_zero(args, engine),
        str(engine.dtype).removeprefix("torch."),
        *["activation checkpointing"] * args.layout.checkpoint_activations,
        *["compiled"] * args.kernels.compile,
    ]
    origin = "new weights" if start is None else f"{'the weights of ' * start.weights_only}{start.checkpoint.path}"
    if run.is_new and run.parent and not run.parent.finetune:
        origin += ", as a new run that branches there"
    trained = f"{trained_count(adapted):,} parameters: {args.adaptation.what_is_trained()}"
    active = f" ({whole.active_parameter_count:,} active)" * bool(args.model.expert_counts)
    summary = {
        "model": f"{whole.parameter_count:,} parameters{active}: {layers} layers, width {args.model.hidden_size:,}, "
        f"vocabulary {args.model.vocab_size:,}"
        + f", {args.model.mtp_heads} multi-token prediction head(s)"
        * bool(args.model.mtp_heads),
        **({"trained": trained} if args.adaptation.freezes else {}),
        **({"muP": _describe_mup(args.model)} if args.model.use_mup else {}),
        "optimizer": _describe_optimizers(engine.optimizers, adapted),
        **({"average": _describe_ema(args)} if engine.average else {}),
        "data": job.train.describe()
        + "".join(f"; a new mix at step {step:,}" for step in stage_steps(args, job.state.order)),
        **({"packing": shares} if (shares := job.train.describe_packing()) else {}),
        **describe_examples(args, job.objective, job.train, job.state),
        **({"validation": held_out} if (held_out := _describe_validation(job)) else {}),
        "batch": _describe_batch(job),
        "layout": ", ".join(layout),
        "kernels": ", ".join(dict.fromkeys(choice for stage in choices for choice in stage)),
        **({"plugins": ", ".join(f"{each.source} ({each.checksum[:8]})" for each in PLUGINS)} if PLUGINS else {}),
        "steps": f"{job.state.step:,} of {job.total_steps:,} done, from {origin}",
        "output": args.logging.log_dir + (f", checkpoints in {args.checkpoint.save}" if args.checkpoint.save else ""),
    }
    return RunFacts(
        args=args,
        run_id=run.run_id,
        parent=run.parent,
        is_new=run.is_new,
        own_logs=run.own_logs,
        step=job.state.step,
        total_steps=job.total_steps,
        sizes=sizes,
        dtype=engine.dtype,
        parameters=whole.parameter_count,
        flops_at=cache(partial(flops_per_token, adapted, layout=args.layout)),
        tokens_after=partial(job.budget.batches.amount, unit="tokens"),
        main_metric=job.objective.main_metric,
        dataset=job.corpus.describe(),
        summary=summary,
    )


def _describe_batch(job: Job) -> str:
    sizes, budget = job.sizes, job.budget
    if job.args.loss.examples and not job.args.batch.is_scheduled:
        return (
            f"{sizes.samples:,} examples per step ({sizes.micro} x {sizes.accumulation} accumulated x {sizes.dp_size} "
            f"data parallel), with up to {sizes.seq_length:,} tokens in a sequence"
        )
    if not job.args.batch.is_scheduled:
        return (
            f"{sizes.tokens:,} tokens per step ({sizes.micro} samples x {sizes.accumulation} accumulated x "
            f"{sizes.dp_size} data parallel x {sizes.seq_length:,} tokens)"
        )
    dropped = f", and {count:,} dropped" if (count := dropped_tokens(budget)) else ""
    return (
        f"{describe_sizes(budget.batches, 0, budget.steps)}, in micro-batches of {sizes.micro} x {sizes.dp_size} data "
        f"parallel; {budget.batches.amount(budget.steps, 'tokens'):,.0f} tokens in all{dropped}"
    )


def _describe_mup(model: ModelConfig) -> str:
    if model.width_multiplier == 1:
        return "at the base width"
    width = model.at_base_width().hidden_size
    sizes = dict.fromkeys(each for layer in model.sublayers for each in layer.config.sizes_at(width).items())
    base = ", ".join(f"{key} {size:,}" for key, size in (("hidden_size", width), *sizes))
    return f"{model.width_multiplier:.4g} times as wide as the base model, which differs in: {base}"


def _describe_validation(job: Job) -> str:
    parts = [f"{name}: {data.describe()}" for name, data in job.valid_sets.items()]
    if job.valid is not None:
        each_time = job.args.run.eval_iters * job.sizes.samples
        passes = max(job.valid.passes) * each_time / job.valid.samples
        repeats = f"which repeats {passes:,.1f} times in each" if round(passes, 1) > 1 else "reading on each time"
        amount = f"{each_time:,} examples" if job.args.loss.examples else f"{each_time * job.sizes.seq_length:,} tokens"
        parts.append(f"{amount} from {job.valid.describe_data()}, {repeats}")
    return "; ".join(parts)


def _describe_optimizers(optimizers: Optimizers, whole: LanguageModel) -> str:
    names = defaultdict(list)
    for name, spec in whole.specs.items():
        if whole.weights[name].requires_grad:
            names[optimizers.name_for(spec)].append(name)
    if optimizers.matrix is None:
        return ", ".join(names)

    def listed(own: list[str]) -> str:
        count = sum(whole.specs[name].sharding.numel for name in own)
        short = (re.sub(r"^blocks\.\d+\.", "", name) for name in own)
        return f"{count:,} parameters ({', '.join(dict.fromkeys(short))})"

    return "; ".join(f"{optimizer} for {listed(own)}" for optimizer, own in names.items())


def _describe_ema(args: NeoXArgs) -> str:
    decay, half_life = args.optimization.ema_decay, args.optimization.ema_half_life
    key = f"ema_half_life {describe_period(half_life)}" if half_life else f"ema_decay {decay}"
    return f"a running average of the weights, with {key}"


def _describe_zero(args: NeoXArgs, engine: Engine) -> str:
    options, (stage, reason) = args.layout.zero_optimization, zero_stage(args, engine.dtype, engine.mesh.dp.size)
    return f"ZeRO {stage}{' with offload' * options.offloads}" + (f" (not {options.stage}: {reason})" if reason else "")
