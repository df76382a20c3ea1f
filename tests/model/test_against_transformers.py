"""With the same weights, logits and every gradient are those of transformers' own models."""

import pytest
import torch.nn.functional as F

from megatron_lite.model import Context
from tests.model.building import build, load, relative_error, tokens, twin_in_transformers

MAMBA = {"attention_config": ["mamba"] * 2, "norm": "rmsnorm"}
MAMBA2 = MAMBA | {"attention_config": ["mamba2"] * 2, "mamba2_head_size": 8, "mamba2_chunk_size": 8}
LLAMA = {
    "norm": "rmsnorm",
    "rms_norm_epsilon": 1e-6,
    "activation": "swiglu",
    "ffn_hidden_size": 40,
    "use_bias_in_attn_linear": False,
    "use_bias_in_mlp": False,
}
LATENT = LLAMA | {"attention_config": ["mla"] * 2, "kv_lora_rank": 12, "qk_rope_head_size": 4}
LATENT |= {"rotary_pairing": "adjacent", "no_weight_tying": True}
LLAMA_3 = {"type": "llama3", "factor": 8, "original_max_position_embeddings": 32, "high_freq_factor": 3}
LLAMA_3["low_freq_factor"] = 0.4

CASES = {
    "mamba": MAMBA | {"no_weight_tying": True, "rms_norm_epsilon": 1e-2},
    "mamba unfused": MAMBA | {"fused": False},
    "mamba sizes": MAMBA | {"mamba_state_size": 5, "mamba_conv_width": 3, "expansion_factor": 3},
    "mamba without conv bias": MAMBA | {"mamba_use_bias_in_conv": False, "intermediate_size": 32},
    "mamba2": MAMBA2,
    "mamba2 groups": MAMBA2 | {"mamba2_groups": 2, "mamba2_state_size": 12, "mamba_use_bias_in_linears": True},
    "pythia": {"gpt_j_residual": True, "rotary_pct": 0.25, "no_weight_tying": True, "bias_gelu_fusion": True},
    "neox": {"attention_config": ["flash"] * 2, "layernorm_epsilon": 1e-2, "rotary_emb_base": 50},
    "neox relu": {"activation": "relu", "use_bias_in_attn_linear": False, "intermediate_size": 24},
    "neox mish": {"activation": "mish", "rope_scaling": {"type": "linear", "factor": 3}},
    "llama": LLAMA | {"num_kv_heads": 2, "head_size": 12, "rope_scaling": LLAMA_3},
    "mistral": LLAMA | {"num_kv_heads": 1, "sliding_window_width": 5},
    "qwen3": LLAMA | {"qk_norm": "head"},
    "deepseek": LATENT | {"q_lora_rank": 10},
    "deepseek without query latent": LATENT,
}


@pytest.mark.parametrize("case", CASES)
def test_logits_and_gradients(case):
    model, rows = build(**CASES[case]), tokens(length=25)
    inputs, targets = rows[:, :-1], rows[:, 1:]
    twin, translate = twin_in_transformers(model.config)
    load(twin, translate(model.weights))

    expected = twin(inputs).logits
    assert relative_error(model(inputs), expected) < 1e-5

    expected_loss = F.cross_entropy(expected.flatten(0, 1), targets.flatten())
    expected_loss.backward()
    context = Context(tuple(inputs.shape), loss=lambda output: output.cross_entropy(targets).loss / targets.numel())
    loss = model.head(model.transform(inputs, context), context)
    loss.backward()
    assert loss.item() == pytest.approx(expected_loss.item(), rel=1e-5)
    gradients = translate({name: weight.grad for name, weight in model.weights.items()})
    for name, parameter in twin.named_parameters():
        assert relative_error(gradients[name], parameter.grad) < 1e-4, name
