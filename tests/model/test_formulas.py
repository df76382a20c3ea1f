"""Variants that transformers has no class for, held to their formulas written out in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.model import Context
from megatron_lite.model.positions import alibi_slopes
from tests.model.building import build, relative_error, tokens

ACTIVATIONS = {
    "gelu": F.gelu,
    "softsign": lambda x: x / (1 + x.abs()),
    "swish": lambda x: x * x.sigmoid(),
    "silu": lambda x: x * x.sigmoid(),
}
GATES = {"geglu": F.gelu, "reglu": F.relu, "glu": torch.sigmoid, "bilinear": lambda x: x}
OLD_RMS_NORM = {"norm": "rmsnorm", "rms_norm_epsilon": 0.1, "rms_norm_epsilon_placement": "outside"}


def written_out(model, ids):
    """One row through a one-block transformer."""
    config, length, heads = model.config, len(ids), model.config.num_attention_heads
    weights = {name.removeprefix("blocks.0."): weight.detach().double() for name, weight in model.weights.items()}

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights.get(f"{name}.bias", 0)

    def norm(x, name, gain_shape=(-1,)):
        if config.norm == "scalenorm":
            return weights[f"{name}.weight"] * x / x.norm(dim=-1, keepdim=True).clamp(min=config.scalenorm_epsilon)
        x = x if config.norm == "rmsnorm" else x - x.mean(-1, keepdim=True)
        if config.rms_norm_epsilon_placement == "outside":
            x = x / (x.norm(dim=-1, keepdim=True) / math.sqrt(x.shape[-1]) + config.rms_norm_epsilon)
        else:
            x = x / (x.square().mean(-1, keepdim=True) + (1e-8 if config.norm == "rmsnorm" else 1e-5)).sqrt()
        gain = weights[f"{name}.weight"].view(gain_shape) if config.norm != "non_parametric_layernorm" else 1
        return x * gain + (weights[f"{name}.bias"] if config.norm == "layernorm" and config.use_bias_in_norms else 0)

    x, positions = weights["embedding.weight"][ids], torch.arange(length)
    if config.pos_emb == "learned":
        x = x + weights["embedding.positions"][:length]
    if config.pos_emb == "sinusoidal":
        angles = positions[:, None] / 10000 ** (torch.arange(16).double() / 16)
        x = x + torch.cat([angles.sin(), angles.cos()], 1)

    normed = norm(x, "attention_norm")
    q, k, v = linear(normed, "attention.qkv").chunk(3, 1)
    if config.qk_norm == "full":
        q, k = norm(q, "attention.qk_norm.q"), norm(k, "attention.qk_norm.k")
    if config.use_qk_layernorm:
        shape = (heads, -1) if config.norm == "rmsnorm" else (-1,)
        q, k = (norm(each.view(length, *shape), "attention.qk_norm.both", shape) for each in (q, k))
    q, k, v = (each.reshape(length, heads, -1).transpose(0, 1) for each in (q, k, v))
    distance = positions[:, None] - positions
    scores = q @ k.mT / math.sqrt(q.shape[-1])
    if config.pos_emb == "alibi":
        scores = scores - torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None] * distance
    mixed = scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v
    y = x + linear(mixed.transpose(0, 1).flatten(1), "attention.out")

    up = linear(normed if config.gpt_j_tied else norm(y, "mlp_norm"), "mlp.up")
    if config.activation in GATES:
        inner = up.chunk(2, 1)[0] * GATES[config.activation](up.chunk(2, 1)[1])
    else:
        inner = ACTIVATIONS[config.activation](up)
    return norm(y + linear(inner, "mlp.down"), "head.norm") @ weights["embedding.weight"].T


@pytest.mark.parametrize(
    "keys",
    [
        *({"pos_emb": name} for name in ("learned", "sinusoidal", "alibi")),
        *({"activation": name, "ffn_hidden_size": 20} for name in (*ACTIVATIONS, *GATES)),
        {"norm": "scalenorm"},
        {"norm": "scalenorm", "scalenorm_epsilon": 50.0},
        {"norm": "non_parametric_layernorm"},
        {"use_bias_in_norms": False, "qk_norm": "full"},
        {"norm": "rmsnorm", "qk_norm": "full"},
        {"use_qk_layernorm": True},
        {"use_qk_layernorm": True, "norm": "rmsnorm"},
        OLD_RMS_NORM | {"qk_norm": "full"},
        OLD_RMS_NORM | {"use_qk_layernorm": True},
        {"gpt_j_residual": True, "gpt_j_tied": True},
    ],
    ids=str,
)
def test_a_block_follows_its_formula(keys):
    model, ids = build(**{"num_layers": 1, "pos_emb": "none"} | keys), tokens()
    assert relative_error(model(ids)[1], written_out(model, ids[1])) < 1e-5


def test_rms_norm_with_epsilon_outside_has_a_gradient_at_zero():
    norm, x = build(**OLD_RMS_NORM).head.norm, torch.zeros(1, 32, requires_grad=True)
    norm(x).sum().backward()
    assert torch.allclose(x.grad[0], norm.weight / 0.1)


def test_alibi_slopes_between_powers_of_two():
    assert alibi_slopes(6).tolist() == pytest.approx([2**-2, 2**-4, 2**-6, 2**-8, 2**-1, 2**-3])


def test_mamba_biases_enter_all_three_projections():
    keys = {"attention_config": ["mamba"] * 2, "mamba_use_bias_in_linears": True}
    model = build(**keys)
    model(tokens()).square().sum().backward()
    for name in ("in_proj", "x_proj", "out_proj"):
        assert model.weights[f"blocks.0.mixer.{name}.bias"].grad.abs().min() > 0


EVERY_BLOCK = {
    "num_layers": 5,
    "attention_config": ["mamba", "global", "mamba2", "flash", "mla"],
    "mamba2_head_size": 8,
    "mamba2_state_size": 8,
    "mamba2_chunk_size": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_size": 4,
}


@pytest.mark.parametrize(
    "keys", [EVERY_BLOCK, EVERY_BLOCK | {"fused": False}, {"pos_emb": "learned"}, {"pos_emb": "alibi"}], ids=str
)
def test_a_packed_document_gets_what_it_gets_alone(keys):
    model, ids, lengths = build(documents=True, **keys), tokens(1, 30), [7, 1, 2, 8, 12]
    documents = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int()
    incoming = torch.randn(1, 30, 97)
    packed = model(ids, documents)
    alone = torch.cat([model(part) for part in ids.split(lengths, dim=1)], dim=1)
    assert relative_error(packed, alone) < 1e-5
    assert relative_error(model(ids), alone) > 1e-2
    weights = list(model.weights.values())
    gradients = (torch.autograd.grad(logits, weights, incoming) for logits in (packed, alone))
    for name, actual, expected in zip(model.weights, *gradients, strict=True):
        assert (actual - expected).norm() < 1e-4 * expected.norm() + 1e-5, name


@pytest.mark.parametrize("key", ["hidden_dropout", "attention_dropout"])
def test_dropout_follows_its_seed_and_only_in_training(key):
    model, ids = build(**{key: 0.25}), tokens()

    def run(seed):
        return model.transform(ids, Context(tuple(ids.shape), seed=torch.tensor(seed)))

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    model.eval()
    without = build().transform(ids, Context(tuple(ids.shape)))  # on another attention kernel, so not to the bit
    torch.testing.assert_close(run(1), without)


def test_hidden_dropout_drops_its_share_and_keeps_the_mean():
    dropout = build(hidden_dropout=0.25).embedding.dropout
    kept = dropout(torch.ones(1000, 100), Context((1, 1000), seed=torch.tensor(3)))
    assert (kept == 0).float().mean() == pytest.approx(0.25, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.01)
