"""Runs with muP: against PyTorch's optimizers with the paper's rates written out, across layouts, and resumed."""

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.config import load_config
from megatron_lite.training.lookup import batch_of_step
from megatron_lite.utils.errors import ConfigError
from tests.support import series, train_here, train_on_ranks
from tests.verification.running import reports

MUP = {"use_mup": True, "mup_base_hidden_size": 8}  # a quarter of the width
EXPERTS = {"moe_num_experts": 4, "moe_top_k": 2, "moe_router_type": "topk"}


def test_at_the_base_width_nothing_changes(tmp_path):
    keys = EXPERTS | {"init_method": "small_init", "pos_emb": "learned", "train_iters": 3}
    train_here(tmp_path, "plain", **keys, save=tmp_path / "a")
    train_here(tmp_path, "mup", **keys, save=tmp_path / "b", use_mup=True, mup_base_hidden_size=32)
    assert series(tmp_path / "mup") == series(tmp_path / "plain")
    torch.testing.assert_close(*(ml.load_model(tmp_path / each).weights for each in "ab"), rtol=0, atol=0)


@pytest.mark.parametrize("optimizer", ["adam", "sgd"])
def test_a_run_follows_pytorch_with_the_papers_rates(tmp_path, optimizer):
    """Table 8 of Yang et al. 2022, with Adam's eps scaled like the gradient, and the same decay at every width."""
    params = {"lr": 0.02} | ({"eps": 1e-3} if optimizer == "adam" else {})
    keys = MUP | EXPERTS | {"attention_config": "global", "train_iters": 4, "lr_decay_style": "constant", "warmup": 0}
    keys |= {"optimizer": {"type": optimizer, "params": params}, "weight_decay": 0.5, "gradient_clipping": 0}
    train_here(tmp_path, **keys, save=tmp_path / "saved")

    args, groups = load_config(tmp_path / "run.yml"), []
    model = ml.build_model(args)
    for name, weight in model.named_parameters():
        kind = "output" if "router" in name else "input" if weight.dim() == 1 or "embedding" in name else "hidden"
        rates = {"input": (1, 4), "hidden": (1 / 4, 1), "output": (1 / 4, 1 / 4)}[kind]
        groups.append({"params": [weight], "lr": 0.02 * rates[optimizer == "sgd"], "weight_decay": 0.0})
        groups[-1]["eps"] = 1e-3 if kind == "output" else 1e-3 / 4
        if weight.dim() > 1:
            groups[-1]["weight_decay"] = 0.02 * 0.5 / groups[-1]["lr"]
    plain = (torch.optim.AdamW if optimizer == "adam" else torch.optim.SGD)(groups)
    for step in range(1, 5):
        rows = torch.tensor(batch_of_step(args, step, None)[0])
        F.cross_entropy(model(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten()).backward()
        plain.step()
        plain.zero_grad()
    torch.testing.assert_close(ml.load_model(tmp_path / "saved").weights, model.weights, rtol=1e-4, atol=1e-5)


def test_a_resume_keeps_the_curve_and_refuses_another_scaling(tmp_path, capsys):
    whole = train_here(tmp_path, "whole", **MUP, train_iters=4, ffn_hidden_size=48)
    assert "4 times as wide as the base model, which differs in: hidden_size 8, ffn_hidden_size 12" in (
        capsys.readouterr().err
    )
    keys = MUP | {"train_iters": 4, "ffn_hidden_size": 48, "save": tmp_path / "saved", "load": tmp_path / "saved"}
    train_here(tmp_path, **keys, exit_interval=2)
    for key, value in {"use_mup": False, "mup_base_hidden_size": 16, "mup_attn_temp": 2, "mup_width_keys": []}.items():
        with pytest.raises(ConfigError, match=f"another model: .*{key} was"):
            train_here(tmp_path, **keys | {key: value})
    assert series(train_here(tmp_path, **keys, mup_init_scale=2)) == series(whole)


def test_a_run_may_turn_mup_on_at_its_own_width(tmp_path):
    keys = {"train_iters": 2, "save": tmp_path / "saved", "load": tmp_path / "saved"}
    train_here(tmp_path, **keys, exit_interval=1)
    assert len(series(train_here(tmp_path, **keys, use_mup=True, mup_base_hidden_size=32))) == 2


@pytest.mark.slow
@pytest.mark.wide
def test_layouts_match_one_process(tmp_path):
    keys = MUP | EXPERTS | {"train_iters": 4, "mup_embedding_mult": 2, "mup_attn_temp": 0.5}
    layouts = {
        "tensor": {"model_parallel_size": 2, "sequence_parallel": True},
        "pipeline": {"pipe_parallel_size": 2},
        "zero-3": {"zero_optimization": {"stage": 3}},
        "experts": {"expert_parallel_size": 2, "zero_optimization": {"stage": 1}},
        "context": {"context_parallel_size": 2},
    }
    expected = train_here(tmp_path, "alone", **keys)
    train_on_ranks(2, tmp_path, {name: keys | layout for name, layout in layouts.items()})
    for name in layouts:
        for metric in ("train/lm_loss", "train/grad_norm"):
            assert series(tmp_path / name, metric) == pytest.approx(series(expected, metric), rel=1e-4), name


@pytest.mark.slow
@pytest.mark.wide
def test_verify_agrees_and_finds_rates_that_were_not_scaled(tmp_path):
    keys = MUP | {"num_layers": 2, "attention_config": ["mamba2", "global"], "steps": 1, "coord_check": True}
    lora = {"lora": {"rank": 2, "targets": ["query", "mamba", "head"]}, "no_weight_tying": True}
    found = reports(1, tmp_path, {"lora": keys | lora, "faulty": keys | {"fault": "rates_without_mup"}})
    assert found["lora"]["agrees"]
    assert found["faulty"]["first_difference"]["check"] == "update"
