"""The running average of the weights, against the mean of each step's checkpoint. test_muon.py has its layouts."""

import json

import pytest
import torch
import yaml
from safetensors.torch import load_file

import megatron_lite as ml
from megatron_lite.checkpoint import EMA, WEIGHT, Checkpoint
from megatron_lite.inference.tasks import flat_metrics
from megatron_lite.planning.memory import peak_memory
from megatron_lite.planning.plan import _checkpoint_bytes, make_plan
from megatron_lite.planning.workload import ModelStatistics, Workload
from megatron_lite.training.trainer import Trainer
from megatron_lite.utils.notices import forget_notices, notices_so_far
from tests.inference.conftest import task_folder  # noqa: F401
from tests.inference.test_during_training import recorded, without_errors
from tests.interop.models import run as verb
from tests.support import ROOT, TINY, series, train_here, write_config, write_corpus
from tests.training.test_muon import BF16, zero
from tests.verification.running import reports

RUN = {
    "attention_config": ["global", "global"],
    "mamba_inner_func_fusion": None,
    "lr_decay_style": "constant",
    "warmup": 0,
    "train_iters": 4,
    "train_batch_size": 4,
    "train_micro_batch_size_per_gpu": None,
    "checkpoint_factor": 1,
    "ema_decay": 0.75,
}
EXPERTS = {"ffn_config": ["mlp", "moe"], "moe_num_experts": 4, "moe_router_type": "sigmoid", "moe_ffn_hidden_size": 8}
EXPERTS |= {"moe_bias_update_rate": 0.01}
VALIDATED = {"eval_iters": 1, "eval_interval": 2}


def run(folder, name="run", **keys):
    forget_notices()
    return train_here(folder, name, **RUN | {"save": folder / f"{name}-saved"} | keys)


def saved(folder, name, step):
    return Checkpoint.open(folder / f"{name}-saved/global_step{step}")


def assert_is_mean(checkpoint, steps, decays):
    """`steps` are the checkpoints after each update, and `decays` those of these updates."""
    shares = torch.tensor(decays, dtype=torch.float64)
    shares = torch.stack([(1 - each) * shares[index + 1 :].prod() for index, each in enumerate(shares)])
    names = [name for name in checkpoint.shapes if EMA in checkpoint.kinds_of(name)]
    assert names
    for name in names:
        mean = sum(share * each.read(name).double() for share, each in zip(shares, steps, strict=True)) / shares.sum()
        torch.testing.assert_close(checkpoint.read(name, EMA), mean.float(), atol=1e-6, rtol=1e-6)
    return names


@pytest.fixture(scope="module")
def trunk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ema")
    run(folder, **VALIDATED, valid_sets={"own": write_corpus(folder, "own.jsonl", 8)})
    return folder


def test_it_is_the_weighted_mean_and_leaves_the_run_alone(trunk):
    steps = [saved(trunk, "run", step) for step in range(1, 5)]
    assert assert_is_mean(steps[-1], steps, [0.75] * 4) == list(steps[-1].shapes)
    plain = run(trunk, "plain", **VALIDATED, ema_decay=None)
    for metric in ("train/lm_loss", "validation/lm_loss", "test/lm_loss"):
        assert series(trunk / "run", metric) == series(plain, metric)
    assert len(series(trunk / "run", "validation_ema/lm_loss")) == 2 and series(trunk / "run", "test_ema/lm_loss")
    without = saved(trunk, "plain", 4)
    assert without.kinds == {WEIGHT, "exp_avg", "exp_avg_sq"} and not list(without.path.glob("ema*"))
    with pytest.raises(ml.UserError, match="holds no running average"):
        ml.load_model(without.path, ema=True)


def test_the_verbs_read_it(trunk, capsys):
    checkpoint, folder = saved(trunk, "run", 4), trunk / "run-saved"
    for flags, metric in (([], "validation"), (["--ema"], "validation_ema")):
        verb(capsys, "eval", folder, *flags, "--data", trunk / "own.jsonl", "--output", trunk / "eval.json")
        (result,) = json.loads((trunk / "eval.json").read_text())["data"].values()
        assert result["loss"] == pytest.approx(series(trunk / "run", f"{metric}/own/lm_loss")[-1], rel=1e-5)

    verb(capsys, "export", folder, trunk / "hf", "--ema", "--no-check")
    exported = load_file(next((trunk / "hf").glob("*.safetensors")))["gpt_neox.embed_in.weight"]
    assert torch.equal(exported, checkpoint.read("embedding.weight", EMA))

    verb(capsys, "average", folder, "--ema", "--output", trunk / "mean")
    averaged = ml.load_model(folder, ema=True).state_dict()
    torch.testing.assert_close(ml.load_model(trunk / "mean").state_dict(), averaged, atol=0, rtol=0)
    sampling = ("--prompt", "1 times", "--max-tokens", 24, "--temperature", 1)
    texts = [verb(capsys, "generate", *each, *sampling) for each in ([folder, "--ema"], [trunk / "mean"], [folder])]
    assert texts[0].out == texts[1].out != texts[2].out

    facts = json.loads(verb(capsys, "inspect", folder, "--json").out)
    assert facts["ema"] == {"decay": 0.75, "half_life": None, "updates": 4} and EMA not in facts["optimizer_state"]
    assert "over 4 updates, with ema_decay 0.75" in verb(capsys, "inspect", folder).out
    assert "the running average in" in verb(capsys, "inspect", trunk / "mean").out


def test_a_resume_can_end_it_begin_it_and_change_it(trunk):
    run(trunk, "off", load=saved(trunk, "run", 1).path, ema_decay=None, exit_interval=2)
    assert any("ends there" in each for each in notices_so_far()) and EMA not in saved(trunk, "off", 2).kinds
    run(trunk, "on", load=trunk / "off-saved", no_save_optim=True)
    assert any("begins after its step" in each for each in notices_so_far())
    steps = [saved(trunk, "on", step) for step in (3, 4)]
    assert_is_mean(steps[-1], steps, [0.75] * 2)

    run(trunk, "other", load=steps[0].path, ema_decay=0.5)
    told = " ".join(notices_so_far())
    assert "ema_decay was 0.75 and is now 0.5" in told and "moments start anew" in told
    assert_is_mean(last := saved(trunk, "other", 4), [steps[0], last], [0.75, 0.5])


def test_under_lora_it_holds_the_adapters_and_a_new_stage_begins_it_anew(trunk):
    run(
        trunk,
        "lora",
        load=trunk / "run-saved",
        finetune=True,
        lora={"rank": 2, "alpha": 2, "targets": "query"},
        train_iters=2,
    )
    steps = [saved(trunk, "lora", step) for step in (1, 2)]
    names = assert_is_mean(steps[-1], steps, [0.75] * 2)
    assert all(".lora." in name for name in names)
    layer = "blocks.0.attention.qkv"
    A, B = (steps[-1].read(f"{layer}.lora.0.{each}", EMA) for each in "AB")
    merged = ml.load_model(steps[-1].path, ema=True).state_dict()[f"{layer}.weight"]
    torch.testing.assert_close((merged - saved(trunk, "run", 4).read(f"{layer}.weight"))[: len(B)], B @ A)


def test_a_half_life_in_tokens_follows_the_batch_and_passes_over_a_skipped_step(tmp_path, monkeypatch):
    accepts = Trainer._accepts
    monkeypatch.setattr(Trainer, "_accepts", lambda self, step, *rest: step != 2 and accepts(self, step, *rest))
    keys = EXPERTS | {"ema_decay": None, "ema_half_life": "128 tokens", "load": tmp_path / "run-saved"}
    run(tmp_path, **keys, exit_interval=3)
    run(tmp_path, **keys, train_batch_size=8)
    steps = [saved(tmp_path, "run", step) for step in (1, 3, 4)]
    names = assert_is_mean(steps[-1], steps, [0.5**0.5, 0.5**0.5, 0.5])
    assert any("router" in name and "bias" in name for name in names)


def test_a_rollback_takes_it_back_too(tmp_path, monkeypatch):
    """Step 4 is a spike once, and the newest checkpoint is that of step 2."""
    calls = []

    def judge(spikes, *_):
        calls.append(None)
        spikes.in_a_row = int(len(calls) == 4)
        return bool(spikes.in_a_row)

    run(tmp_path, "plain", train_iters=3)
    monkeypatch.setattr("megatron_lite.training.guards.SpikeHistory.judge", judge)
    run(tmp_path, rollback_after_spikes=1, checkpoint_factor=2)
    last = saved(tmp_path, "run", 4)
    assert len(calls) == 6
    assert_is_mean(last, [*(saved(tmp_path, "plain", step) for step in (1, 2, 3)), last], [0.75] * 4)


def test_plan_counts_it(trunk):
    def planned(**keys):
        args = ml.load_config(write_config(trunk, "planned", **RUN | zero(1) | keys))
        statistics = ModelStatistics(args, torch.device("cuda"))
        return peak_memory(Workload.of(statistics, args, 2)).kinds["optimizer"], _checkpoint_bytes(statistics)

    checkpoint = saved(trunk, "run", 4)
    size = sum(checkpoint.read(name, EMA).nbytes for name in checkpoint.shapes)
    (memory, disk), (plain_memory, plain_disk) = planned(), planned(ema_decay=None)
    assert (memory - plain_memory, disk - plain_disk) == (size / 2, size)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ema_half_life": 5}, "keep one"),
        ({"ema_decay": None, "ema_half_life": "0 tokens"}, "above 0"),
        ({"ema_decay": None, "ema_half_life": 0.999}, "set ema_decay: 0.999"),
        ({"ema_decay": None, "ema_half_life": 2.5}, "whole number of steps, or an amount"),
        ({"ema_decay": 1}, "less than 1"),
        ({"ema_decay": None, "use_ema": True, "eval_tasks": "cloze"}, "keeps no average"),
    ],
)
def test_mistakes_are_named(tmp_path, keys, message):
    with pytest.raises(ml.UserError, match=message):
        ml.load_config(write_config(tmp_path, **RUN | keys)).check_trainable(1)


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"ema_half_life": 1e9}, "ema_half_life gives the running average a half-life of 1,000,000,000 steps"),
        (
            {"ema_decay": 0.999},
            "ema_decay gives the running average a half-life of 693 steps, and the whole run has 600",
        ),
        ({"ema_decay": 0.998}, None),
        ({"ema_half_life": "1000 tokens"}, None),
    ],
)
def test_plan_points_out_a_half_life_that_outlasts_the_run(keys, expected):
    make_plan(ml.load_config([], TINY | {"train_iters": 600} | keys))
    said = "".join(each for each in notices_so_far() if "half-life" in each)
    assert expected in said if expected else not said


def test_a_stored_sample_with_muon_and_an_average_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus(tmp_path, documents=8)
    first = Checkpoint.open(ROOT / "tests/checkpoint/samples/muon-and-ema")
    keys = (
        dict.fromkeys(TINY) | yaml.safe_load(first.config_files["run.yml"]) | {"optimizer": first.config["optimizer"]}
    )
    train_here(tmp_path, **keys | {"save": "unbroken"})
    train_here(tmp_path, **keys | {"load": first.path, "log_dir": "resumed"})
    last, unbroken = Checkpoint.open("saved"), Checkpoint.open("unbroken")
    assert_is_mean(last, [first, last], [0.75] * 2)
    name = "blocks.0.mlp.up.weight:0:momentum"
    torch.testing.assert_close(last.read(name, "momentum"), unbroken.read(name, "momentum"), atol=1e-7, rtol=1e-3)


@pytest.mark.wide
def test_it_is_fp32_beside_bf16_master_weights(tmp_path):
    keys = BF16 | VALIDATED | {"pure_bf16": True}
    log_dir = run(tmp_path, **keys)
    steps = [saved(tmp_path, "run", step) for step in range(1, 5)]
    assert_is_mean(steps[-1], steps, [0.75] * 4)
    assert series(log_dir) == series(run(tmp_path, "plain", **keys, ema_decay=None))


@pytest.mark.slow
@pytest.mark.wide
def test_tasks_during_training_can_use_it(tmp_path, task_folder, capsys):  # noqa: F811
    log_dir = run(tmp_path, eval_tasks="cloze", eval_include_path=[task_folder], use_ema=True)
    scores = []
    for flags in (["--ema"], []):
        options = ("--tasks", "cloze", "--include-path", task_folder, "--output", tmp_path / "verb.json")
        verb(capsys, "eval", tmp_path / "run-saved", *flags, *options)
        scores.append(without_errors(flat_metrics(json.loads((tmp_path / "verb.json").read_text()))))
    assert without_errors(recorded(log_dir)[4]) == pytest.approx(scores[0], rel=1e-4) != scores[1]


@pytest.mark.slow
@pytest.mark.wide
def test_verify_finds_an_average_that_is_wrong(tmp_path):
    keys = RUN | EXPERTS | {"num_layers": 2}
    results = reports(1, tmp_path, {"healthy": keys, "faulty": keys | {"fault": "average_lags"}})
    assert results["healthy"]["agrees"] and "ema" in results["healthy"]["checks"]
    assert results["faulty"]["first_difference"]["check"] == "ema"
