"""Model keys that are each valid, yet do not fit together."""

from __future__ import annotations

from typing import TYPE_CHECKING

from megatron_lite.config.blocks import ATTENTION_TYPES
from megatron_lite.config.section import KeyProblem

if TYPE_CHECKING:
    from megatron_lite.config.model import ModelConfig


def check_model(model: ModelConfig) -> None:
    if model.expansion_factor and model.intermediate_size not in (
        None,
        int(model.expansion_factor * model.hidden_size),
    ):
        raise KeyProblem("both set the inner width; keep one", "intermediate_size", "expansion_factor")
    if model.mamba_width < 1:
        raise KeyProblem("this leaves no inner width; raise it", "expansion_factor")
    if model.pos_emb == "sinusoidal" and model.hidden_size % 2:
        raise KeyProblem("sinusoidal positions need an even hidden_size", "pos_emb", "hidden_size")
    if model.rope_scaling and model.pos_emb != "rotary":
        raise KeyProblem("rope_scaling needs pos_emb: rotary", "rope_scaling", "pos_emb")
    if model.has_attention:
        _check_attention(model)
        _check_mlp(model)
    if "mamba2" in model.attention_config and model.mamba_width % (model.mamba2_head_size * model.mamba2_groups):
        raise KeyProblem(
            f"the inner width, {model.mamba_width}, must be a multiple of mamba2_head_size x mamba2_groups",
            "mamba2_head_size",
            "mamba2_groups",
            "hidden_size",
        )


def _check_attention(model: ModelConfig) -> None:
    if model.num_attention_heads is None:
        raise KeyProblem("attention blocks need num_attention_heads; set it", "num_attention_heads")
    if model.head_size is None and model.hidden_size % model.heads:
        raise KeyProblem(
            "the heads must divide hidden_size; change one, or set head_size", "hidden_size", "num_attention_heads"
        )
    if model.heads % model.kv_heads:
        raise KeyProblem("num_kv_heads must divide num_attention_heads", "num_kv_heads", "num_attention_heads")
    if model.rotary_width % 2:
        raise KeyProblem(f"rotation needs an even number of channels, not {model.rotary_width}", "rotary_pct")
    if model.gpt_j_tied and not model.gpt_j_residual:
        raise KeyProblem("gpt_j_tied needs gpt_j_residual: true", "gpt_j_tied", "gpt_j_residual")
    if model.use_qk_layernorm and (model.kv_heads != model.heads or model.qk_norm != "none"):
        raise KeyProblem(
            "use_qk_layernorm fits neither grouped heads nor qk_norm. Use qk_norm alone, which gives another model",
            "use_qk_layernorm",
        )
    if model.norm == "scalenorm" and (model.use_qk_layernorm or model.qk_norm == "full"):
        raise KeyProblem("with scalenorm, only qk_norm: head is defined", "norm", "use_qk_layernorm", "qk_norm")
    if "mla" in model.attention_config:
        clashes = {
            "pos_emb": model.pos_emb != "rotary",
            "rotary_pct": model.rotary_pct != 1,
            "num_kv_heads": model.kv_heads != model.heads,
            "qk_norm": model.qk_norm != "none",
            "use_qk_layernorm": model.use_qk_layernorm,
        }
        if keys := [key for key, clash in clashes.items() if clash]:
            raise KeyProblem("mla blocks need pos_emb: rotary, and no rotary_pct, grouped heads or QK norm", *keys)


def _check_mlp(model: ModelConfig) -> None:
    size_key = "expansion_factor" if model.expansion_factor else "intermediate_size"
    if model.ffn_hidden_size:
        disagrees = getattr(model, size_key) and model.ffn_hidden_size != model.neox_mlp_widths()[1]
        if disagrees and ATTENTION_TYPES.issuperset(model.attention_config):
            raise KeyProblem("both set the MLP's width; keep one", "ffn_hidden_size", size_key)
        if model.ffn_hidden_size % model.mlp_multiple_of:
            raise KeyProblem("ffn_hidden_size is never rounded; remove mlp_multiple_of", "mlp_multiple_of")
        return
    first, second = model.neox_mlp_widths()
    if first != second or second == 0:
        share = ", of which a gated MLP gets about a third" if model.is_gated else ""
        raise KeyProblem(
            f"the inner size is {model.inner_size(4)}{share}, and GPT-NeoX's two roundings of that disagree "
            f"({first} and {second}). Give the true hidden width as ffn_hidden_size instead",
            size_key,
            "activation",
        )
