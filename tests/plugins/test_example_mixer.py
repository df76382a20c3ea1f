"""examples/min_gru.py, with no edit to the package."""

import json
import shutil

import pytest
import torch

import megatron_lite as ml
from megatron_lite.checkpoint import Checkpoint
from megatron_lite.inference.decoding import Decoder, Prompt
from megatron_lite.inference.predictor import Predictor
from megatron_lite.model import Context
from tests.interop.models import run
from tests.support import ROOT, command, series, train_here, write_config

PLUGIN = ROOT / "examples/min_gru.py"
MODEL = {
    "attention_config": ["min_gru", {"type": "min_gru", "min_gru_expansion": 1}],
    "min_gru_expansion": 3,
    "document_masking": True,
    "train_iters": 4,
}


@pytest.fixture
def trained(tmp_path):
    ml.load_plugin(PLUGIN)
    train_here(tmp_path, "alone", **MODEL, save=tmp_path / "saved", checkpoint_factor=2)
    return tmp_path / "saved"


def test_it_is_the_recurrence_of_the_paper(tmp_path):
    ml.load_plugin(PLUGIN)
    config = ml.load_config(write_config(tmp_path, **MODEL, min_gru_forget_bias=-0.5))
    mixer, x = ml.build_model(config).blocks["0"].mixer, torch.randn(13, 32)
    documents = torch.tensor([[0] * 5 + [1] * 8], dtype=torch.int32)
    gates, candidates = (x.double() @ mixer.in_proj.weight.double().T).split(96, dim=1)
    h, expected = 0, []
    for token, (gate, candidate) in enumerate(zip(gates, candidates, strict=True)):
        forget = torch.sigmoid(gate - 0.5)
        h = forget * h * (token != 5) + (1 - forget) * candidate
        expected.append(mixer.out_proj.weight.double() @ h)
    torch.testing.assert_close(mixer(x, Context((1, 13), documents)), torch.stack(expected).float())


@pytest.mark.slow
def test_four_ranks_match_one_process_and_their_checkpoint_names_the_plugin(trained, tmp_path):
    layout = {"model_parallel_size": 2, "pipe_parallel_size": 2, "save": tmp_path / "split-saved"}
    command("train", write_config(tmp_path, "split", **MODEL | layout), "--plugin", PLUGIN, "--nproc", 4)
    for metric in ("train/lm_loss", "train/grad_norm"):
        assert series(tmp_path / "split", metric) == pytest.approx(series(tmp_path / "alone", metric), rel=1e-5)

    refusal = command("generate", layout["save"], expect=2).stderr
    assert f"needs the mixer 'min_gru': add --plugin {PLUGIN}" in refusal and "Traceback" not in refusal
    generated = command("generate", layout["save"], "--plugin", PLUGIN, "--prompt", "12 times", "--max-tokens", 4)
    assert generated.stdout and "no decoding state" not in generated.stderr


def test_it_resumes_and_takes_lora(trained, tmp_path):
    shutil.rmtree(trained / "global_step4")
    keys = MODEL | {"load": trained / "global_step2"}
    resumed = train_here(tmp_path, "resumed", **keys, min_gru_forget_bias=3.0)
    assert series(resumed)[-2:] == series(tmp_path / "alone")[2:]
    with pytest.raises(ml.UserError, match=r"another model: min_gru_expansion was \[3, 1\]"):
        train_here(tmp_path, "wider", **keys | {"min_gru_expansion": 4})

    train_here(tmp_path, "lora", **keys, finetune=True, save=tmp_path / "tuned", lora={"rank": 2, "targets": "min_gru"})
    base, tuned = Checkpoint.open(trained), Checkpoint.open(tmp_path / "tuned")
    name = "blocks.1.mixer.out_proj"
    assert torch.equal(tuned.read(f"{name}.weight"), base.read(f"{name}.weight"))
    assert tuned.read(f"{name}.lora.0.B").any()


def test_it_decodes_padded_prompts_from_a_state_of_fixed_size(trained, tmp_path, capsys):
    model, tokenizer = ml.load_model(trained), ml.load_tokenizer(trained)
    prompts = [Prompt(tokenizer.encode(text), tokens) for text, tokens in (("1", 2), ("12 times", 12))]
    for prompt, result in zip(prompts, Decoder(Predictor(model), keep_logits=True)(prompts), strict=True):
        expected = model(torch.tensor([[*prompt.tokens, *result.tokens]]))[0, len(prompt.tokens) - 1 : -1]
        torch.testing.assert_close(torch.stack(result.logits), expected.detach())
    model(torch.ones(2, 7, dtype=torch.long), cache=(cache := ml.DecodingCache()))
    assert {name: values.shape for name, values in cache.states[0].items()} == {"h": (2, 1, 96)}

    refusal = run(capsys, "export", trained, tmp_path / "hf", "--plugin", PLUGIN, expect=2).err
    assert "no class for a plugin's 'min_gru' layers" in refusal and not (tmp_path / "hf").exists()


def test_plan_counts_it_and_checks_its_sizes(capsys):
    def parameters(*options):
        return json.loads(run(capsys, *plan, "--json", *options).out)["parameters"]

    plan = ("plan", PLUGIN.with_suffix(".yml"), "--plugin", PLUGIN)
    assert parameters("--set", "min_gru_expansion=3") - parameters() == 3 * 128 * 128 + 128
    assert "min_gru_expansion: 2" in run(capsys, *plan).out
    refusal = run(capsys, *plan, "--set", "model_parallel_size=3", expect=2).err
    assert "the width of min_gru is 256" in refusal
    assert "min_gru_expansion (--set" in run(capsys, *plan, "--set", "min_gru_expansion=0", expect=2).err
