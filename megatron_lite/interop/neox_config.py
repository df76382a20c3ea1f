"""The model that GPT-NeoX really built from a config, which is not always the one that the config describes."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.config import NeoXArgs
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.config.merging import merge_files
from megatron_lite.config.model import ModelConfig
from megatron_lite.config.neox_keys import canonical_key
from megatron_lite.config.older_keys import in_current_spelling
from megatron_lite.config.reader import Setting
from megatron_lite.config.section import KeyProblem
from megatron_lite.interop.layers import attention_of
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notice

# Only these keys are read, so a run may have used any optimizer, launcher or logger.
_READ = {
    *ModelConfig.with_layer_keys().model_fields,
    *TokenizerConfig.model_fields,
    *("seq_length", "apply_query_key_layer_scaling", "scaled_upper_triang_masked_softmax_fusion"),
    *("mlp_type", "attention_type", "rmsnorm_fusion"),
    *("num_experts", "opt_pos_emb_offset"),  # to be refused
    *("soft_prompt_tuning", "te_columnparallel", "te_rowparallel", "te_layernorm_mlp", "te_mha"),
}
_PLACEMENT = "rms_norm_epsilon_placement"


class Evidence(NamedTuple):
    """What the tensors show."""

    vocab_size: int
    tensor_size: int
    is_pipeline: bool
    has_old_names: bool
    is_llama_mlp: bool
    """`w1`, `w3` and `w2`, as `mlp_type: llama` had them."""
    mlp_width: int | None


class NeoXModel(NamedTuple):
    args: NeoXArgs
    keys: dict[str, Any]
    """The model's keys as they should be written down."""
    is_old: bool
    """Whether it is known to be from before September 2024, when `mlp_type` went and the MLP's tensors were renamed."""


def read_neox_config(files: Sequence[Path], overrides: Mapping[str, Any], evidence: Evidence) -> NeoXModel:
    settings = {
        key: setting
        for file in files
        for key, setting in merge_files([file])[0].items()
        if key in _READ and setting.value is not None
    }
    norm_bias = settings.pop("use_bias_in_norms", None)  # GPT-NeoX never reads it
    settings["padded_vocab_size"] = Setting(evidence.vocab_size, "the embedding's shape")
    given = {canonical_key(key): Setting(value, f"--set {key}") for key, value in overrides.items()}
    is_old = evidence.has_old_names or "mlp_type" in settings
    settings = _with_old_mlp(settings, evidence) | given
    if (mup := settings.get("use_mup")) and mup.value:
        raise ConfigError(
            f"use_mup ({mup.origin}): GPT-NeoX's muP scales the logits by a shapes file that is not in the checkpoint, "
            "so its models cannot be imported"
        )
    args = NeoXArgs(settings, {file.name: "" for file in files})
    config = args.model
    keys = {key: setting.value for key, setting in in_current_spelling(settings).items()}

    with args.explaining():
        _refuse_other_functions(config, evidence.tensor_size)
        if (
            "attention_type" in settings
            and (attention := attention_of(config))
            and attention.kv_heads < attention.heads
        ):
            raise KeyProblem(
                "the branch of GPT-NeoX that had this key stored grouped heads in a layout that is not read here. "
                "Convert the checkpoint to transformers with that branch, and import the result",
                "attention_type",
            )
        if _lost_its_window(config, evidence.is_pipeline, keys.get("scaled_upper_triang_masked_softmax_fusion", False)):
            keys["sliding_window_width"] = None
    if (
        config.norm == "rmsnorm" and not args.is_set(_PLACEMENT) and not keys.get("rmsnorm_fusion")
    ):  # that is Apex's norm
        keys[_PLACEMENT] = _epsilon_placement(is_old)
    if norm_bias and norm_bias.value is False and config.norm == "layernorm" and config.use_bias_in_norms:
        notice(
            "GPT-NeoX ignored use_bias_in_norms: false, so the model has those biases. "
            "To train on with its config, add --set use_bias_in_norms=true"
        )
    keys = {key: value for key, value in keys.items() if key in type(config).model_fields}
    return NeoXModel(args.with_keys(**keys), {key: value for key, value in keys.items() if value is not None}, is_old)


def _with_old_mlp(settings: dict[str, Setting], evidence: Evidence) -> dict[str, Setting]:
    """The width of a gated MLP followed other rules in each release and fork, so it is taken from the tensors."""
    is_geglu = "activation" in settings and settings["activation"].value == "geglu"
    if not (evidence.is_llama_mlp or (evidence.has_old_names and is_geglu)):
        return settings
    kept = {key: setting for key, setting in settings.items() if key != "mlp_multiple_of"}
    if evidence.is_llama_mlp:
        kept.setdefault("mlp_type", Setting("llama", "the tensors' names"))
    return kept | {"ffn_hidden_size": Setting(evidence.mlp_width, "the MLP's shape")}


def _epsilon_placement(is_old: bool) -> str:
    if is_old:
        notice(
            f"this checkpoint is from before September 2024, so it gets the RMSNorm of that time, {_PLACEMENT}: "
            f"outside. For weights that were only converted to GPT-NeoX's layout, add --set {_PLACEMENT}=inside"
        )
        return "outside"
    notice(
        "the checkpoint does not show its age, so it gets today's RMSNorm. If GPT-NeoX from before May 2025 trained "
        f"it, that is another function: import it with --set {_PLACEMENT}=outside"
    )
    return "inside"


def _refuse_other_functions(config: ModelConfig, tensor_size: int) -> None:
    attention = attention_of(config)
    if config.expert_counts:
        raise KeyProblem("a GPT-NeoX checkpoint with experts cannot be imported", "moe_num_experts")
    if tensor_size > 1 and "mamba" in config.attention_config:
        raise KeyProblem(
            f"this Mamba model was saved with model_parallel_size {tensor_size}. GPT-NeoX then gives each rank its own "
            "delta, B and C, which is another function than Mamba, so it cannot be imported",
            "attention_config",
        )
    if tensor_size > 1 and attention and attention.use_qk_layernorm and config.norm != "rmsnorm":
        raise KeyProblem(
            f"with model_parallel_size {tensor_size}, GPT-NeoX takes this norm's statistics over each rank's heads, "
            "which no model here does, so it cannot be imported",
            "use_qk_layernorm",
        )
    if attention and config.gpt_j_residual and not config.function().get("use_bias_in_mlp", True):
        raise KeyProblem(
            "with these two GPT-NeoX discards the attention's output, so the model cannot be imported",
            "gpt_j_residual",
            "use_bias_in_mlp",
        )


def _lost_its_window(config: ModelConfig, is_pipeline: bool, fused_softmax: bool) -> bool:
    if config.function().get("sliding_window_width") is None or "global" not in config.attention_config:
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
