"""What a model declares before it has any storage: sizes, initial values, FLOPs and pipeline stages."""

import math

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_lite.config.model import ModelConfig
from megatron_lite.model import Build, LanguageModel
from megatron_lite.model.stages import balance_stages
from megatron_lite.parallel.sharding import Sharding
from tests.model.building import SMALL, build, tokens


def declared(**keys):
    return LanguageModel(Build(ModelConfig.from_keys(SMALL | keys)))


@pytest.mark.parametrize(
    ("method", "deviation"),
    [
        ("normal", 0.3),
        ("scaled_normal", 0.3 / 4),
        ("single_residual_scaled_normal", 0.3 / math.sqrt(8)),
        ("small_init", math.sqrt(2 / 640)),
        ("wang_init", 2 / 8 / math.sqrt(128)),
        ("xavier_uniform", math.sqrt(2 / 640)),
        ("xavier_normal", math.sqrt(2 / 640)),
        ("orthogonal", math.sqrt(2 / 512)),
        ("scaled_orthogonal", math.sqrt(2 / 8 / 512)),
        ("fan_in_normal", 512**-0.5),
        ("depth_scaled_fan_in_normal", 512**-0.5 / math.sqrt(6)),
    ],
)
def test_output_init_methods(method, deviation):
    model = declared(num_layers=8, hidden_size=128, init_method_std=0.3, output_layer_init_method=method)
    values = model.initial_values("blocks.2.mlp.down.weight", seed=1)
    assert values.std().item() == pytest.approx(deviation, rel=0.02)
    assert (values.abs().max() < 1.75 * deviation) == (method == "xavier_uniform")
    products = values @ values.T / (512 * deviation**2)
    assert torch.allclose(products, torch.eye(128), atol=1e-4) == ("orthogonal" in method)


def test_each_matrix_takes_its_own_method_and_the_cut():
    keys = {"attention_config": ["mamba", "global"], "hidden_size": 128, "no_weight_tying": True, "pos_emb": "learned"}
    model = declared(**keys, init_method="small_init", output_layer_init_method="normal", init_truncation=2)
    for name, spec in model.specs.items():
        if spec.role in ("matrix", "embedding", "head") and "conv" not in name and "dt_proj" not in name:
            deviation = 0.2 if name.split(".")[-2] in ("out", "down", "out_proj") else math.sqrt(2 / 640)
            values = model.initial_values(name, seed=1) / deviation
            assert values.std().item() == pytest.approx(0.8796, rel=0.04), name  # of a normal cut at 2
            assert 1.9 < values.abs().max() <= 2.0001


def test_mambas_own_initial_values():
    model = declared(attention_config=["mamba"] * 2, hidden_size=256)

    def values(name):
        return model.initial_values(f"blocks.0.mixer.{name}", seed=1)

    steps = torch.nn.functional.softplus(values("dt_bias")).log10()
    assert [steps.min(), steps.mean(), steps.max()] == pytest.approx([-3, -2, -1], abs=0.08)
    assert values("A_log").exp()[7].tolist() == pytest.approx(list(range(1, 17)))
    assert values("D").eq(1).all()
    assert values("conv.bias").abs().max() == pytest.approx(0.5, abs=0.01)
    assert values("dt_proj.weight").abs().max() == pytest.approx(0.25, abs=0.01)


def test_initial_values_depend_on_seed_and_name_alone():
    first = declared().initial_values("blocks.0.mlp.up.weight", 1)
    assert torch.equal(first, declared(num_layers=3, pos_emb="none").initial_values("blocks.0.mlp.up.weight", 1))
    assert not torch.equal(first, declared().initial_values("blocks.1.mlp.up.weight", 1))
    assert not torch.equal(first, declared().initial_values("blocks.0.mlp.up.weight", 2))


@pytest.mark.parametrize(
    ("keys", "up_rows"),
    [
        ({}, 128),
        ({"expansion_factor": 2.5}, 80),
        ({"intermediate_size": 90, "mlp_multiple_of": 16}, 96),
        ({"activation": "swiglu", "intermediate_size": 32768, "mlp_multiple_of": 256}, 2 * 11008),
        ({"activation": "geglu", "ffn_hidden_size": 50}, 100),
    ],
)
def test_mlp_width(keys, up_rows):
    assert declared(**keys).specs["blocks.0.mlp.up.weight"].sharding.shape == (up_rows, 32)


def test_a_log_and_d_stay_in_fp32_only_when_asked():
    for asked in (True, False):
        model = build(attention_config=["mamba"] * 2, mamba_selective_fp32_params=asked, dtype=torch.bfloat16)
        wide = {name.split(".")[-1] for name, weight in model.weights.items() if weight.dtype == torch.float32}
        assert wide == ({"A_log", "D"} if asked else set())


def test_flops_are_those_that_torch_counts():
    model, ids = build(activation="swiglu", ffn_hidden_size=48, num_kv_heads=2, sliding_window_width=3), tokens()
    with FlopCounterMode(display=False) as counter:
        model(ids)
    products = sum(
        count for op, count in counter.get_flop_counts()["Global"].items() if str(op) in ("aten.mm", "aten.addmm")
    )
    keys_seen = 1 + 2 + 3 + 4 * 21
    attention = 2 * len(ids) * keys_seen * 4 * 32
    assert sum(layer.flops_per_token(24) for layer in model.layers) * ids.numel() == pytest.approx(products + attention)


def test_stages_are_balanced_by_cost():
    def sizes(**keys):
        return [len(stage) for stage in balance_stages(declared(num_layers=8, **keys), 64, 2)]

    assert sizes(padded_vocab_size=8) == [4, 4]
    assert sizes(padded_vocab_size=1800) == [6, 2]
    assert sizes(padded_vocab_size=8, attention_config=["mamba"] * 6 + ["global"] * 2, ffn_hidden_size=4000) == [7, 1]


@pytest.mark.parametrize("ranks", [1, 2, 3, 4])
@pytest.mark.parametrize("sharding", [Sharding((7, 3), 0), Sharding((10, 3), 0, (6, 4)), Sharding((2, 5, 3), 1)])
def test_blocks_cover_a_tensor_once_however_zero_cuts_it(sharding, ranks):
    covered = torch.zeros(sharding.shape)
    for rank in range(ranks):
        local = torch.ones(sharding.local_shape(ranks)).view(-1)
        for start in range(0, len(local), 4):
            for block in sharding.shards(local[start : start + 4], rank, ranks, start):
                covered[block.slices] += block.data
    assert covered.eq(1).all()
