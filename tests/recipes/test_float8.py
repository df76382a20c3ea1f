from dataclasses import replace

import pytest
import torch

from megatron_lite.config.precision import PrecisionConfig
from megatron_lite.model.float8 import Float8Matmuls
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.support import series, train_here, train_on_ranks

SHORT = {"train_iters": 3, "train_batch_size": 2}
FLOAT8 = SHORT | {"float8_recipe": "rowwise", "float8_emulate": True}


def rounded(x, axis, dtype=torch.float8_e4m3fn):
    """Through float8, with the largest magnitude along `axis` (or of all) scaled to the format's largest value."""
    scale = torch.finfo(dtype).max / (x.abs().max() if axis is None else x.abs().amax(axis, keepdim=True))
    scale = scale if axis is None else 2 ** scale.log2().floor()
    return (x * scale).to(dtype).float() / scale


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_the_products_are_those_of_rounded_operands(recipe):
    torch.manual_seed(0)
    x, weight, bias, incoming = torch.randn(32, 16), torch.randn(48, 16), torch.randn(48), torch.randn(32, 48)
    leaves = [x.clone().requires_grad_(), weight.clone().requires_grad_()]
    y = Float8Matmuls(PrecisionConfig(float8_recipe=recipe, float8_emulate=True))(*leaves, bias)
    y.backward(incoming)

    axis = None if recipe == "tensorwise" else 1
    torch.testing.assert_close(y, rounded(x, axis) @ rounded(weight, axis).T + bias)
    weight_gradient = {
        "tensorwise": rounded(incoming, None, torch.float8_e5m2).T @ rounded(x, None),
        "rowwise": rounded(incoming, 0).T @ rounded(x, 0),
        "rowwise_with_gw_hp": incoming.T @ x,
    }
    torch.testing.assert_close(leaves[1].grad, weight_gradient[recipe])
    assert 1e-3 < (leaves[0].grad - incoming @ weight).norm() / (incoming @ weight).norm() < 0.1


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise", "rowwise_with_gw_hp"])
def test_all_three_matmuls_are_those_of_torchaos_layer(recipe):
    from torchao.float8.float8_linear import Float8Linear, Float8LinearConfig

    theirs = Float8Linear(16, 48, config=replace(Float8LinearConfig.from_recipe_name(recipe), emulate=True))
    ours = Float8Matmuls(PrecisionConfig(float8_recipe=recipe, float8_emulate=True))
    x, incoming = torch.randn(2, 16, 16, requires_grad=True), torch.randn(2, 16, 48)
    results = [
        (y, *torch.autograd.grad(y, [x, theirs.weight, theirs.bias], incoming))
        for y in (ours(x, theirs.weight, theirs.bias), theirs(x))
    ]
    torch.testing.assert_close(*results)


def test_float8_changes_training_slightly_and_only_in_the_chosen_layers(tmp_path):
    plain = series(train_here(tmp_path, "plain", **SHORT))
    everywhere = series(train_here(tmp_path, "all", **FLOAT8))
    assert any("mixer.out_proj (mamba_inner_func_fusion" in each for each in notices_so_far())
    assert any("float8 without compile is slower" in each for each in notices_so_far())
    named = series(train_here(tmp_path, "named", float8_filter=["*.in_proj", "*.attention.*", "*.mlp.*"], **FLOAT8))
    mlp = series(train_here(tmp_path, "mlp", float8_filter="*.mlp.*", **FLOAT8))
    recomputed = train_here(tmp_path, "again", checkpoint_activations=True, checkpoint_selectively=True, **FLOAT8)

    assert named == everywhere == series(recomputed)
    assert len({plain[0], everywhere[0], mlp[0]}) == 3
    assert everywhere == pytest.approx(plain, abs=0.05)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"float8_emulate": False}, "set float8_emulate"),
        ({"float8_recipe": None}, "it needs float8_recipe"),
        ({"float8_filter": "head"}, "'head' matches no linear layer"),
        ({"float8_filter": "*.out_proj"}, "blocks.0.mixer.out_proj cannot use float8 .mamba_inner_func_fusion"),
        ({"float8_filter": "*.mlp.*", "ffn_hidden_size": 40}, "blocks.1.mlp.up cannot use float8 .a rank has 40 x 32"),
        ({"hidden_size": 24}, "no layer can use it"),
        ({"seq_length": 12}, "a multiple of 16 tokens, not 24"),
    ],
)
def test_what_cannot_work_is_refused_by_name(tmp_path, keys, message):
    with pytest.raises(ConfigError, match=message):
        train_here(tmp_path, **FLOAT8 | keys)


@pytest.mark.slow
@pytest.mark.wide
def test_float8_under_each_layout(tmp_path):
    """With a scale for each row, splitting a matrix by its outputs rounds its forward pass no differently."""
    keys = FLOAT8 | {"train_batch_size": 4}
    by_outputs = keys | {"float8_filter": ["*.qkv", "*.up", "*.in_proj"]}
    runs = {
        "outputs": by_outputs | {"model_parallel_size": 2},
        "tensor": keys | {"model_parallel_size": 2, "sequence_parallel": True},
        "zero3": keys | {"zero_optimization": {"stage": 3}},
        "pipeline": keys | {"pipe_parallel_size": 2},
    }
    train_on_ranks(2, tmp_path, runs)
    alone = series(train_here(tmp_path, "alone", **keys))
    plain = series(train_here(tmp_path, "plain", train_iters=3, train_batch_size=4))

    assert series(tmp_path / "outputs")[0] == pytest.approx(series(train_here(tmp_path, **by_outputs))[0], abs=2e-5)
    assert abs(series(tmp_path / "outputs")[0] - plain[0]) > 1e-4
    for name in runs.keys() - {"outputs"}:
        assert series(tmp_path / name)[0] == pytest.approx(alone[0], abs=1e-4), name
        assert series(tmp_path / name) == pytest.approx(alone, abs=0.02), name
