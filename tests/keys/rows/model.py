"""The model, its layers and its adapters."""

import torch

from megatron_lite.data import load_tokenizer
from megatron_lite.kernels import KernelSelector
from megatron_lite.model import Build, LanguageModel
from megatron_lite.training.job import with_vocabulary
from tests.keys.runs import CPU, LAUNCHES, LOSS, metric
from tests.keys.table import Observation, row, rows
from tests.keys.workspace import config


def built(keys):
    """Biases and gains are moved off 0 and 1, where leaving them out would change nothing."""
    args = config(keys)
    args = with_vocabulary(args, load_tokenizer(args.tokenizer))
    model = LanguageModel(Build(args.model, KernelSelector(CPU, torch.float32)))
    model.allocate(CPU, torch.float32)

    def values(name):
        initial = model.initial_values(name, seed=1)
        return initial + 0.3 * torch.arange(len(initial)).cos() if initial.dim() == 1 else initial

    model.fill(values)
    return model.eval()


@torch.no_grad()
def _logits(model):
    return model(torch.arange(3, 60, 5)[None]).numpy()


LOGITS = Observation(built, _logits)
PARAMETERS = Observation(built, lambda model: model.parameter_count)

RMS = {"norm": "rmsnorm"}
LLAMA3 = {"rope_scaling": {"type": "llama3", "factor": 4, "original_max_position_embeddings": 100}}
MLA = {"attention_config": "mla", "kv_lora_rank": 8, "qk_rope_head_size": 4}
MAMBA = {"attention_config": "mamba"}
MAMBA2 = {"attention_config": "mamba2", "mamba2_head_size": 8, "mamba2_state_size": 8}
LORA = {"lora": {"rank": 2, "targets": ["query"]}}

ROWS = [
    *rows(
        LOGITS,
        {
            "num_layers": 2,
            "hidden_size": 32,
            "attention_config": "mamba",
            "ffn_config": "none",
            "gpt_j_residual": True,
            "no_weight_tying": True,
            "padded_vocab_size": 600,
            "make_vocab_size_divisible_by": 100,
            "norm": "rmsnorm",
            "norm_placement": "after",
            "use_bias_in_norms": False,
            "layernorm_epsilon": 0.1,
            "init_method": "small_init",
            "output_layer_init_method": "wang_init",
            "init_method_std": 0.1,
            "init_truncation": 1,
            "pos_emb": "alibi",
            "num_attention_heads": 4,
            "num_kv_heads": 1,
            "head_size": 4,
            "sliding_window_width": 2,
            "rotary_pct": 0.5,
            "rotary_emb_base": 10,
            "rotary_pairing": "adjacent",
            "use_qk_layernorm": True,
            "qk_norm": "head",
            "use_bias_in_attn_linear": False,
            "activation": "relu",
            "bias_gelu_fusion": True,
            "intermediate_size": 32,
            "expansion_factor": 2,
            "ffn_hidden_size": 24,
            "mlp_multiple_of": 48,
            "use_bias_in_mlp": False,
        },
    ),
    row("score_head_size", 2, PARAMETERS),
    row("gpt_j_tied", True, PARAMETERS, {"gpt_j_residual": True}),
    row("max_position_embeddings", 32, PARAMETERS, {"pos_emb": "learned"}),
    row("rms_norm_epsilon", 0.1, LOGITS, RMS),
    row("rms_norm_epsilon_placement", "outside", LOGITS, RMS | {"rms_norm_epsilon": 0.1}),
    row("scalenorm_epsilon", 10, LOGITS, {"norm": "scalenorm"}),
    *rows(
        LOGITS,
        {
            "rope_scaling.type": "linear",
            "rope_scaling.factor": 2,
            "rope_scaling.low_freq_factor": 2,
            "rope_scaling.high_freq_factor": 2,
            "rope_scaling.original_max_position_embeddings": 200,
        },
        LLAMA3,
    ),
    *rows(LOGITS, {"q_lora_rank": 4, "kv_lora_rank": 4, "qk_rope_head_size": 2}, MLA),
    *rows(
        LOGITS,
        {
            "intermediate_size": 48,
            "expansion_factor": 3,
            "mamba_conv_width": 2,
            "mamba_use_bias_in_conv": False,
            "mamba_use_bias_in_linears": True,
            "mamba_state_size": 4,
        },
        MAMBA,
    ),
    *rows(LOGITS, {"mamba2_state_size": 4, "mamba2_head_size": 4, "mamba2_groups": 2, "mamba_conv_width": 2}, MAMBA2),
    *rows(
        LAUNCHES,
        dict.fromkeys(("mamba_selective_scan_fusion", "mamba_causal_conv_fusion", "mamba_inner_func_fusion"), True),
        MAMBA,
    ),
    row("mamba2_chunk_size", 4, LAUNCHES, MAMBA2),
    row("mamba_selective_fp32_params", False, LAUNCHES, MAMBA | {"precision": "bfloat16", "force_precision": True}),
    *rows(LOSS, {"hidden_dropout": 0.5, "attention_dropout": 0.5}),
    row("reinitialize", "*.mlp.*", LOSS, {"load": "../trunk", "finetune": True}),
    row("train_only_embeddings", True, LOSS),
    *rows(
        metric("train/grad_norm"),
        {"lora.rank": 4, "lora.alpha": 8, "lora.dropout": 0.5, "lora.targets": "mlp", "lora.train_embeddings": True},
        LORA,
    ),
]
