"""The model that GPT-NeoX really built from a config, which is not always the one that the config describes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from megatron_lite.config import NeoXArgs
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.config.reader import Setting, parse_settings, read_text
from megatron_lite.config.section import KeyProblem
from megatron_lite.notices import notice

# Only these keys are read, so a run may have used any optimizer, launcher or logger.
_READ = {
    *ModelConfig.model_fields,
    *TokenizerConfig.model_fields,
    *("seq_length", "apply_query_key_layer_scaling", "scaled_upper_triang_masked_softmax_fusion"),
    *("use_mup", "moe_num_experts", "num_experts", "opt_pos_emb_offset", "output_layer_parallelism"),  # to be refused
    *("soft_prompt_tuning", "te_columnparallel", "te_rowparallel", "te_layernorm_mlp", "te_mha"),
}


def read_neox_config(
    files: Sequence[Path], overrides: Mapping[str, Any], vocab_size: int, tensor_size: int, is_pipeline: bool
) -> tuple[NeoXArgs, dict[str, Any]]:
    """The checked config, and the model's keys as they should be written down."""
    settings = {
        canonical_key(key): setting
        for file in files
        for key, setting in parse_settings(read_text(file), str(file))
        if canonical_key(key) in _READ
    }
    settings.pop("use_bias_in_norms", None)  # GPT-NeoX never reads it
    settings["padded_vocab_size"] = Setting(vocab_size, "the embedding's shape")
    settings |= {canonical_key(key): Setting(value, f"--set {key}") for key, value in overrides.items()}
    args = NeoXArgs(settings, {file.name: "" for file in files})

    with args.explaining():
        _refuse_other_functions(args.model, tensor_size)
        fused_softmax = settings.get("scaled_upper_triang_masked_softmax_fusion", Setting(False, "")).value
        if _lost_its_window(args.model, is_pipeline, fused_softmax):
            del settings["sliding_window_width"]
            args = NeoXArgs(settings)
    keys = {key: setting.value for key, setting in settings.items() if key in ModelConfig.model_fields}
    return args, {key: value for key, value in keys.items() if value is not None}


def _refuse_other_functions(config: ModelConfig, tensor_size: int) -> None:
    if tensor_size > 1 and "mamba" in config.attention_config:
        raise KeyProblem(
            f"this Mamba model was saved with model_parallel_size {tensor_size}. GPT-NeoX then gives each rank its own "
            "delta, B and C, which is another function than Mamba, so it cannot be imported",
            "attention_config",
        )
    if tensor_size > 1 and config.use_qk_layernorm and config.norm != "rmsnorm":
        raise KeyProblem(
            f"with model_parallel_size {tensor_size}, GPT-NeoX takes this norm's statistics over each rank's heads, "
            "which no model here does, so it cannot be imported",
            "use_qk_layernorm",
        )
    if config.has_attention and config.gpt_j_residual and not config.use_bias_in_mlp:
        raise KeyProblem(
            "with these two GPT-NeoX discards the attention's output, so the model cannot be imported",
            "gpt_j_residual",
            "use_bias_in_mlp",
        )


def _lost_its_window(config: ModelConfig, is_pipeline: bool, fused_softmax: bool) -> bool:
    if config.sliding_window_width is None or "global" not in config.attention_config:
        return False
    if is_pipeline and not fused_softmax:
        return False
    if "flash" in config.attention_config:
        raise KeyProblem(
            "GPT-NeoX applied the window in this model's flash layers and not in its global ones, "
            "so it cannot be imported",
            "sliding_window_width",
        )
    notice("GPT-NeoX ignored sliding_window_width in this run's global layers, so the imported model has no window")
    return True
