"""Whole runs, held to a plain PyTorch loop over transformers' models, which starts from the run's own step 0."""

import math

import pytest
import torch
import torch.nn.functional as F

from megatron_lite.checkpoint import Checkpoint
from megatron_lite.config import load_config
from megatron_lite.training.lookup import batch_of_step
from tests.model.building import load, twin_in_transformers
from tests.support import series, train_here, train_on_ranks

MODELS = {
    "mamba": {"attention_config": ["mamba"] * 2, "norm": "rmsnorm", "no_weight_tying": True},
    "neox": {"attention_config": ["global"] * 2, "gpt_j_residual": True, "rotary_pct": 0.5},
}
RUN = {"train_iters": 20, "warmup": 0.2, "min_lr": 1e-3, "weight_decay": 0.5, "extra_save_iters": [0]}


def plain_loop(folder, name, decays=None, optimizer=None, mask=None, z_loss=0.0, clip=0.25, steps=20):
    """The metrics of `steps` steps, with RUN's schedule written out."""
    args, start = load_config(folder / f"{name}.yml"), Checkpoint.open(folder / f"{name}-saved/global_step0")
    model, translate = twin_in_transformers(args.model)
    load(model, translate({each: start.read(each) for each in start.shapes}))
    decays = decays or (lambda name, weight: weight.dim() > 1 and "A_log" not in name)
    groups = [{"params": [each], "weight_decay": 0.5 * decays(name, each)} for name, each in model.named_parameters()]
    optimizer = optimizer(groups) if optimizer else torch.optim.AdamW(groups, betas=(0.9, 0.95), eps=1e-3)

    metrics = {"train/lm_loss": [], "train/grad_norm": [], "train/z_loss": [], "train/logit_mean": []}
    for done in range(steps):
        rows = torch.tensor(batch_of_step(args, done + 1, None)[0])
        counted = mask(rows) if mask else torch.ones_like(rows[:, 1:], dtype=torch.bool)
        logits = model(rows[:, :-1]).logits[counted]
        loss, extra = F.cross_entropy(logits, rows[:, 1:][counted]), z_loss * logits.logsumexp(-1).square().mean()
        (loss + extra).backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
        for group in optimizer.param_groups:
            cosine = 1e-3 + 9e-3 * (1 + math.cos(math.pi * (done - 4) / 16)) / 2
            group["lr"] = 1e-2 * max(1, done) / 4 if done <= 4 else cosine
        optimizer.step()
        optimizer.zero_grad()
        for values, value in zip(metrics.values(), (loss, norm, extra, logits.mean()), strict=True):
            values.append(value.item())
    return metrics


def assert_follows(log_dir, expected, tolerance=1e-4, names=("train/lm_loss", "train/grad_norm")):
    for name in names:
        assert series(log_dir, name) == pytest.approx(expected[name], rel=tolerance), (log_dir.name, name)


@pytest.mark.slow
@pytest.mark.parametrize("model", MODELS)
@pytest.mark.wide
def test_every_zero_stage_and_precision(tmp_path, model):
    keys = RUN | MODELS[model] | {"force_precision": True, "train_micro_batch_size_per_gpu": 4}
    train_here(tmp_path, "alone", **keys, save=tmp_path / "alone-saved")
    expected = plain_loop(tmp_path, "alone")
    assert min(expected["train/grad_norm"]) > 0.25, "clipping must be active"
    assert_follows(tmp_path / "alone", expected)

    keys["fp16"] = {"initial_scale_power": 10}
    runs = {
        f"{precision}-{stage}": keys | {"precision": precision, "zero_optimization": {"stage": stage}}
        for precision in ("fp32", "bfloat16", "fp16")
        for stage in range(4)
    }
    train_on_ranks(2, tmp_path, runs)
    for name in runs:
        assert_follows(tmp_path / name, expected, 1e-4 if "fp32" in name else 0.03)
    assert series(tmp_path / "bfloat16-1") != pytest.approx(expected["train/lm_loss"], rel=1e-5)


class PlainLion(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            (weight,) = group["params"]
            mean = self.state[weight].get("mean", 0)
            weight -= group["lr"] * ((0.8 * mean + 0.2 * weight.grad).sign() + group["weight_decay"] * weight)
            self.state[weight]["mean"] = 0.7 * mean + 0.3 * weight.grad


CASES = {
    "everything decays": ({"no_weight_decay": []}, {"decays": lambda name, weight: True}),
    "the embedding does not": ({"no_weight_decay": "embedding"}, {"decays": lambda name, weight: "embed" not in name}),
    "no clipping": ({"gradient_clipping": 0}, {"clip": math.inf}),
    "eod inputs": ({"eod_mask_loss": True}, {"mask": lambda rows: rows[:, :-1] != 0}),
    "masked targets": ({"masked_target_ids": [0, 32]}, {"mask": lambda rows: rows[:, 1:] % 32 != 0}),
    "adam's defaults": (
        {"optimizer": {"type": "cpu_adam", "params": {"lr": 1e-2}}},
        {"optimizer": torch.optim.AdamW},
    ),
    "sgd": (
        {
            "optimizer": {"type": "sgd", "params": {"lr": 1e-2, "momentum": 0.8}},
            "weight_decay": 0,
            "gradient_clipping": 9,
        },
        {"optimizer": lambda groups: torch.optim.SGD(groups, momentum=0.8), "decays": lambda *_: False, "clip": 9},
    ),
    "lion": ({"optimizer": {"type": "Lion", "params": {"lr": 1e-2, "betas": [0.8, 0.7]}}}, {"optimizer": PlainLion}),
    "z-loss": ({"z_loss": 0.05, "log_logit_mean": True}, {"z_loss": 0.05}),
}


@pytest.mark.parametrize("case", CASES)
def test_loss_and_optimizer_keys(tmp_path, case):
    keys, plain = CASES[case]
    log_dir = train_here(tmp_path, **RUN | MODELS["mamba"] | keys, save=tmp_path / "run-saved", exit_interval=6)
    expected = plain_loop(tmp_path, "run", **plain, steps=6)
    assert_follows(log_dir, expected)
    if "z_loss" in keys:
        assert_follows(log_dir, expected, 1e-3, ["train/z_loss", "train/logit_mean"])
