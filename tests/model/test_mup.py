"""muP's initial values, growth and multipliers, against the table in Yang et al. 2022."""

from typing import get_args

import pytest
import torch

import megatron_lite as ml
from megatron_lite.config import load_config
from megatron_lite.config.layers.shared import InitMethod
from megatron_lite.config.model import ModelConfig
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.adaptation import adapt
from megatron_lite.utils.errors import ConfigError
from tests.model.building import SMALL, build, tokens

WIDE = {"num_layers": 1, "hidden_size": 256, "use_mup": True, "mup_base_hidden_size": 64}
MOE = {"moe_num_experts": 16, "moe_router_type": "topk"}
MLA = {"attention_config": "mla", "kv_lora_rank": 32}


def declared(**keys):
    return LanguageModel(Build(ModelConfig.from_keys(SMALL | keys)))


@pytest.mark.parametrize("method", get_args(InitMethod))
def test_initial_values_follow_those_of_the_base_width(method):
    """Also where the method has a rule for the width itself, which must not count twice."""
    keys = MOE | MLA | {"init_method": method, "output_layer_init_method": method, "no_weight_tying": True}
    keys |= {"num_layers": 1, "score_head_size": 16, "expansion_factor": 0.5}
    base, wide = declared(**keys, hidden_size=64), declared(**keys | WIDE, mup_init_scale=3)
    for name, divisor in {
        **dict.fromkeys(("embedding.weight", "head.weight", "blocks.0.attention.kv_up.weight"), 1),
        **dict.fromkeys(("blocks.0.attention.out.weight", "blocks.0.mlp.experts.down.weight"), 2),
        **dict.fromkeys(("blocks.0.mlp.router.weight", "head.score.weight"), 4),
    }.items():
        ratio = wide.initial_values(name, 0).std() / base.initial_values(name, 0).std()
        assert ratio == pytest.approx(3 / divisor, rel=0.08), name
    assert wide.initial_values("head.norm.weight", 0).eq(1).all()


@pytest.mark.parametrize(
    ("keys", "name", "growth"),
    [
        ({"ffn_hidden_size": 512}, "mlp.down.weight", (4, 4)),
        ({"ffn_hidden_size": 512, "mup_width_keys": []}, "mlp.down.weight", (1, 4)),
        (MOE, "mlp.router.weight", (4, 1)),
        (MOE | {"moe_ffn_hidden_size": 64}, "mlp.experts.down.weight", (4, 4)),
        (MLA, "attention.kv_up.weight", (1, 4)),
        (MLA | {"mup_width_keys": "kv_lora_rank"}, "attention.kv_up.weight", (4, 4)),
        ({"attention_config": "mamba"}, "mixer.dt_proj.weight", (4, 4)),
        ({"attention_config": "mamba", "mamba_dt_rank": 8}, "mixer.dt_proj.weight", (1, 4)),
        ({"attention_config": "mamba"}, "mixer.conv.weight", (1, 4)),
        ({"qk_norm": "head"}, "attention.qk_norm.q.weight", (1, 4)),
        ({"qk_norm": "head", "head_size": 64}, "attention.qk_norm.q.weight", (1, 1)),
        ({"lora": {"rank": 2, "targets": ["value"]}}, "attention.qkv.lora.512.A", (4, 1)),
        ({"lora": {"rank": 2, "targets": ["value"]}}, "attention.qkv.lora.512.B", (1, 4)),
    ],
    ids=str,
)
def test_what_grows(keys, name, growth):
    args = load_config([], SMALL | WIDE | keys)
    assert adapt(LanguageModel(Build(args.model)), args.adaptation).specs[f"blocks.0.{name}"].growth == growth


@pytest.mark.parametrize(
    ("keys", "scale"),
    [
        ({}, 2**0.5 / 8),  # 4 heads, of 2 channels at the base and 8 here
        ({"head_size": 8}, 8**-0.5),
        ({"mup_width_keys": "num_attention_heads"}, 8**-0.5),
        ({"attention_scale": 0.3}, 0.3 / 4),
        ({"attention_config": "mla", "pos_emb": "rotary", "kv_lora_rank": 8, "qk_rope_head_size": 4}, 6**0.5 / 12),
    ],
    ids=str,
)
@torch.no_grad()
def test_the_multipliers_mean_what_gpt_neox_says(keys, scale):
    keys = {"pos_emb": "learned"} | keys
    multipliers = {"mup_attn_temp": 0.5, "mup_output_temp": 3, "mup_embedding_mult": 5, "mup_rp_embedding_mult": 0.4}
    model = build(**keys, **multipliers, use_mup=True, mup_base_hidden_size=8)
    plain = build(**keys | {"attention_scale": scale / 0.5}, embedding_multiplier=5)
    plain.fill(lambda name: model.weights[name] * (5 * 0.4 if name == "embedding.positions" else 1))
    torch.testing.assert_close(model(tokens()), plain(tokens()) / (4 * 3))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"use_mup": True, "base_shapes_file": "shapes"}, "set mup_base_hidden_size"),
        ({"save_base_shapes": True}, "mup_base_hidden_size"),
        (WIDE | {"mup_base_hidden_size": 2}, "too narrow for 4 heads"),
        (WIDE | {"attention_config": "mamba2", "mup_base_hidden_size": 16}, "not one head fits"),
        (WIDE | {"mup_width_keys": ["kv_lora_rnak"]}, "Did you mean 'kv_lora_rank'"),
        (WIDE | {"mup_width_keys": ["num_layers"]}, "not a size of a mixer or an FFN"),
        (WIDE | {"attention_config": [{"type": "global", "use_mup": False}]}, "set it at the top level"),
    ],
    ids=str,
)
def test_a_mistake_is_named(keys, words):
    with pytest.raises(ConfigError, match=words):
        LanguageModel(Build(load_config([], SMALL | keys).model))


def test_a_plain_module_gets_its_rates_and_keeps_its_own_initial_values():
    ml.register_block_type("plain", lambda build: torch.nn.Linear(build.config.hidden_size, 8))
    plain, scaled = (declared(**WIDE | {"use_mup": on}, attention_config="plain") for on in (False, True))
    assert scaled.specs["blocks.0.weight"].growth == (4, 1)
    assert torch.equal(*(each.initial_values("blocks.0.weight", 0) for each in (plain, scaled)))
