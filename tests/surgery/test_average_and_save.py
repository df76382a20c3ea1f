import json

import pytest
import torch

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.cli import main
from tests.support import python, series, train_here, train_on_ranks, write_config


def average(*arguments, expect=0):
    assert main(["average", *map(str, arguments)]) == expect


def built(folder, dtype=torch.float32, **keys):
    return ml.build_model(ml.load_config(write_config(folder, **keys)), dtype=dtype)


def assert_is_mean(out, sources, weights):
    states = [ml.load_model(each, dtype=torch.float64).state_dict() for each in sources]
    result = ml.load_model(out, dtype=torch.float64).state_dict()
    assert result.keys() == states[0].keys()
    for name, values in result.items():
        mean = sum(weight * state[name] for weight, state in zip(weights, states, strict=True)) / sum(weights)
        torch.testing.assert_close(values, mean, rtol=1e-6, atol=1e-7)


@pytest.mark.slow
def test_the_average_of_different_layouts_is_the_mean_of_their_state_dicts(tmp_path, capsys):
    layouts = {
        "tp": {"model_parallel_size": 2},
        "pp": {"pipe_parallel_size": 2},
        "zero": {"zero_optimization": {"stage": 3}},
    }
    runs = {
        name: keys | {"save": tmp_path / f"save-{name}", "seed": len(str(keys)), "train_iters": 1}
        for name, keys in layouts.items()
    }
    train_on_ranks(2, tmp_path, runs)
    saves = [keys["save"] for keys in runs.values()]

    average(*saves, "--output", tmp_path / "equal")
    assert_is_mean(tmp_path / "equal", saves, [1, 1, 1])
    average(*saves, "--weights", 0, 3, 1, "--output", tmp_path / "weighted")
    assert_is_mean(tmp_path / "weighted", saves, [0, 3, 1])

    capsys.readouterr()
    assert main(["inspect", str(tmp_path / "weighted"), "--json"]) == 0
    assert [each["weight"] for each in json.loads(capsys.readouterr().out)["averaged"]] == [0, 0.75, 0.25]


def test_adapters_are_merged_first_and_16_bits_are_widened(tmp_path):
    ml.save_model(built(tmp_path, torch.bfloat16), tmp_path / "base")
    adapted = {
        "load": tmp_path / "base",
        "finetune": True,
        "lora": {"rank": 2, "targets": ["query", "mlp"]},
        "checkpoint_factor": 1,
    }
    train_here(tmp_path, train_iters=3, save=tmp_path / "save", **adapted)
    sources = [tmp_path / "base", tmp_path / "save/global_step1", tmp_path / "save/global_step3"]
    average(*sources, "--output", tmp_path / "mean")

    assert_is_mean(tmp_path / "mean", sources, [1, 1, 1])
    base, mean = Checkpoint.open(tmp_path / "base"), Checkpoint.open(tmp_path / "mean")
    assert mean.shapes == base.shapes and mean.read("embedding.weight").dtype == torch.float32
    changed = [name for name in mean.shapes if not mean.read(name).equal(base.read(name).float())]
    assert changed and "embedding.weight" not in changed


def test_unlike_models_and_bad_weights_are_refused(tmp_path, capsys):
    others = {"a": {}, "other_base": {"rotary_emb_base": 500}, "other_end": {"eod_token": "A"}}
    for name, keys in others.items():
        ml.save_model(built(tmp_path, **keys), tmp_path / name)
    a, out = tmp_path / "a", ("--output", tmp_path / "out")
    for arguments, cause in (
        ((a, tmp_path / "other_base", *out), "rotary_emb_base is 10000"),
        ((a, tmp_path / "other_end", *out), "different tokenizers"),
        ((a, a, *out, "--weights", 1), "1 numbers for 2 checkpoints"),
        ((a, a, *out, "--weights", 1, "nan"), "must be finite"),
        ((a, a, *out, "--weights", 2, -1), "not negative"),
        ((a, tmp_path / "absent", *out), "no checkpoint"),
        ((a, a, "--output", a), "exists already"),
    ):
        average(*arguments, expect=2)
        assert cause in capsys.readouterr().err
    assert not (tmp_path / "out").exists() and not list(tmp_path.glob(".*.partial"))


MEASURE = """
import re, sys
from pathlib import Path
from megatron_lite.surgery.averaging import average

def status(name):
    return 1024 * int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])

folder = Path(sys.argv[1])
average([folder / "small"] * 2, folder / "warm")
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
average([folder / "large"] * 3, folder / "mean")
print(status("VmHWM") - before)
"""


@pytest.mark.wide
def test_averaging_takes_the_memory_of_a_few_tensors(tmp_path):
    ml.save_model(built(tmp_path), tmp_path / "small")
    large = built(tmp_path, num_layers=8, hidden_size=1024, attention_config="global")
    sizes = [each.nbytes for each in large.parameters()]
    ml.save_model(large, tmp_path / "large")
    (tmp_path / "measure.py").write_text(MEASURE)
    environment = {"MALLOC_MMAP_THRESHOLD_": "65536"}  # so that freed tensors leave the process
    growth = int(python(tmp_path / "measure.py", tmp_path, env=environment).stdout)
    assert growth < 5.5 * max(sizes) < sum(sizes) / 4, (growth, max(sizes))


@pytest.mark.parametrize(("dtype", "keys"), [(torch.float32, {}), (torch.bfloat16, {"no_weight_tying": True})])
def test_a_saved_model_loads_exactly(tmp_path, dtype, keys):
    model = built(tmp_path, dtype, **keys)
    with torch.no_grad():
        for weight in model.parameters():
            weight.add_(torch.randn_like(weight))
    ml.save_model(model, tmp_path / "first")
    ml.save_model(ml.load_model(tmp_path / "first", dtype=dtype), tmp_path / "second")

    loaded = ml.load_model(tmp_path / "second", dtype=dtype).state_dict()
    torch.testing.assert_close(loaded, model.state_dict(), rtol=0, atol=0)
    assert ml.load_tokenizer(tmp_path / "second").vocab_size == 512


def test_a_saved_model_trains_on_from_its_weights(tmp_path):
    train_here(tmp_path, "first", save=tmp_path / "save")
    model = ml.load_model(tmp_path / "save")
    ml.save_model(model, tmp_path / "copy")
    with torch.no_grad():
        model.embedding.weight.zero_()
    ml.save_model(model, tmp_path / "zeroed")

    losses = {
        name: series(train_here(tmp_path, f"from-{name}", load=tmp_path / name, finetune=True, train_iters=2))
        for name in ("save", "copy", "zeroed")
    }
    assert losses["copy"] == losses["save"]
    assert losses["zeroed"][0] == pytest.approx(torch.tensor(float(model.config.vocab_size)).log().item(), rel=1e-5)


def test_a_model_that_its_config_no_longer_describes_is_refused(tmp_path):
    model = built(tmp_path, no_weight_tying=True)
    model.head.weight = torch.nn.Parameter(torch.zeros(3, 32))
    with pytest.raises(ml.UserError, match=r"head.weight has the shape \(3, 32\)"):
        ml.save_model(model, tmp_path / "out")
    tied = built(tmp_path)
    tied.head.weight = torch.nn.Parameter(torch.zeros_like(tied.head.weight))
    with pytest.raises(ml.UserError, match="no_weight_tying"):
        ml.save_model(tied, tmp_path / "out")
    assert not (tmp_path / "out").exists()
