import json
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import megatron_lite as ml
from megatron_lite.inference.decoding import Decoder, Prompt
from megatron_lite.inference.predictor import Predictor
from tests.interop.models import run
from tests.support import ROOT, on_ranks, python, series, write_config

GUIDE = (ROOT / "docs/python-api.md").read_text()
PLUGIN_GUIDE = (ROOT / "docs/plugins.md").read_text()
MIXED = {"attention_config": ["shift", "global"], "train_iters": 3}


class Shift(nn.Module):
    """Ordinary parameters, no FLOP count, and no thought for decoding or for documents."""

    def __init__(self, build):
        super().__init__()
        self.mix = nn.Linear(build.config.hidden_size, build.config.hidden_size)
        self.gain = nn.Parameter(torch.full((1,), 3.0))

    def forward(self, x, context):
        previous = F.pad(x.unflatten(0, context.shape), (0, 0, 1, -1)).flatten(0, 1)
        return x + self.gain * self.mix(previous)


@pytest.fixture
def shift():
    ml.register_block_type("shift", Shift)


def train_with_shift(configs):
    from tests.ranks import train_each

    ml.register_block_type("shift", Shift)
    train_each(configs)


def test_importing_and_reading_a_config_load_no_torch():
    python("-c", "import sys, megatron_lite as m; m.load_config('demo'); assert 'torch' not in sys.modules")
    assert all(getattr(ml, name) and re.search(rf"`{name}\b", GUIDE + PLUGIN_GUIDE) for name in ml.__all__)


def test_a_registered_block_starts_from_its_own_seeded_values(shift, tmp_path):
    def weights(**keys):
        return ml.build_model(ml.load_config(write_config(tmp_path, **MIXED | keys))).state_dict()

    first, name = weights(attention_config=["shift"] * 2), "blocks.0.mix.weight"
    assert first["blocks.0.gain"] == 3 and 0.17 < first[name].abs().max() <= 32**-0.5
    assert torch.equal(first[name], weights()[name])
    assert not torch.equal(first[name], weights(seed=2)[name])
    assert not torch.equal(first[name], first["blocks.1.mix.weight"])


def test_a_registered_block_trains_loads_and_decodes(shift, tmp_path, capsys):
    config = ml.load_config(write_config(tmp_path, **MIXED, save=tmp_path / "saved"))
    ml.train(config)
    rows = torch.tensor(json.loads(run(capsys, "batch", tmp_path / "run.yml", "--step", 1).out))
    fresh, trained = ml.build_model(config), ml.load_model(tmp_path / "saved")
    loss = F.cross_entropy(fresh(rows[:, :-1]).flatten(0, 1), rows[:, 1:].flatten())
    loss.backward()
    assert series(tmp_path / "run")[0] == pytest.approx(loss.item(), rel=1e-5)
    norm = nn.utils.get_total_norm([weight.grad for weight in fresh.parameters()])
    assert series(tmp_path / "run", "train/grad_norm")[0] == pytest.approx(norm.item(), rel=1e-4)
    assert not torch.equal(trained.blocks["0"].mix.weight, fresh.blocks["0"].mix.weight)

    prompts = [Prompt(ml.load_tokenizer(tmp_path / "saved").encode(text), 4) for text in ("1", "12 times")]
    for prompt, result in zip(prompts, Decoder(Predictor(trained), keep_logits=True)(prompts), strict=True):
        expected = trained(torch.tensor([[*prompt.tokens, *result.tokens]]))[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.stack(result.logits), expected.detach())
    with pytest.raises(ml.UserError, match="torchrun"):
        ml.train(config, nproc=2)


@pytest.mark.slow
def test_a_registered_block_trains_alike_on_two_tensor_ranks(shift, tmp_path):
    ml.train(ml.load_config(write_config(tmp_path, "alone", **MIXED)))
    on_ranks(2, "tests.test_api:train_with_shift", [write_config(tmp_path, "split", **MIXED, model_parallel_size=2)])
    for metric in ("train/lm_loss", "train/grad_norm"):
        assert series(tmp_path / "split", metric) == pytest.approx(series(tmp_path / "alone", metric), rel=1e-4)


@pytest.mark.slow
def test_the_guides_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_config(tmp_path, "my-run", train_iters=2)
    exec("\n".join(re.findall(r"```python\n(.*?)```", GUIDE, re.DOTALL)), {})
    assert (tmp_path / "checkpoints/global_step2").is_dir() and (tmp_path / "shifted/global_step2").is_dir()
