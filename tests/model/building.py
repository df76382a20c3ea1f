"""Small models in one process, and the same weights in transformers' own classes."""

import re

import torch
import transformers

from megatron_lite.config.model import ModelConfig
from megatron_lite.interop.layers import uniform_keys
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, LanguageModel

SMALL = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "max_position_embeddings": 64,
    "padded_vocab_size": 97,
    "pos_emb": "rotary",
    "init_method_std": 0.2,
}


def build(fused=True, documents=False, dtype=torch.float32, **keys):
    """Biases and gains are moved off their initial 0 and 1, so that a test notices if one is left out."""
    kernels = KernelSelector(torch.device("cpu"), dtype, documents)
    model = LanguageModel(Build(ModelConfig.from_keys(SMALL | keys), kernels, fusion=fused))
    model.allocate(torch.device("cpu"), dtype)

    def values(name):
        initial = model.initial_values(name, seed=1)
        noise = torch.randn(initial.shape, generator=torch.Generator().manual_seed(len(name)))
        return initial + 0.2 * noise if initial.dim() == 1 else initial

    model.fill(values)
    return model


def tokens(batch=2, length=24, vocabulary=97):
    return torch.randint(vocabulary, (batch, length), generator=torch.Generator().manual_seed(0))


def relative_error(actual, expected):
    return ((actual - expected).norm() / expected.norm()).item()


def twin_in_transformers(config):
    """transformers' model for a config, and a function from our tensors, by name, to its tensors."""
    block, config = config.attention_config[0], uniform_keys(config)
    make = {"mamba": _mamba, "mamba2": _mamba2, "mla": _deepseek}.get(block) or (_llama if config.is_gated else _neox)
    shared = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "num_hidden_layers": config.num_layers,
        "tie_word_embeddings": not config.no_weight_tying,
        "use_cache": False,
    }
    theirs, renames, reshape = make(config, shared)
    twin = transformers.AutoModelForCausalLM.from_config(theirs, attn_implementation="eager")

    def translate(ours):
        result = {}
        for name, tensor in ours.items():
            for pattern, replacement in renames:
                name = re.sub(pattern, replacement, name)
            result |= reshape(name, tensor) or {name: tensor}
        return result

    return twin, translate


def load(twin, tensors):
    parameters = dict(twin.named_parameters())
    assert parameters.keys() == tensors.keys()
    with torch.no_grad():
        for name, tensor in tensors.items():
            parameters[name].copy_(tensor)


_MAMBA_NAMES = [
    (r"^embedding", "backbone.embeddings"),
    (r"^blocks", "backbone.layers"),
    (r"^head\.norm", "backbone.norm_f"),
    (r"^head", "lm_head"),
    (r"\.conv\.", ".conv1d."),
]


def _conv_has_a_middle_axis(name, tensor):
    return {name: tensor[:, None]} if name.endswith("conv1d.weight") else None


def _mamba_keys(config):
    return {
        "conv_kernel": config.mamba_conv_width,
        "use_conv_bias": config.mamba_use_bias_in_conv,
        "layer_norm_epsilon": config.rms_norm_epsilon,
        "expand": config.inner_size // config.hidden_size,
    }


def _mamba(config, shared):
    theirs = transformers.MambaConfig(state_size=config.mamba_state_size, **_mamba_keys(config), **shared)
    return theirs, [*_MAMBA_NAMES, ("dt_bias", "dt_proj.bias")], _conv_has_a_middle_axis


def _mamba2(config, shared):
    theirs = transformers.Mamba2Config(
        state_size=config.mamba2_state_size,
        head_dim=config.mamba2_head_size,
        num_heads=config.heads,
        n_groups=config.mamba2_groups,
        chunk_size=16,
        use_bias=config.mamba_use_bias_in_linears,
        **_mamba_keys(config),
        **shared,
    )
    return theirs, _MAMBA_NAMES, _conv_has_a_middle_axis


def _rope(config):
    rope = {"rope_type": "default", "rope_theta": config.rotary_emb_base, "partial_rotary_factor": config.rotary_pct}
    if scaling := config.rope_scaling:
        rope |= {"rope_type": scaling.type} | scaling.model_dump(
            include={"factor"} if scaling.type == "linear" else None
        )
        rope.pop("type", None)
    return rope


def _neox(config, shared):
    theirs = transformers.GPTNeoXConfig(
        num_attention_heads=config.heads,
        intermediate_size=config.mlp_width,
        use_parallel_residual=config.gpt_j_residual,
        hidden_act="gelu_new" if config.bias_gelu_fusion else config.activation,
        layer_norm_eps=config.layernorm_epsilon,
        attention_bias=config.use_bias_in_attn_linear,
        rope_parameters=_rope(config),
        **shared,
    )
    head = next(name for name, _ in transformers.GPTNeoXForCausalLM(theirs).named_children() if name != "gpt_neox")
    renames = [
        (r"^embedding", "gpt_neox.embed_in"),
        (r"^blocks", "gpt_neox.layers"),
        (r"^head\.norm", "gpt_neox.final_layer_norm"),
        (r"^head", head),
        ("attention_norm", "input_layernorm"),
        ("mlp_norm", "post_attention_layernorm"),
        ("qkv", "query_key_value"),
        (r"\.out\.", ".dense."),
        (r"\.up\.", ".dense_h_to_4h."),
        (r"\.down\.", ".dense_4h_to_h."),
    ]

    def interleave_by_head(name, tensor):
        if "query_key_value" in name:
            return {name: tensor.unflatten(0, (3, config.heads, -1)).transpose(0, 1).flatten(0, 2)}
        return None

    return theirs, renames, interleave_by_head


_LLAMA_NAMES = [
    (r"^embedding", "model.embed_tokens"),
    (r"^blocks", "model.layers"),
    (r"^head\.norm", "model.norm"),
    (r"^head", "lm_head"),
    ("attention_norm", "input_layernorm"),
    ("mlp_norm", "post_attention_layernorm"),
    (r"\.attention\.", ".self_attn."),
    (r"\.out\.", ".o_proj."),
    (r"\.down\.", ".down_proj."),
]


def _llama_keys(config):
    return {
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.kv_heads,
        "intermediate_size": config.mlp_width,
        "rms_norm_eps": config.rms_norm_epsilon,
        "rope_parameters": _rope(config),
    }


def _split_fused(config):
    def split(name, tensor):
        if ".up." in name:
            names = (name.replace(".up.", f".{part}_proj.") for part in ("up", "gate"))
            return dict(zip(names, tensor.chunk(2), strict=True))
        if ".qkv." in name:
            sizes = [heads * config.head_width for heads in (config.heads, config.kv_heads, config.kv_heads)]
            return dict(zip((name.replace("qkv", f"{part}_proj") for part in "qkv"), tensor.split(sizes), strict=True))
        return None

    return split


def _llama(config, shared):
    keys = _llama_keys(config) | shared | {"head_dim": config.head_width}
    renames = [*_LLAMA_NAMES, (r"qk_norm\.(.)", r"\1_norm")]
    if config.sliding_window_width:
        theirs = transformers.MistralConfig(sliding_window=config.sliding_window_width + 1, **keys)
    else:
        theirs = (transformers.Qwen3Config if config.qk_norm == "head" else transformers.LlamaConfig)(**keys)
    return theirs, renames, _split_fused(config)


def _deepseek(config, shared):
    theirs = transformers.DeepseekV2Config(
        q_lora_rank=config.q_lora_rank,
        kv_lora_rank=config.kv_lora_rank,
        qk_rope_head_dim=config.qk_rope_head_size,
        qk_nope_head_dim=config.head_width,
        v_head_dim=config.head_width,
        first_k_dense_replace=config.num_layers,
        **_llama_keys(config),
        **shared,
    )
    renames = [
        ("q_down", "q_a_proj"),
        ("q_norm", "q_a_layernorm"),
        ("q_up", "q_b_proj" if config.q_lora_rank else "q_proj"),
        ("kv_down", "kv_a_proj_with_mqa"),
        ("kv_norm", "kv_a_layernorm"),
        ("kv_up", "kv_b_proj"),
    ]
    return theirs, [*_LLAMA_NAMES, *renames], _split_fused(config)
