"""GPT-NeoX's keys that are not settings here: other spellings, hints, copies of others, unsupported features."""

from typing import Any

ALIASES = {"gas": "gradient_accumulation_steps"}

_KERNELS = "fused kernels are chosen automatically"
_STATELESS = "random numbers follow from the seed and the step, so there is no state"
_ENGINE = "it tunes GPT-NeoX's own engine"

HINTS = {
    "apply_query_key_layer_scaling": "the scaling cancels out",
    "attention_softmax_in_fp32": "softmax always runs in fp32",
    "bias_dropout_fusion": _KERNELS,
    "checkpoint_in_cpu": _ENGINE,
    "checkpoint_validation_with_forward_pass": "checksums verify every checkpoint",
    "contiguous_checkpointing": _ENGINE,
    "create_moe_param_group": "there are no experts",
    "deepspeed_activation_checkpointing": _ENGINE,
    "detect_nvlink_pairs": _ENGINE,
    "dump_state": _ENGINE,
    "expert_interval": "there are no experts",
    "layernorm_fusion": _KERNELS,
    "lazy_mpu_init": _ENGINE,
    "no_load_rng": _STATELESS,
    "no_save_rng": _STATELESS,
    "num_workers": "one thread reads the memory-mapped data ahead",
    "pipe_partition_method": "stages are balanced by cost",
    "profile_backward": _ENGINE,
    "rmsnorm_fusion": _KERNELS,
    "rope_fusion": _KERNELS,
    "rotary_save_freqs_buffer": "rotary tables are rebuilt, never stored",
    "scaled_masked_softmax_fusion": _KERNELS,
    "scaled_upper_triang_masked_softmax_fusion": _KERNELS,
    "short_seq_prob": "GPT-NeoX does not read it either",
    "steps_per_print": "`log_interval` paces the log",
    "synchronize_each_layer": _ENGINE,
    "use_cpu_initialization": "initial weights are the same on every device",
    "use_shared_fs": "a cache is built, under a lock, wherever it is missing",
    "zero_allow_untested_optimizer": _ENGINE,
}
"""Keys that cannot change a result, each with the reason. They are accepted, and listed at start-up."""

MIRRORS = {
    "batch_size": "train_micro_batch_size_per_gpu",
    "clip_grad": "gradient_clipping",
    "hysteresis": "fp16.hysteresis",
    "loss_scale": "fp16.loss_scale",
    "loss_scale_window": "fp16.loss_scale_window",
    "lr": "optimizer.params.lr",
    "min_scale": "fp16.min_loss_scale",
    "optimizer_type": "optimizer.type",
    "zero_allgather_bucket_size": "zero_optimization.allgather_bucket_size",
    "zero_contiguous_gradients": "zero_optimization.contiguous_gradients",
    "zero_reduce_bucket_size": "zero_optimization.reduce_bucket_size",
    "zero_reduce_scatter": "zero_optimization.reduce_scatter",
    "zero_stage": "zero_optimization.stage",
}
"""Keys that GPT-NeoX silently replaces by another. They are accepted only where the two agree."""

UNSUPPORTED: dict[str, tuple[str, Any]] = {
    "amp": ("Apex AMP", None),
    "autotuning": ("DeepSpeed's autotuner", None),
    "curriculum_learning": ("curriculum learning", None),
    "decay_lr_to": ("a floor given as a fraction (set `min_lr`)", None),
    "deepspeed": ("training without DeepSpeed", True),
    "flops_profiler": ("DeepSpeed's FLOPs profiler", None),
    "fp16_lm_cross_entropy": ("a loss in 16 bits", False),
    "gmlp_attn_dim": ("gMLP", 64),
    "gradient_predivide_factor": ("scaling gradients before they are summed", 1),
    "log_gradient_noise_scale": ("the gradient noise scale", False),
    "moe_num_experts": ("mixtures of experts", 1),
    "num_experts": ("mixtures of experts", 1),
    "num_unique_layers": ("shared layers", None),
    "opt_pos_emb_offset": ("OPT's position offset", 0),
    "output_layer_parallelism": ("a head split by rows", "column"),
    "param_sharing_style": ("shared layers", "grouped"),
    "prescale_gradients": ("scaling gradients before they are summed", False),
    "scheduler": ("DeepSpeed's schedulers (set `lr_decay_style`)", None),
    "soft_prompt_tuning": ("soft prompts", None),
    "sparse_gradients": ("sparse gradients", False),
    "sparsity_config": ("sparse attention", None),
    "train_impl": ("DPO, KTO and reward models", "normal"),
    "use_bnb_optimizer": ("bitsandbytes optimizers", False),
    "use_comet": ("Comet", False),
    "use_mup": ("muP", False),
    "wandb_init_all_ranks": ("a W&B run for each rank", False),
}
"""Features that are refused by name, each with the one value that leaves it off."""

UNSUPPORTED_FAMILIES = {
    "comet_": "Comet",
    "dpo_": "DPO",
    "kto_": "KTO",
    "moe_": "mixtures of experts",
    "mup_": "muP",
    "rpe_": "T5's relative positions",
    "te_": "Transformer Engine",
}


def canonical_key(spelling: str) -> str:
    key = spelling.replace("-", "_")
    return ALIASES.get(key, key)


def unsupported_feature(key: str) -> tuple[str, Any] | None:
    """The feature that a key belongs to and the value that leaves it off, if it is not supported."""
    families = ((feature, False) for prefix, feature in UNSUPPORTED_FAMILIES.items() if key.startswith(prefix))
    return UNSUPPORTED.get(key) or next(families, None)
