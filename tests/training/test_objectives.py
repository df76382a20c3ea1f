"""A user's objective and a layer's auxiliary loss, held to a plain loop in float64 and then across layouts."""

import pytest
import torch
import torch.nn.functional as F

import megatron_lite as ml
from megatron_lite.training.lookup import batch_of_step
from tests.support import metric_lines, on_ranks, series, train_here, write_config
from tests.training import objectives

STEPS, MASKED = 4, [ord(" "), ord("s")]
RUN = {"train_iters": STEPS, "lr_decay_style": "constant", "warmup": 0, "weight_decay": 0, "masked_target_ids": MASKED}
RUNS = {
    "objective": RUN | {"train_impl": "everything", "no_weight_tying": True},
    "auxiliary": RUN | {"ffn_config": "sparse_mlp", "sparsity_weight": 3.0},
}


@pytest.fixture(autouse=True)
def _registered():
    objectives.register()


def plain_loop(config):
    args = ml.load_config(config)
    model, seen, expected = ml.build_model(args, dtype=torch.float64), {}, []
    for name, module in model.named_modules():
        if name.endswith(("head.norm", "mlp.up")):
            module.register_forward_hook(lambda _, __, output, name=name: seen.__setitem__(name, output))
    optimizer = torch.optim.Adam(model.parameters(), 1e-2, (0.9, 0.95), 1e-3)
    for step in range(STEPS):
        rows = torch.tensor(batch_of_step(args, step + 1, None)[0])
        targets = rows[:, 1:].masked_fill(torch.isin(rows[:, 1:], torch.tensor(MASKED)), -100)
        logits = model(rows[:, :-1])
        if args.loss.train_impl == "everything":
            hidden = seen["head.norm"].unflatten(0, targets.shape)
            metrics = objectives.Everything.written_out(model, logits, hidden, targets, step * len(rows))
            metrics["loss"].backward()
        else:
            activations = torch.stack([seen[f"blocks.{depth}.mlp.up"].relu() for depth in (0, 1)])
            metrics = {
                "lm_loss": F.cross_entropy(logits.transpose(1, 2), targets),
                "sparsity_loss": 3.0 * activations.mean((1, 2)).sum(),
                "active_fraction": (activations > 0).double().mean(),
            }
            (metrics["lm_loss"] + metrics["sparsity_loss"]).backward()
        metrics["grad_norm"] = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.25)
        optimizer.step()
        optimizer.zero_grad()
        expected.append({name: value.item() for name, value in metrics.items()})
    return {name: [each[name] for each in expected] for name in expected[0]}


def assert_follows(log_dir, expected, tolerance=1e-4):
    for name, values in expected.items():
        loosened = 10 if name == "active_fraction" else 1  # one activation at zero is a four-thousandth of it
        assert series(log_dir, f"train/{name}") == pytest.approx(values, loosened * tolerance, 1e-5), (log_dir, name)


@pytest.mark.parametrize("name", RUNS)
def test_one_process_follows_the_plain_loop(tmp_path, name):
    expected = plain_loop(write_config(tmp_path, **RUNS[name]))
    assert min(expected["grad_norm"]) > 0.25, "clipping must be active"
    variants = {
        "two rows": {"eval_iters": 1, "probe_interval": 2},
        "eight rows": {"train_micro_batch_size_per_gpu": 8, "checkpoint_activations": True},
    }
    for variant, keys in variants.items():
        assert_follows(train_here(tmp_path, variant, **RUNS[name] | keys), expected)
    if name == "objective":
        logged = {key for line in metric_lines(tmp_path / "two rows") for key in line}
        assert {"validation/loss", "validation/margin", "test/loss"} <= logged and "train/lm_loss" not in logged


@pytest.mark.slow
@pytest.mark.wide
def test_every_layout_follows_it_too(tmp_path):
    layouts = {
        "pp": {"pipe_parallel_size": 2, "checkpoint_activations": True},
        "tp": {"model_parallel_size": 2},
        "sp": {"model_parallel_size": 2, "sequence_parallel": True, "train_micro_batch_size_per_gpu": 4},
        "zero3": {"zero_optimization": {"stage": 3}},
        "fp16": {"precision": "fp16", "force_precision": True, "fp16": {"initial_scale_power": 8}},
    }
    scores = RUN | {"train_impl": "scores", "no_weight_tying": True}
    runs = {f"{name}-{layout}": RUNS[name] | keys for name in RUNS for layout, keys in layouts.items()}
    runs |= {f"scores-{stage}": scores | {"zero_optimization": {"stage": stage}} for stage in range(4)}
    on_ranks(
        2, f"{objectives.__name__}:train_each", [write_config(tmp_path, run, **each) for run, each in runs.items()]
    )

    for name in RUNS:
        expected = plain_loop(write_config(tmp_path, **RUNS[name]))
        for layout in layouts:
            if layout == "fp16":
                expected.pop("margin", None)  # a small difference of large numbers
            assert_follows(tmp_path / f"{name}-{layout}", expected, 0.02 if layout == "fp16" else 1e-4)
    alone = train_here(tmp_path, "alone", **scores)
    for stage in range(4):
        assert_follows(
            tmp_path / f"scores-{stage}", {key: series(alone, f"train/{key}") for key in ("loss", "grad_norm")}
        )


def test_a_fine_tune_adds_the_head_and_resumes_with_it(tmp_path):
    train_here(tmp_path, "base", **RUN, save=tmp_path / "base-saved")
    keys = RUN | {
        "train_impl": "scores",
        "load": tmp_path / "base-saved",
        "finetune": True,
        "lora": {"rank": 2, "targets": "mlp"},
    }
    whole = train_here(tmp_path, "whole", **keys, save=tmp_path / "whole-saved", extra_save_iters=[0])
    for _ in range(2):
        halves = train_here(tmp_path, "halves", **keys, save=tmp_path / "halves-saved", exit_interval=2)
    assert series(halves, "train/loss") == series(whole, "train/loss")
    first, last = (ml.load_model(tmp_path / f"whole-saved/global_step{step}").head.score.weight for step in (0, STEPS))
    assert first.shape == (1, 32) and not torch.equal(first, last)


def test_mistakes_are_named(tmp_path):
    class Clashing(ml.Objective):
        def loss(self, output, batch):
            output.add_metric("grad_norm", batch.tokens)
            return -output.log_probs(batch.targets).sum()

    class Unsummed(ml.Objective):
        def loss(self, output, batch):
            return -output.log_probs(batch.targets)

    ml.register_objective("clashing", Clashing)
    ml.register_objective("unsummed", Unsummed)
    with pytest.raises(ml.UserError, match="logs 'grad_norm', which the trainer does too"):
        train_here(tmp_path, train_impl="clashing")
    with pytest.raises(ValueError, match=r"shape \(2, 16\). Return its sum"):
        train_here(tmp_path, train_impl="unsummed")
    with pytest.raises(ml.UserError, match=r"train_impl.*no such objective.*--plugin"):
        train_here(tmp_path, train_impl="contrastive")
    with pytest.raises(ml.UserError, match="head has 2 outputs"):
        train_here(tmp_path, train_impl="everything", score_head_size=3)
