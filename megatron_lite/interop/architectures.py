"""transformers' architectures in our terms: for each, one table of tensors and one of settings."""

from collections.abc import Mapping
from dataclasses import dataclass

from megatron_lite.config.model import ModelConfig
from megatron_lite.interop.layers import Inexpressible, uniform_keys
from megatron_lite.interop.names import ALWAYS_ZERO, Stored, Table
from megatron_lite.interop.settings import (
    ActivationSetting,
    Fixed,
    Heads,
    Keys,
    Mixer,
    RmsEpsilon,
    RotarySetting,
    Rule,
    Same,
    Tying,
    Window,
)


@dataclass(frozen=True)
class Architecture:
    model_type: str
    class_name: str
    mixer: str
    tensors: Table
    rules: tuple[Rule, ...]

    def our_keys(self, theirs: Keys) -> Keys:
        keys: Keys = {"attention_config": [[[self.mixer], "all"]]}
        return {key: value for rule in self.rules for key, value in rule.to_ours(theirs).items()} | keys

    def their_keys(self, config: ModelConfig) -> Keys:
        keys = {"model_type": self.model_type, "architectures": [self.class_name]}
        ours = uniform_keys(config)
        return keys | {key: value for rule in self.rules for key, value in rule.to_theirs(ours).items()}


_SIZES = (
    Same("num_layers", "num_hidden_layers"),
    Same("hidden_size", "hidden_size"),
    Same("padded_vocab_size", "vocab_size"),
    Tying(),
)
_TRANSFORMER = (
    *_SIZES,
    Same("max_position_embeddings", "max_position_embeddings"),
    Same("ffn_hidden_size", "intermediate_size", "mlp_width"),
    Same("attention_dropout", "attention_dropout"),
    Fixed(pos_emb="rotary", rotary_pairing="halves", use_qk_layernorm=False, qk_norm="none", gpt_j_tied=False),
)
_LLAMA = (
    *_TRANSFORMER,
    Fixed(norm="rmsnorm", gpt_j_residual=False),
    RmsEpsilon("rms_norm_eps"),
    Heads(free=True),
    RotarySetting(partial=False),
    ActivationSetting(
        silu="swiglu", swish="swiglu", gelu="geglu", gelu_python="geglu", relu="reglu", sigmoid="glu", linear="bilinear"
    ),
)
_MAMBA = (
    *_SIZES,
    Fixed(norm="rmsnorm"),
    RmsEpsilon("layer_norm_epsilon"),
    Same("mamba_conv_width", "conv_kernel"),
    Same("mamba_use_bias_in_conv", "use_conv_bias"),
    Same("mamba_use_bias_in_linears", "use_bias"),
)

_GPT_NEOX_TENSORS: Table = {
    "embedding.weight": "gpt_neox.embed_in.weight",
    "blocks.#.attention_norm": "gpt_neox.layers.#.input_layernorm",
    "blocks.#.attention.qkv": Stored(("gpt_neox.layers.#.attention.query_key_value",), "by_head"),
    "blocks.#.attention.out": "gpt_neox.layers.#.attention.dense",
    "blocks.#.mlp_norm": "gpt_neox.layers.#.post_attention_layernorm",
    "blocks.#.mlp.up": "gpt_neox.layers.#.mlp.dense_h_to_4h",
    "blocks.#.mlp.down": "gpt_neox.layers.#.mlp.dense_4h_to_h",
    "head.norm": "gpt_neox.final_layer_norm",
    "head.weight": "embed_out.weight",
}
_LLAMA_TENSORS: Table = {
    "embedding.weight": "model.embed_tokens.weight",
    "blocks.#.attention_norm": "model.layers.#.input_layernorm",
    "blocks.#.attention.qkv": Stored(tuple(f"model.layers.#.self_attn.{part}_proj" for part in "qkv")),
    "blocks.#.attention.out": "model.layers.#.self_attn.o_proj",
    "blocks.#.mlp_norm": "model.layers.#.post_attention_layernorm",
    "blocks.#.mlp.up": Stored(("model.layers.#.mlp.up_proj", "model.layers.#.mlp.gate_proj")),
    "blocks.#.mlp.down": "model.layers.#.mlp.down_proj",
    "head.norm": "model.norm",
    "head.weight": "lm_head.weight",
}
_MAMBA_TENSORS: Table = {
    "embedding.weight": "backbone.embeddings.weight",
    "blocks.#.norm": "backbone.layers.#.norm",
    "blocks.#.mixer": "backbone.layers.#.mixer",
    "blocks.#.mixer.in_proj": "backbone.layers.#.mixer.in_proj",
    "blocks.#.mixer.conv": Stored(("backbone.layers.#.mixer.conv1d",), "depthwise"),
    "blocks.#.mixer.out_proj": "backbone.layers.#.mixer.out_proj",
    "head.norm": "backbone.norm_f",
    "head.weight": "lm_head.weight",
}

GPT_NEOX = Architecture(
    "gpt_neox",
    "GPTNeoXForCausalLM",
    "flash",
    _GPT_NEOX_TENSORS,
    (
        *_TRANSFORMER,
        Fixed(norm="layernorm", use_bias_in_norms=True, use_bias_in_mlp=True, sliding_window_width=None),
        Same("layernorm_epsilon", "layer_norm_eps"),
        Same("gpt_j_residual", "use_parallel_residual"),
        Same("use_bias_in_attn_linear", "attention_bias"),
        Same("hidden_dropout", "hidden_dropout"),
        Heads(free=False),
        RotarySetting(partial=True),
        ActivationSetting(gelu="gelu", gelu_pytorch_tanh="gelu_tanh", gelu_new="gelu_tanh", gelu_fast="gelu_tanh",
                   gelu_python="gelu", gelu_python_tanh="gelu_tanh", gelu_accurate="gelu_tanh",
                   relu="relu", silu="silu", swish="swish", mish="mish"),
    ),
)  # fmt: skip
LLAMA = Architecture(
    "llama",
    "LlamaForCausalLM",
    "flash",
    _LLAMA_TENSORS,
    (
        *_LLAMA,
        Fixed(sliding_window_width=None),
        Same("use_bias_in_attn_linear", "attention_bias"),
        Same("use_bias_in_mlp", "mlp_bias"),
    ),
)
MISTRAL = Architecture(
    "mistral",
    "MistralForCausalLM",
    "flash",
    _LLAMA_TENSORS,
    (*_LLAMA, Fixed(use_bias_in_attn_linear=False, use_bias_in_mlp=False), Window()),
)
MAMBA = Architecture(
    "mamba",
    "MambaForCausalLM",
    "mamba",
    {
        **_MAMBA_TENSORS,
        "blocks.#.mixer.x_proj": "backbone.layers.#.mixer.x_proj",
        "blocks.#.mixer.x_proj.bias": ALWAYS_ZERO,
        "blocks.#.mixer.dt_proj": "backbone.layers.#.mixer.dt_proj",
        "blocks.#.mixer.dt_bias": "backbone.layers.#.mixer.dt_proj.bias",
    },
    (*_MAMBA, Mixer("mamba"), Same("mamba_state_size", "state_size")),
)
MAMBA2 = Architecture(
    "mamba2",
    "Mamba2ForCausalLM",
    "mamba2",
    {**_MAMBA_TENSORS, "blocks.#.mixer.norm": "backbone.layers.#.mixer.norm"},
    (
        *_MAMBA,
        Mixer("mamba2"),
        Same("mamba2_state_size", "state_size"),
        Same("mamba2_head_size", "head_dim"),
        Same("mamba2_groups", "n_groups"),
        Same("mamba2_chunk_size", "chunk_size"),
    ),
)
ARCHITECTURES: Mapping[str, Architecture] = {
    each.model_type: each for each in (GPT_NEOX, LLAMA, MISTRAL, MAMBA, MAMBA2)
}


def architecture_of(config: ModelConfig) -> Architecture:
    """The nearest one. Its rules then name any setting that it cannot express."""
    mixers = {each.name.replace("global", "flash") for each in config.mixers}
    if mixers in ({"mamba"}, {"mamba2"}):
        return ARCHITECTURES[mixers.pop()]
    if mixers != {"flash"}:
        found = ", ".join(dict.fromkeys(each.name for each in config.layers))
        raise Inexpressible("attention_config", found, "a model of all global or flash, all mamba or all mamba2 layers")
    if config.norm != "rmsnorm":
        return GPT_NEOX
    return LLAMA if uniform_keys(config).sliding_window_width is None else MISTRAL
