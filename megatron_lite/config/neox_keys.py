"""GPT-NeoX's keys that are not settings here: other spellings, hints, copies of others, unsupported features.

A dotted name is a key inside a block. `older_keys.py` has the keys that became others.
"""

from typing import Any, NamedTuple

ALIASES = {"gas": "gradient_accumulation_steps"}


def _inside(block: str, names: str) -> str:
    return " ".join(f"{block}.{name}" for name in names.split())


_NVME = "nvme_path buffer_count buffer_size max_in_cpu pipeline_read pipeline_write fast_init"

_HINTS_BY_REASON = {
    "fused kernels are chosen automatically": """
        bias_dropout_fusion fused_kernels_build_path layernorm_fusion onnx_safe rmsnorm_fusion rope_fusion
        scaled_masked_softmax_fusion scaled_upper_triang_masked_softmax_fusion use_flashattn_swiglu""",
    "it tunes GPT-NeoX's own engine": """
        activation_checkpointing checkpoint_in_cpu contiguous_checkpointing deepscale deepscale_config
        deepspeed_activation_checkpointing detect_nvlink_pairs dump_state lazy_mpu_init profile_backward
        sparse_gradients synchronize_each_layer zero_allow_untested_optimizer bf16.immediate_grad_update """
    + _inside(
        "zero_optimization",
        "ignore_unused_parameters legacy_stage1 memory_efficient_linear round_robin_gradients "
        "stage3_model_persistence_threshold use_multi_rank_bucket_allreduce",
    ),
    "GPT-NeoX fills it in as it runs": """
        adlr_autoresume_object autotuning_run config_files curriculum_seqlen do_test do_train do_valid
        dynamic_loss_scale git_hash is_pipe_parallel local_rank rank save_iters tensorboard_writer tokenizer
        user_script world_size zero_allgather_bucket_size zero_contiguous_gradients zero_reduce_bucket_size
        zero_reduce_scatter""",
    "GPT-NeoX does not read it either": "num_unique_layers param_sharing_style short_seq_prob",
    "it concerns DeepSpeed's checkpoints, which are not used": "checkpoint "
    + _inside(
        "zero_optimization",
        "elastic_checkpoint load_from_fp32_weights stage3_gather_16bit_weights_on_model_save "
        "stage3_gather_fp16_weights_on_model_save",
    ),
    "random numbers follow from the seed and the step, so there is no state": "no_load_rng no_save_rng",
    "it only moves the division in the gradients' mean": "gradient_predivide_factor prescale_gradients",
    "`requeue` brings a preempted job back": "adlr_autoresume adlr_autoresume_interval",
    "the scaling cancels out": "apply_query_key_layer_scaling",
    "softmax always runs in fp32": "attention_softmax_in_fp32",
    "log-probabilities are always in fp32": "dpo_fp32 kto_fp32",
    "the router always runs in fp32": "moe_lbl_in_fp32",
    "checksums verify every checkpoint": "checkpoint_validation_with_forward_pass",
    "one thread reads the memory-mapped data ahead": "num_workers",
    "the head is always split by vocabulary, which gives the same logits": "output_layer_parallelism",
    "stages are balanced by cost": "pipe_partition_method",
    "muP's base shapes follow from `mup_base_hidden_size`": "base_shapes_file mup_width_scale",
    "rotary tables are rebuilt, never stored": "rotary_save_freqs_buffer",
    "`log_interval` paces the log": "steps_per_print",
    "initial weights are the same on every device": "use_cpu_initialization",
    "a cache is built, under a lock, wherever it is missing": "use_shared_fs",
    "one W&B run gets the metrics of all ranks": "wandb_init_all_ranks",
}

OLDER_EXPERT_KEYS = {
    "expert_interval": "Set `moe_expert_interval` in its place",
    "moe_expert_parallel_size": "Set `expert_parallel_size` in its place",
    "moe_glu": "Set a gated `activation` in its place",
    "moe_loss_coeff": "Set `moe_aux_loss_weight` in its place, which balances each sequence",
    "moe_use_residual": "The nearest is a shared expert, from `moe_shared_ffn_hidden_size`",
    **dict.fromkeys(
        ("moe_eval_capacity_factor", "moe_min_capacity", "moe_token_dropping", "moe_train_capacity_factor"),
        "No token is ever dropped here; remove the key",
    ),
}
"""Hints in a model without experts. In one with experts they are refused, with this advice."""

# The key that switches each of these features on is refused, so its options never apply.
_OPTIONS_BY_FEATURE = {
    "Comet": "comet_experiment comet_experiment_name comet_others comet_project comet_tags comet_workspace",
    "REINFORCE": """
        fp32_reinforce kl_div_beta kl_impl online_dataserver_ips online_dataserver_ports reinforce_leave_one_out
        weight_server_port""",
    "gMLP": "gmlp_attn_dim",
    "the gradient noise scale": "gradient_noise_scale_cpu_offload gradient_noise_scale_n_batches",
    "the experts of GPT-NeoX's older releases": " ".join(
        [*OLDER_EXPERT_KEYS, "create_moe_param_group enable_expert_tensor_parallelism moe_type use_tutel"]
    ),
    "offloading to NVMe": " ".join(
        _inside(f"zero_optimization.offload_{what}", _NVME) for what in ("optimizer", "param")
    ),
    "RWKV": "dim_att ffn_dim",
    "sparse attention": "sparse_attention sparsity_config",
    "T5's relative positions": "rpe_max_distance rpe_num_buckets",
    "Transformer Engine": "te_fp8_amax_compute_algo te_fp8_amax_history_len te_fp8_format te_fp8_margin te_fp8_wgrad",
}

HINTS = {key: reason for reason, keys in _HINTS_BY_REASON.items() for key in keys.split()} | {
    key: f"it concerns only {feature}" for feature, keys in _OPTIONS_BY_FEATURE.items() for key in keys.split()
}
"""Keys that cannot change a result, each with the reason. They are accepted, and listed at start-up."""


class MirroredKey(NamedTuple):
    real: str
    default: Any = None
    """GPT-NeoX's own, which a dumped config has whatever the real key says."""


MIRRORS = {
    "batch_size": MirroredKey("train_micro_batch_size_per_gpu"),
    "clip_grad": MirroredKey("gradient_clipping", 1),
    "hysteresis": MirroredKey("fp16.hysteresis", 2),
    "loss_scale": MirroredKey("fp16.loss_scale"),
    "loss_scale_window": MirroredKey("fp16.loss_scale_window", 1000),
    "lr": MirroredKey("optimizer.params.lr"),
    "min_scale": MirroredKey("fp16.min_loss_scale", 1),
    "optimizer_type": MirroredKey("optimizer.type", "adam"),
    "zero_stage": MirroredKey("zero_optimization.stage"),
}
"""Keys that GPT-NeoX silently replaces by another. They are accepted where the two agree, and at their defaults."""

OTHER_MODEL = "Removing the key gives another model"
OTHER_TRAINING = "Removing the key changes how the model is trained"
SAME_RESULT = "Remove the key, which changes no result"
_DOCUMENTS = "Set `document_masking: true` in its place, which resets both attention and positions at each document"


class Unsupported(NamedTuple):
    feature: str
    advice: str
    """It says what doing without the feature changes."""
    off: Any = False

    def refusal(self, value: Any) -> str | None:
        value = value.lower() if isinstance(value, str) else value
        if value in (self.off, None, "none", {}, []) or (isinstance(value, dict) and value.get("enabled") is False):
            return None
        return f"megatron-lite does not support {self.feature}. {self.advice}"


_TRANSFORMER_ENGINE = Unsupported(
    "Transformer Engine", "Removing the key trains its layers in `precision`, without float8; see `float8_recipe`"
)
ONLINE_LEARNING = Unsupported(
    "online reinforcement learning (REINFORCE)", "train_impl: dpo and kto learn from preferences in files instead"
)

UNSUPPORTED = {
    "amp": Unsupported("Apex AMP", "Set `precision` in its place, which rounds differently"),
    "autotuning": Unsupported("DeepSpeed's autotuner", "Removing the key trains instead; `plan` compares layouts"),
    "compression_training": Unsupported("DeepSpeed's compression", OTHER_MODEL),
    "data_efficiency": Unsupported("DeepSpeed's data sampling and token dropping", OTHER_TRAINING),
    "deepspeed": Unsupported("training without DeepSpeed", SAME_RESULT, True),
    "elasticity": Unsupported("elastic batch sizes", "Set `train_batch_size` in its place, which fixes the batch"),
    "flops_profiler": Unsupported("DeepSpeed's FLOPs profiler", f"{SAME_RESULT}; see `profile`"),
    "fp16_lm_cross_entropy": Unsupported("a loss in 16 bits", "Removing the key computes the same loss in fp32"),
    "fp16.consecutive_hysteresis": Unsupported("this rule for the loss scale", "Removing the key may skip other steps"),
    "fp16.fp16_master_weights_and_grads": Unsupported("fp16 master weights", "Removing the key keeps them in fp32"),
    "log_gradient_noise_scale": Unsupported("the gradient noise scale", SAME_RESULT),
    "num_experts": Unsupported(
        "the experts of GPT-NeoX's older releases", "`moe_num_experts` gives today's, which are another model", 1
    ),
    "opt_pos_emb_offset": Unsupported("OPT's position offset", OTHER_MODEL, 0),
    "precompute_model_name": Unsupported(
        "reference log-probabilities from files",
        "Removing the key computes them from the weights in `load`, which changes nothing if they came from there",
    ),
    "reset_attention_mask": Unsupported("resetting attention alone", _DOCUMENTS),
    "reset_position_ids": Unsupported("resetting positions alone", _DOCUMENTS),
    "save_base_shapes": Unsupported(
        "muP's shapes file", "Set `mup_base_hidden_size` in its place. Without this key the run trains"
    ),
    "scheduler": Unsupported("DeepSpeed's schedulers", "Write the same schedule with `lr_decay_style` and `warmup`"),
    "serve_model_weights": Unsupported("serving weights to a sampler", SAME_RESULT),
    "soft_prompt_tuning": Unsupported("soft prompts", "Removing the key trains all weights instead; see `lora`"),
    "use_bnb_optimizer": Unsupported("bitsandbytes optimizers", "Removing the key keeps the optimizer's state in fp32"),
    "use_comet": Unsupported("Comet", SAME_RESULT),
    "zero_optimization.offload_optimizer.ratio": Unsupported("offloading a part of the optimizer", SAME_RESULT, 1),
    "zero_optimization.zero_hpz_partition_size": Unsupported("ZeRO++", SAME_RESULT, 1),
    **{
        f"zero_optimization.zero_quantized_{what}": Unsupported("ZeRO++", "Removing the key sends them unquantised")
        for what in ("gradients", "weights")
    },
    **dict.fromkeys(
        ("te_columnparallel", "te_fp8_mha", "te_layernorm_mlp", "te_mha", "te_rowparallel"), _TRANSFORMER_ENGINE
    ),
}
"""Features that are refused by name when they are switched on."""

UNSUPPORTED_FAMILIES = {
    "comet_": UNSUPPORTED["use_comet"],
    "rpe_": Unsupported("T5's relative positions", OTHER_MODEL),
    "te_": _TRANSFORMER_ENGINE,
}
"""By prefix, for the keys that forks and other releases add to those features."""


def canonical_key(spelling: str) -> str:
    key = spelling.replace("-", "_")
    return ALIASES.get(key, key)


def unsupported_feature(key: str) -> Unsupported | None:
    families = (feature for prefix, feature in UNSUPPORTED_FAMILIES.items() if key.startswith(prefix))
    return UNSUPPORTED.get(key) or next(families, None)
