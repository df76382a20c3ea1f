"""What becomes of each key in `deepspeed_extra_args`.

Only keys that are known to leave the trainer's assumptions intact reach DeepSpeed, which ignores a key that it does not
know. A test holds these tables to the keys that the installed DeepSpeed reads.
"""

from collections.abc import Mapping
from typing import Any, Literal

from pydantic import ValidationError

from megatron_lite.config.neox_keys import HINTS, OTHER_TRAINING, SAME_RESULT, UNSUPPORTED, Unsupported
from megatron_lite.config.section import Positive, Section
from megatron_lite.config.spelling import nearest_key


class CommsLogger(Section):
    enabled: bool = False
    verbose: bool = False
    debug: bool = False
    prof_all: bool = True
    prof_ops: tuple[str, ...] = ()


class PassedOn(Section):
    comms_logger: CommsLogger | None = None
    communication_data_type: Literal["fp32", "fp16", "bf16"] | None = None
    disable_python_gc: bool | None = None
    dump_state: bool | None = None
    log_level: Literal["debug", "info", "warning", "error", "critical"] | None = None
    memory_breakdown: bool | None = None
    steps_per_print: Positive | None = None


OWN_KEYS = {
    **{key: key for key in ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")},
    **{key: key for key in ("gradient_clipping", "optimizer", "fp16", "bf16", "data_types", "zero_optimization")},
    "curriculum_learning": "curriculum_learning",
    "bfloat16": "bf16",
}
"""Read as the config's own key. GPT-NeoX itself puts `bf16` here."""

MONITORS = {"csv_monitor": "metrics.jsonl", "tensorboard": "tensorboard_dir", "wandb": "use_wandb"}

_NOT_USED = "that part of DeepSpeed is not used"
NO_EFFECT = {
    **{key: f"DeepSpeed does not see the true loss and learning rate; see {ours}" for key, ours in MONITORS.items()},
    "comet": "DeepSpeed does not see the true loss and learning rate",
    "flops_profiler": "it would miss the fused kernels; see `profile`",
    **dict.fromkeys(("compile", "wall_clock_breakdown"), "the top-level key of that name does this"),
    **{key: HINTS[key] for key in ("gradient_predivide_factor", "prescale_gradients")},
    **dict.fromkeys(("checkpoint", "datastates_ckpt", "nebula"), "DeepSpeed's checkpoints are not used"),
    **dict.fromkeys(("timers", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"), "the trainer sets it"),
    **dict.fromkeys(
        (
            *("activation_checkpointing", "aio", "autotuning", "data_parallel_size", "dataloader_drop_last"),
            *("disable_allgather", "graph_harvesting", "hybrid_engine", "seq_parallel_communication_data_type"),
            *("sparse_attention", "sparse_gradients", "use_data_before_expert_parallelism", "vocabulary_size"),
            "weight_quantization",
        ),
        _NOT_USED,
    ),
}

REFUSED = {
    **{key: UNSUPPORTED[key] for key in ("amp", "compression_training", "data_efficiency", "elasticity", "scheduler")},
    **dict.fromkeys(
        ("eigenvalue", "quantization", "quantize_training"), Unsupported("DeepSpeed's quantisation", OTHER_TRAINING)
    ),
    "deterministic_mode": Unsupported("DeepSpeed's deterministic mode", "Removing the key allows any kernel"),
    "expert_parallel": Unsupported("DeepSpeed's own experts", "Set `expert_parallel_size` in its place"),
    "gradient_allreduce_op": Unsupported(
        "summing the ranks' gradients", "Removing the key averages them, which changes the norm and the clip", "mean"
    ),
    "managed_gradient_accumulation": Unsupported(
        "unmanaged accumulation, which would lose the gradients",
        "Remove the key; gradient_accumulation_steps holds",
        True,
    ),
    "pipeline": Unsupported("DeepSpeed's pipeline options", f"{SAME_RESULT}; see `pipe_parallel_size`"),
    "progressive_layer_drop": Unsupported("layer dropping", OTHER_TRAINING),
    "sequence_parallel_size": Unsupported("Ulysses", f"{SAME_RESULT}; see `sequence_parallel`", 1),
    "tensor_parallel": Unsupported("DeepSpeed's tensor parallelism", f"{SAME_RESULT}; see `model_parallel_size`"),
    "torch_autocast": Unsupported("autocast", "Set `precision` in its place, which rounds differently"),
}


def check(extra: dict[str, Any]) -> dict[str, Any]:
    for key, value in extra.items():
        if key in REFUSED and (refusal := REFUSED[key].refusal(value)):
            raise ValueError(f"'{key}': {refusal}")
    try:
        passed_on(extra)
    except ValidationError as error:
        first = error.errors()[0]
        problem = "DeepSpeed has no such key; remove it" if first["type"] == "extra_forbidden" else first["msg"]
        problem = problem.removeprefix("Value error, ").replace("Input should", "should")
        raise ValueError(f"'{'.'.join(map(str, first['loc']))}': {problem}") from None
    return extra


def passed_on(extra: Mapping[str, Any]) -> dict[str, Any]:
    options = PassedOn(**{key: value for key, value in extra.items() if key in PassedOn.model_fields})
    keys = options.model_dump(mode="json", exclude_none=True, exclude=set(without_effect(extra)))
    if keys.get("dump_state") or keys.get("comms_logger", {}).get("enabled"):
        keys.setdefault("log_level", "info")  # at which DeepSpeed writes them
    return keys


def without_effect(extra: Mapping[str, Any]) -> dict[str, str]:
    """The keys that ask for something and do not get it, each with the reason."""
    known = {*PassedOn.model_fields, *OWN_KEYS, *NO_EFFECT, *REFUSED}
    reasons = {}
    for key, value in extra.items():
        if key not in known:
            nearest = nearest_key(key, known)
            reasons[key] = "DeepSpeed has no such key" + (f"; did you mean '{nearest}'?" if nearest else "")
        elif not value or (isinstance(value, dict) and value.get("enabled") is False):
            continue
        elif key in NO_EFFECT:
            reasons[key] = NO_EFFECT[key]
        elif key == "comms_logger" and not (value.get("enabled") and value.get("verbose")):
            reasons[key] = "it prints only with `enabled` and `verbose`"
    return reasons
