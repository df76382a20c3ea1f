"""`verify` on the example mixer, and on copies of it with one line changed."""

import json

import pytest
import torch

import megatron_lite as ml
from megatron_lite.verification.layers import check_registered_layers
from megatron_lite.verification.tolerances import first_fault, judge
from tests.support import ROOT, command, write_config

EXAMPLE = (ROOT / "examples/min_gru.py").read_text()
MODEL = {"attention_config": ["global", "min_gru"], "train_batch_size": 4, "model_parallel_size": 2}
FAULTS = {
    "look-ahead": ("(1 - forget) * candidate", "(1 - forget) * (candidate + 0.01 * F.pad(candidate, (0, 0, -1, 1)))"),
    "look-ahead in training": ("* candidate", "* (candidate + self.training * F.pad(candidate, (0, 0, -1, 1)))"),
    "state after many tokens": ("= h[:, -1:].clone()", "= (h[:, :1] if context.past else h[:, -1:]).clone()"),
    "a number in the state": ("= h[:, -1:].clone()", '= h[:, -1:].clone(); context.state["n"] = 1'),
    "chunk mean": ("(1 - forget) * candidate", "(1 - forget) * (candidate - candidate.mean(1, keepdim=True))"),
    "batch mean": ("(1 - forget) * candidate", "(1 - forget) * (candidate - candidate.mean(0, keepdim=True))"),
    "stale cache": ('context.state["h"] = h[:, -1:].clone()', 'context.state.setdefault("h", h[:, -1:].clone())'),
    "one token a call": ("h + decay * context", "h + forget * context"),
    "no boundaries": ("forget = forget * (documents", "_ = (documents"),
    "no all-reduce": ("self.out_proj(h.to(x.dtype))", "F.linear(h.flatten(0, 1), self.out_proj.weight)"),
    "no gradient all-reduce": ("self.in_proj.from_stream(x)", "self.in_proj(x)"),
}


def plugin(folder, fault=None):
    old, new = FAULTS.get(fault, ("", ""))
    assert old in EXAMPLE
    (folder / "mixer.py").write_text(EXAMPLE.replace(old, new) if fault else EXAMPLE)
    return folder / "mixer.py"


@pytest.mark.parametrize(
    ("fault", "check"),
    [
        (None, None),
        ("look-ahead", "causal"),
        ("look-ahead in training", "causal"),
        ("state after many tokens", "cache"),
        ("chunk mean", "causal"),
        ("batch mean", "rows"),
        ("stale cache", "cache"),
        ("one token a call", "cache"),
        ("no boundaries", "documents"),
    ],
)
def test_each_property_is_checked(tmp_path, fault, check):
    ml.load_plugin(plugin(tmp_path, fault))
    model = ml.build_model(ml.load_config(write_config(tmp_path, **MODEL, init_method_std=0.02)))
    findings = judge(check_registered_layers(model, 16), "bfloat16")
    assert {each.check for each in findings} == {"causal", "rows", "documents", "cache"}
    first = first_fault(findings, ["embedding", "blocks.0", "blocks.1"])
    assert (first and (first[0].check, first[1])) == (check and (check, "blocks.1"))


def test_a_state_that_is_no_tensor_is_named(tmp_path):
    ml.load_plugin(plugin(tmp_path, "a number in the state"))
    with pytest.raises(ml.UserError, match=r"'min_gru' keeps context.state\['n'\]"):
        check_registered_layers(ml.build_model(ml.load_config(write_config(tmp_path, **MODEL))), 16)


def test_sound_layers_without_a_state_or_beside_built_in_mixers_pass(tmp_path):
    class Square(ml.Sublayer):
        def __init__(self, build):
            super().__init__()
            self.out = torch.nn.Linear(32, 32)
            self.register_buffer("steps", torch.zeros(()))

        def forward(self, x, context):
            self.steps += self.training
            return torch.nn.functional.dropout(self.out(x).square(), 0.5, self.training) + self.steps

    class Sum(Square):
        def forward(self, x, context):
            return self.out(x).unflatten(0, context.shape).cumsum(1).flatten(0, 1)

    ml.register_ffn("square", Square)
    ml.register_mixer("sum", Sum)
    keys = {"num_layers": 4, "attention_config": ["sum", "global", "mamba", "none"], "ffn_config": "square"}
    model = ml.build_model(ml.load_config(write_config(tmp_path, **keys, hidden_dropout=0.1, attention_dropout=0.1)))
    findings = judge(check_registered_layers(model, 16), "fp32")
    assert model.blocks["0"].mlp.steps == 0
    assert len({each.name for each in findings}) == 4 and all(each.agrees for each in findings)


def verify(folder, fault, *options, **keys):
    config, file = write_config(folder, **MODEL | keys), plugin(folder, fault)
    arguments = ("verify", config, "--plugin", file, "--nproc", 2, "--steps", 1, *options)
    return command(*arguments, expect=int(fault is not None), cwd=folder).stdout


@pytest.mark.slow
@pytest.mark.wide
def test_the_example_agrees_in_bfloat16_under_sequence_parallelism_and_no_callback_runs(tmp_path):
    (tmp_path / "callback.py").write_text(
        "import megatron_lite as ml\nclass Fails(ml.Callback):\n  on_start = None\nml.register_callback('fails', Fails)"
    )
    keys = {"sequence_parallel": True, "document_masking": True, "precision": "bfloat16", "force_precision": True}
    report = json.loads(verify(tmp_path, None, "--json", "--plugin", "callback.py", **keys))
    assert report["agrees"] and {"causal", "rows", "documents", "cache"} < set(report["checks"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("look-ahead", "depends on later tokens"),
        pytest.param("stale cache", "other outputs with context.state", marks=pytest.mark.wide),
        pytest.param("no all-reduce", "layer outputs", marks=pytest.mark.wide),
        pytest.param("no gradient all-reduce", "gradients", marks=pytest.mark.wide),
    ],
)
def test_the_command_names_the_faulty_layer(tmp_path, fault, words):
    verdict = verify(tmp_path, fault).splitlines()[-1]
    assert "The first layer that disagrees is blocks.1." in verdict and words in verdict
