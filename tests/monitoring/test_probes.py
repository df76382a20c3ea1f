import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from megatron_lite.config import load_config
from megatron_lite.model import Build, Context, LanguageModel
from megatron_lite.training.lookup import batch_of_step
from tests.support import metric_lines, series, train_here, train_on_ranks

LOGS = dict.fromkeys(("log_param_norm", "log_grad_norm", "log_grad_pct_zeros", "log_optimizer_states"), True)
PROBED = {"probe_interval": 1, "train_iters": 2, "padded_vocab_size": 513, **LOGS}


def probe(log_dir, step):
    return json.loads((log_dir / "probes" / f"step-{step}.json").read_text())


def plain_first_step(config):
    """The first step's weights, gradients and layer outputs, by plain autograd on the whole batch."""
    args = load_config(config)
    model = LanguageModel(Build(args.model))
    model.allocate(torch.device("cpu"), torch.float64)
    model.fill(lambda name: model.initial_values(name, args.run.seed))
    rows = torch.tensor(batch_of_step(args, 1, 1)[0])
    context = Context((len(rows), rows.shape[1] - 1))
    x = model.embedding(rows[:, :-1], context)
    outputs = {"embedding": x}
    for depth, block in model.blocks.items():
        x = outputs[f"blocks.{depth}"] = block(x, context)
    outputs["head.norm"] = model.head.norm(x)
    torch.nn.functional.cross_entropy(model.head(x, context), rows[:, 1:].flatten()).backward()
    gradients = {name: weight.grad for name, weight in model.weights.items()}
    return {"weights": model.weights, "gradients": gradients, "activations": outputs}


def test_probes_and_norms_match_plain_autograd(tmp_path):
    log_dir = train_here(tmp_path, **PROBED | {"train_iters": 1, "no_weight_tying": True, "save": tmp_path / "save"})
    found, expected, (line,) = probe(log_dir, 1), plain_first_step(tmp_path / "run.yml"), metric_lines(log_dir)

    assert (found["version"], found["step"]) == (1, 1)
    for kind, tensors in expected.items():
        assert list(found[kind]) == list(tensors)
        for name, tensor in tensors.items():
            values, figures = tensor.detach().numpy().ravel(), found[kind][name]
            wanted = [np.linalg.norm(values), values.mean(), values.std(), values.min(), values.max()]
            got = [figures[key] for key in ("norm", "mean", "std", "min", "max")]
            assert got == pytest.approx(wanted, rel=1e-3, abs=1e-6), (kind, name)
            assert figures["count"] == values.size

    values = expected["weights"]["head.weight"].detach().numpy().ravel()
    for sign, magnitudes in (("negative", -values[values < 0]), ("positive", values[values > 0])):
        counts = np.histogram(magnitudes, 2.0 ** np.arange(-48, 26))[0]
        bins = {str(index - 48): count for index, count in enumerate(counts) if count}
        assert found["weights"]["head.weight"]["histogram"][sign] == bins

    for name, weight in expected["weights"].items():
        assert line[f"parameter_norms/{name}"] == pytest.approx(weight.norm().item(), rel=1e-5)
        assert line[f"gradient_norms/{name}"] == pytest.approx(weight.grad.norm().item(), rel=1e-3, abs=1e-6)
    unused_rows = 100 * (expected["gradients"]["embedding.weight"] == 0).double().mean().item()
    assert 50 < line["pct_grad_zeros/embedding.weight"] == pytest.approx(unused_rows)


def test_optimizer_norms_are_those_of_the_checkpoint_before_the_step(tmp_path):
    log_dir = train_here(tmp_path, train_iters=2, log_optimizer_states=True, save=tmp_path / "s", checkpoint_factor=1)
    stored = load_file(next((tmp_path / "s" / "global_step1").glob("optimizer-*.safetensors")))
    logged = {name: value for name, value in metric_lines(log_dir)[1].items() if name.startswith("optimizer_state")}

    assert "optimizer_state_norms/exp_avg_sq_embedding.weight" in logged
    assert math.hypot(*logged.values()) == pytest.approx(math.hypot(*(each.norm() for each in stored.values())), 1e-5)


def test_probing_leaves_the_losses_unchanged_and_a_resume_drops_later_probes(tmp_path):
    keys = {"train_iters": 4, "hidden_dropout": 0.1, "attention_dropout": 0.1, "checkpoint_activations": True}
    plain = train_here(tmp_path, "plain", **keys)
    keys |= {"save": tmp_path / "save", "load": tmp_path / "save", "checkpoint_factor": 2}
    probed = train_here(tmp_path, "probed", probe_interval=2, **keys, **LOGS)

    assert series(probed) == series(plain)
    assert not (plain / "probes").exists()
    assert not any("norms/" in name or "zeros/" in name for name in metric_lines(plain)[0])
    assert sorted(path.name for path in (probed / "probes").iterdir()) == ["step-2.json", "step-4.json"]

    train_here(tmp_path, "probed", probe_interval=3, iteration=2, **keys)
    assert sorted(path.name for path in (probed / "probes").iterdir()) == ["step-2.json", "step-3.json"]
    assert [path.name for path in (probed / "abandoned" / "probes").iterdir()] == ["step-4.json"]


def test_an_overflow_is_counted_and_leaves_valid_json(tmp_path):
    fp16 = {"fp16": {"enabled": True, "initial_scale_power": 40}, "force_precision": True}
    log_dir = train_here(tmp_path, probe_interval=1, train_iters=1, **fp16)

    gradient = probe(log_dir, 1)["gradients"]["embedding.weight"]
    assert gradient["not_finite"] > 0 and gradient["norm"] is None
    assert "NaN" not in (log_dir / "probes" / "step-1.json").read_text()


@pytest.mark.slow
def test_probes_mean_the_same_under_every_layout(tmp_path):
    layouts = {
        "tensor": {"model_parallel_size": 2},
        "sequence": {"model_parallel_size": 2, "sequence_parallel": True},
        "replicas": {},
        "zero2": {"zero_optimization": {"stage": 2}},
        "zero3": {"zero_optimization": {"stage": 3}},
        "pipeline": {"pipe_parallel_size": 2, "zero_optimization": {"stage": 1}},
    }
    alone = train_here(tmp_path, "alone", **PROBED)
    train_on_ranks(2, tmp_path, {name: PROBED | keys for name, keys in layouts.items()})

    expected, expected_line = probe(alone, 2), metric_lines(alone)[1]
    for layout in layouts:
        found, line = probe(tmp_path / layout, 2), metric_lines(tmp_path / layout)[1]
        for kind in ("weights", "gradients", "activations"):
            assert list(found[kind]) == list(expected[kind])
            for name, figures in expected[kind].items():
                for key in ("count", "norm", "mean", "std", "min", "max"):
                    assert found[kind][name][key] == pytest.approx(figures[key], rel=1e-3, abs=1e-6), (layout, name)
                binned = sum(sum(side.values()) for side in found[kind][name]["histogram"].values())
                assert binned + found[kind][name]["zeros"] == figures["count"]
        for name, value in expected_line.items():
            if "norms/" in name or name == "train/lm_loss":
                assert line[name] == pytest.approx(value, rel=1e-3, abs=1e-6), (layout, name)
