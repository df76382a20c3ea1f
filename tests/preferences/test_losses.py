"""The three objectives against their papers in float64, one sequence at a time, and then across layouts."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.training.lookup import batch_of_step
from tests.preferences.cases import KEYS, STEPS, run_keys
from tests.support import command, metric_lines, series, train_here, train_on_ranks, write_config


def log_prob(model, tokens, is_trained):
    tokens = torch.tensor(tokens)
    losses = F.cross_entropy(model(tokens[None, :-1])[0], tokens[1:], reduction="none")
    return -losses[torch.tensor(is_trained[1:])].sum()


def log_ratios(model, reference, sequences):
    return torch.stack([log_prob(model, *each) - log_prob(reference, *each).detach() for each in sequences])


def of_pairs(rewards):
    chosen, rejected = rewards[0::2], rewards[1::2]
    return {
        "loss": -torch.sigmoid(chosen - rejected).log().mean(),
        "margin": (chosen - rejected).mean(),
        "chosen_reward": chosen.mean(),
        "rejected_reward": rejected.mean(),
        "accuracy": (chosen > rejected).double().mean(),
    }


def dpo(model, reference, sequences):
    return of_pairs(KEYS["dpo"]["dpo_beta"] * log_ratios(model, reference, sequences))


def kto(model, reference, sequences):
    mismatches = []
    for (tokens, trained), (other, other_trained) in zip(sequences, sequences[1:] + sequences[:1], strict=True):
        x, y = trained.index(True), other_trained.index(True)
        mismatches.append((tokens[:x] + other[y:], trained[:x] + other_trained[y:]))
    z = log_ratios(model, reference, mismatches).mean().clamp_min(0).detach()
    r, (beta, weight_d, weight_u) = log_ratios(model, reference, sequences), KEYS["kto"].values()
    desirable = torch.tensor([ord("n") != tokens[trained.index(True)] for tokens, trained in sequences])
    losses = [weight_d * (1 - torch.sigmoid(beta * (r[desirable] - z)))]
    losses += [weight_u * (1 - torch.sigmoid(beta * (z - r[~desirable])))]
    return {"loss": torch.cat(losses).mean(), "kl": z, "margin": beta * (r[desirable].mean() - r[~desirable].mean())}


def rm(model, reference, sequences):
    states = []
    with model.head.norm.register_forward_hook(lambda _, __, output: states.append(output[-1])):
        for tokens, _ in sequences:
            model(torch.tensor([tokens]))
    rewards = torch.stack(states) @ model.head.score.weight[0]
    metrics = of_pairs(rewards)
    return metrics | {"loss": metrics["loss"] + KEYS["rm"]["z_loss"] * rewards.square().view(-1, 2).sum(1).mean()}


def plain_loop(config):
    args = ml.load_config(config)
    model, expected = ml.build_model(args, dtype=torch.float64), []
    reference, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.02)
    for step in range(STEPS):
        batch = batch_of_step(args, step + 1, None)
        sequences = list(zip(batch.tokens, batch.is_trained, strict=True))
        metrics = {"dpo": dpo, "kto": kto, "rm": rm}[args.loss.train_impl](model, reference, sequences)
        metrics["loss"].backward()
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), math.inf)
        optimizer.step()
        optimizer.zero_grad()
        expected.append({name: value.item() for name, value in metrics.items()})
    return {name: [each[name] for each in expected] for name in expected[0]}, reference, model


def assert_follows(log_dir, expected):
    for name, values in expected.items():
        first = name.endswith("accuracy")  # at first all margins are 0, and rounding decides
        found = series(log_dir, name if "/" in name else f"train/{name}")
        assert found[first:] == pytest.approx(values[first:], rel=1e-4, abs=1e-5), (log_dir, name)


def curves(log_dir):
    names = {name for line in metric_lines(log_dir) for name in line if name.startswith(("train/", "valid", "test/"))}
    return {name: series(log_dir, name) for name in names}


@pytest.mark.parametrize("objective", KEYS)
def test_losses_and_gradients_are_the_papers(tmp_path, objective):
    keys = run_keys(tmp_path, objective, save=tmp_path / "saved", eval_iters=1)
    expected, first, last = plain_loop(write_config(tmp_path, **keys))
    assert_follows(logs := train_here(tmp_path, **keys), expected)
    assert {f"{split}/{name}" for split in ("validation", "test") for name in ("loss", "accuracy", "margin")} <= {
        *curves(logs)
    }
    if objective == "dpo":
        assert series(logs, "train/loss")[0] == pytest.approx(math.log(2), abs=1e-9)
    if objective == "kto":
        assert max(expected["kl"]) > 0.01, "the reference point must be in play"

    trained, first = ml.load_model(tmp_path / "saved").state_dict(), first.state_dict()
    for name, values in last.state_dict().items():  # the sum of the gradients, up to the rounding of fp32 weights
        assert (trained[name] - values).norm() <= 1e-4 * (values - first[name]).norm() + 2e-7 * values.norm(), name

    padded = {"document_masking": False, "train_micro_batch_size_per_gpu": 8, "checkpoint_activations": True}
    assert_follows(train_here(tmp_path, "padded", **keys | padded | {"save": None}), curves(logs))


LAYOUTS = {
    "tensor": {"model_parallel_size": 2, "sequence_parallel": True},
    "pipeline": {"pipe_parallel_size": 2},
    "zero3": {"zero_optimization": {"stage": 3}, "train_micro_batch_size_per_gpu": 1},
    "context": {"context_parallel_size": 2},
}
LORA = {"lora": {"rank": 2, "alpha": 16, "targets": ["mamba", "value"]}}
EXPERTS = {"moe_num_experts": 2, "ffn_config": ["none", "moe"], "moe_router_type": "topk", "moe_aux_loss_weight": 0.1}


@pytest.mark.slow
@pytest.mark.parametrize(
    "variants",
    [
        pytest.param({"dpo": {}}, id="dpo"),
        pytest.param({"kto": {}, "rm": LORA}, id="others", marks=pytest.mark.wide),
        pytest.param({"dpo": LORA | EXPERTS}, id="experts", marks=pytest.mark.wide),
    ],
)
def test_layouts_go_on_from_one_process_with_no_cache(tmp_path, variants):
    """Each resumes at step 1, so it must put the reference's weights in place of its own, and take them out again."""
    runs, expected = {}, {}
    for objective, others in variants.items():
        base = tmp_path / f"{objective}-base"
        train_here(tmp_path, "base", **others | {"lora": None}, train_iters=1, seq_length=40, save=base)
        keys = run_keys(tmp_path, objective, eval_iters=1, load=base, finetune=True, **others)
        whole = curves(
            train_here(tmp_path, objective, **keys, save=tmp_path / f"{objective}-saved", extra_save_iters=[1])
        )
        for layout, own in LAYOUTS.items():
            name = f"{objective}-{layout}"
            start = {"load": tmp_path / f"{objective}-saved/global_step1", "data_cache_dir": tmp_path / f"{name}-cache"}
            runs[name] = keys | own | start | {"finetune": False}
            expected[name] = {key: values[key.startswith("train/") :] for key, values in whole.items()}
    train_on_ranks(2, tmp_path, runs)
    for name, values in expected.items():
        assert_follows(tmp_path / name, values)


@pytest.mark.slow
@pytest.mark.wide
@pytest.mark.parametrize(("objective", "layout"), [("dpo", "tensor"), ("kto", "zero3"), ("rm", "pipeline")])
def test_verify(tmp_path, objective, layout):
    config = write_config(tmp_path, **run_keys(tmp_path, objective) | LAYOUTS[layout])
    report = json.loads(command("verify", config, "--nproc", 2, "--steps", 2, "--json", cwd=tmp_path).stdout)
    assert report["agrees"]
