"""Tiny random transformers models, and ways to run our verbs and models beside them."""

import torch
import transformers as hf

from megatron_lite import load_model
from megatron_lite.cli import main

SIZES = {"vocab_size": 520, "hidden_size": 32, "num_hidden_layers": 2}
ATTENTION = SIZES | {"num_attention_heads": 4, "intermediate_size": 48, "max_position_embeddings": 96}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.5,
    "high_freq_factor": 3.0,
    "original_max_position_embeddings": 32,
}
LINEAR = {"rope_type": "linear", "rope_theta": 300.0, "factor": 2.0, "partial_rotary_factor": 0.5}
MAMBA2 = SIZES | {"num_heads": 8, "head_dim": 8, "state_size": 8, "chunk_size": 16}

CONFIGS = {
    "neox": lambda: hf.GPTNeoXConfig(**ATTENTION, rope_parameters=dict(LINEAR), layer_norm_eps=0.1),
    "neox-serial": lambda: hf.GPTNeoXConfig(
        **ATTENTION, use_parallel_residual=False, hidden_act="gelu_new", attention_bias=False, tie_word_embeddings=True
    ),
    "llama": lambda: hf.LlamaConfig(**ATTENTION, num_key_value_heads=2, rope_parameters=dict(LLAMA3), rms_norm_eps=0.1),
    "llama-biased": lambda: hf.LlamaConfig(
        **ATTENTION, head_dim=16, attention_bias=True, mlp_bias=True, tie_word_embeddings=True, hidden_act="gelu"
    ),
    "mistral": lambda: hf.MistralConfig(**ATTENTION, num_key_value_heads=1, sliding_window=5),
    "mamba": lambda: hf.MambaConfig(**SIZES, tie_word_embeddings=False),
    "mamba-biased": lambda: hf.MambaConfig(
        **SIZES, use_bias=True, use_conv_bias=False, state_size=4, conv_kernel=3, expand=3
    ),
    "mamba2": lambda: hf.Mamba2Config(**MAMBA2, n_groups=2, layer_norm_epsilon=0.1),
}

TOKENS = torch.randint(256, (2, 40), generator=torch.Generator().manual_seed(1))


def random_model(name):
    """Every value is drawn anew, since zero biases and unit gains would hide a mix-up."""
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return model


def run(capsys, *arguments, expect=0):
    """A verb, in this process. Returns what it printed."""
    capsys.readouterr()
    code = main(list(map(str, arguments)))
    printed = capsys.readouterr()
    assert code == expect, printed.err
    return printed


@torch.no_grad()
def assert_same_logits(checkpoint, theirs):
    torch.testing.assert_close(load_model(checkpoint)(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=1e-4)
