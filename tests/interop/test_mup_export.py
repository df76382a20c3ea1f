"""An export of a model with muP gives that model's logits in transformers' own classes."""

import json

import pytest
import torch
import transformers as hf

import megatron_lite as ml
from megatron_lite.cli import main

MUP = {
    "num_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 4,
    "seq_length": 64,
    "pos_emb": "rotary",
    "tokenizer_type": "CharLevelTokenizer",
    "use_mup": True,
    "mup_base_hidden_size": 12,
    "mup_attn_temp": 0.3,
    "mup_output_temp": 0.7,
    "mup_embedding_mult": 3,
}
LLAMA = {"norm": "rmsnorm", "activation": "swiglu", "ffn_hidden_size": 48, "use_bias_in_mlp": False}
LLAMA |= {"use_bias_in_attn_linear": False}
QWEN3_NEXT = LLAMA | {"attention_config": ["gated_deltanet", "global"], "deltanet_key_head_size": 8}
QWEN3_NEXT |= {"zero_centered_norm": True, "qk_norm": "head", "attention_output_gate": True, "rms_norm_epsilon": 1e-6}
MLA = LLAMA | {"attention_config": "mla", "kv_lora_rank": 8, "qk_rope_head_size": 4, "inner_norm_epsilon": 1e-6}
TOKENS = torch.randint(512, (2, 20), generator=torch.Generator().manual_seed(1))


@torch.no_grad()
def exported(folder, keys, *flags):
    """Returns the logits of the model with muP, whose every value is drawn anew."""
    torch.manual_seed(0)
    model = ml.build_model(ml.load_config([], MUP | keys)).eval()
    for weight in model.parameters():
        weight.add_(0.2 * torch.randn_like(weight))
    ml.save_model(model, folder / "model")
    assert main(["export", str(folder / "model"), str(folder / "out"), *flags]) == 0
    return model(TOKENS)


@pytest.mark.parametrize(
    ("keys", "model_type", "is_tied"),
    [
        ({"rotary_pct": 0.5, "no_weight_tying": True}, "gpt_neox", False),
        ({"pos_emb": "learned", "mup_rp_embedding_mult": 0.5, "bias_gelu_fusion": True}, "gpt2", True),
        (LLAMA | {"qk_norm": "head", "num_kv_heads": 2}, "qwen3", True),
        pytest.param(QWEN3_NEXT, "qwen3_next", False, marks=pytest.mark.wide),
        pytest.param(MLA, "deepseek_v3", True, marks=pytest.mark.wide),
        pytest.param({"attention_config": "mamba", "norm": "rmsnorm"}, "mamba", True, marks=pytest.mark.wide),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@torch.no_grad()
def test_a_stock_class_gives_the_same_logits(tmp_path, keys, model_type, is_tied):
    expected = exported(tmp_path, keys)
    theirs = hf.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    assert (theirs.config.model_type, theirs.config.tie_word_embeddings) == (model_type, is_tied)
    torch.testing.assert_close(theirs(TOKENS).logits, expected, rtol=1e-4, atol=1e-4)


@torch.no_grad()
def test_a_reward_model_keeps_its_scores(tmp_path):
    """The final norm, which takes the logits' factor of a tied model, also feeds the score head."""
    exported(tmp_path, LLAMA | {"score_head_size": 1})
    theirs, ours = (
        hf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out"),
        ml.load_model(tmp_path / "model"),
    )
    hidden = ours.head.norm(ours.transform(TOKENS[:1], ml.Context((1, TOKENS.shape[1]))))
    torch.testing.assert_close(theirs(TOKENS[:1]).logits, ours.head.score(hidden[-1:]), rtol=1e-4, atol=1e-4)


def test_rounding_the_folded_weights_does_not_fail_the_check(tmp_path):
    exported(tmp_path, {}, "--precision", "bfloat16")
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "keys",
    [
        {"use_qk_layernorm": True},
        pytest.param(
            {"norm": "non_parametric_layernorm", "qk_norm": "head", "pos_emb": "sinusoidal"}, marks=pytest.mark.wide
        ),
    ],
    ids=["a shared QK norm", "no weight to fold into"],
)
@torch.no_grad()
def test_remote_code_gives_the_same_logits_and_comes_back_without_mup(tmp_path, keys):
    expected = exported(tmp_path, keys, "--remote-code")  # its check runs the folder's code
    assert main(["import", str(tmp_path / "out"), str(tmp_path / "back")]) == 0
    back = ml.load_model(tmp_path / "back")
    assert not back.config.use_mup
    torch.testing.assert_close(back(TOKENS), expected, rtol=1e-4, atol=1e-4)
