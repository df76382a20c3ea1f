"""Translate a run's config into DeepSpeed's.

DeepSpeed shards and exchanges gradients, optimizer state and weights, and runs the pipeline. Loss scaling, the
gradient norm and clipping are switched off in it and done by the trainer, in one way for every layout: DeepSpeed's own
differ from one ZeRO stage to the next, and know nothing of how tensor parallelism splits a parameter.
"""

from typing import Any

import torch

from megatron_lite.config import NeoXArgs, deepspeed_args
from megatron_lite.config.schedule import BatchSizes
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt, trained_count
from megatron_lite.utils.inert_keys import add_inert_keys
from megatron_lite.utils.notices import notice

OVERLAPPED_BUCKETS = 16  # the last bucket of a backward pass is reduced with nothing left to hide it
SMALLEST_BUCKET, LARGEST_BUCKET = 1 << 22, 500_000_000  # elements; smaller ones are bound by latency


def zero_stage(args: NeoXArgs, dtype: torch.dtype, dp_size: int) -> tuple[int, str | None]:
    """The stage that runs, and why if the config asks for another. The result is the same."""
    zero, sharers = args.layout.zero_optimization, dp_size * args.layout.context_size
    if dtype == torch.float32 and sharers == 1 and zero.stage in (1, 2) and not zero.offloads:
        return 0, "one data-parallel rank has nothing to shard"
    if dtype != torch.float32 and zero.stage == 0:
        return 1, "stage 1 keeps the master weights of 16-bit training"
    return zero.stage, None


def obstacle_to_overlap(args: NeoXArgs, dtype: torch.dtype, dp_size: int, device: torch.device) -> str | None:
    """Why `overlap_comm` can have no effect, if so."""
    stage, offloads = zero_stage(args, dtype, dp_size)[0], args.layout.zero_optimization.offloads
    if args.layout.pipe_size > 1:
        return "DeepSpeed's pipeline engine reduces gradients after its last backward pass"
    if dp_size * args.layout.context_size == 1 and not offloads:
        return "there is only one data-parallel rank"
    if device.type == "cpu":
        return "it needs CUDA streams"
    if stage == 0:
        return "it needs ZeRO stage 1, 2 or 3"
    if stage == 1 and dtype == torch.bfloat16 and args.precision.data_types.grad_accum_dtype == "fp32" and not offloads:
        return "at ZeRO stage 1, DeepSpeed reduces bf16 gradients with grad_accum_dtype: fp32 after the backward pass"
    return None


def _bucket_size(args: NeoXArgs, whole: LanguageModel | None, overlaps: bool) -> int:
    """DeepSpeed's default is larger than many models. It is allocated whole, and reduced only when it is full."""
    whole = whole or adapt(LanguageModel(Build(args.model)), args.adaptation)
    experts = sum(
        spec.sharding.numel
        for name, spec in whole.specs.items()
        if spec.is_expert and whole.weights[name].requires_grad
    )
    managed = trained_count(whole) - experts * (args.layout.expert_size > 1)
    own = managed // (args.layout.tensor_size * args.layout.pipe_size)
    return min(max(own // OVERLAPPED_BUCKETS if overlaps else own, SMALLEST_BUCKET), LARGEST_BUCKET)


def _extra_args(args: NeoXArgs, dtype: torch.dtype) -> dict[str, Any]:
    keys = deepspeed_args.passed_on(args.layout.deepspeed_extra_args)
    own_format = {torch.float16: "fp16", torch.bfloat16: "bf16"}.get(dtype, "fp32")
    if (wire_format := keys.get("communication_data_type", "fp32")) != "fp32":
        if args.precision.fp32_allreduce or (own_format == "fp32" and args.precision.format != "fp32"):
            del keys["communication_data_type"]
            reason = "fp32_allreduce is set, or this device trains in fp32"
            add_inert_keys({"deepspeed_extra_args.communication_data_type": reason})
        elif wire_format != own_format:
            notice(f"communication_data_type rounds gradients to {wire_format}, so the result depends on the layout")
    return keys


def engine_config(
    args: NeoXArgs, dtype: torch.dtype, sizes: BatchSizes, device: torch.device, whole: LanguageModel | None = None
) -> dict[str, Any]:
    """`whole` is the undivided model, if the caller has built it already."""
    options, precision = args.layout.zero_optimization, args.precision
    stage, _ = zero_stage(args, dtype, sizes.dp_size)
    if stage > options.stage and sizes.dp_size * args.layout.context_size > 1:
        notice("in 16 bits, ZeRO stage 0 runs as stage 1, which gives the same result in less memory")
    zero = {"stage": stage, **options.tuning}
    if options.offloads:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": options.offload_optimizer.pin_memory}
    if options.offloads_parameters:
        zero["offload_param"] = options.offload_param.model_dump()
    if obstacle_to_overlap(args, dtype, sizes.dp_size, device):
        zero["overlap_comm"] = False
    if device.type == "cpu":  # buckets are allocated whole, and sizes meant for NVLink only waste memory here
        zero["reduce_bucket_size"] = min(options.reduce_bucket_size or 1 << 23, 1 << 23)
    elif options.reduce_bucket_size is None:
        zero["reduce_bucket_size"] = _bucket_size(args, whole, overlaps=zero.get("overlap_comm", stage == 3))

    accumulate_in_fp32 = dtype != torch.float32 and precision.data_types.grad_accum_dtype == "fp32"
    if stage in (1, 2) and not options.offloads and not accumulate_in_fp32:
        zero["compute_grad_norm"] = False
    pure_bf16 = dtype == torch.bfloat16 and precision.pure_bf16
    return _extra_args(args, dtype) | {
        "train_micro_batch_size_per_gpu": sizes.micro,
        "gradient_accumulation_steps": sizes.accumulation,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": dtype == torch.float16, "loss_scale": 1.0},
        "bf16": {
            "enabled": dtype == torch.bfloat16,
            "bf16_master_weights_and_grads": pure_bf16,
            "bf16_optimizer_states": pure_bf16,
        },
        **({"data_types": {"grad_accum_dtype": "fp32"}} if accumulate_in_fp32 else {}),
        **({"communication_data_type": "fp32"} if precision.fp32_allreduce else {}),
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        # These two assume that tensor ranks hold equal activations, which sequence parallelism breaks.
        "pipeline": {"pipe_partitioned": False, "grad_partitioned": False, "activation_checkpoint_interval": 0},
        "timers": {"throughput": {"enabled": False}},  # it would wait for the GPU at every micro-batch
    }
