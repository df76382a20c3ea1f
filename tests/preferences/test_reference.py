"""The reference is the weights that a run began from, whatever happens between its launches."""

import math
import shutil
import subprocess
from pathlib import Path
from unittest.mock import patch

import pytest
import torch

from megatron_lite.config import load_config
from megatron_lite.data.cache import Cache
from megatron_lite.data.preferences.reference_cache import ReferenceCache
from megatron_lite.training import train
from megatron_lite.training.reference_model import ReferenceModel
from megatron_lite.utils.errors import CheckpointError, ConfigError
from tests import forked
from tests.keys.runs import as_only_rank
from tests.preferences.cases import run_keys
from tests.support import run_record, series, train_here, write_config

SMALL = {"attention_config": ["global"], "num_layers": 1, "train_batch_size": 4, "seq_length": 40}
COMPUTING = "Computing the log-probabilities of the reference"
KILLER = """
import os, signal
import megatron_lite as ml

class Killer(ml.Callback):
    def on_step(self, step, metrics):
        if step == 3:
            os.kill(os.getpid(), signal.SIGKILL)

ml.register_callback("killer", Killer)
"""


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    train_here(folder, **SMALL, train_iters=1, save=folder / "saved")
    return folder / "saved"


@pytest.fixture
def dpo(tmp_path, base, monkeypatch):
    """Trains, and gives the losses so far."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(base, "base")

    def losses(name="run", numbers=range(80), **keys):
        start = {"load": "base", "finetune": True, "save": f"{name}-saved", "data_cache_dir": f"{name}-cache"}
        return series(train_here(tmp_path, name, **run_keys(".", "dpo", numbers, **SMALL | start | keys)), "train/loss")

    return losses


def test_a_resume_follows_the_curve_or_stops(dpo, capsys):
    whole = dpo("whole", train_iters=6, split="1,0,0")
    assert whole[0] == pytest.approx(math.log(2)) and whole[-1] < 0.6
    keys = {"train_iters": 6, "split": "1,0,0", "exit_interval": 1}
    as_neox_advises = keys | {"load": "run-saved", "finetune": False}
    dpo(**keys)

    Path("base").rename("moved")
    capsys.readouterr()
    assert dpo(**as_neox_advises) == whole[:2] and COMPUTING not in capsys.readouterr().err

    (part,) = Path("run-cache").glob("reference-*.part")
    part.write_bytes(part.read_bytes()[::-1])
    with pytest.raises(CheckpointError, match=r"base/global_step1, which is gone.*set load to where it is now"):
        dpo(**as_neox_advises)
    shutil.copytree("whole-saved/global_step6", "base/global_step1")
    with pytest.raises(CheckpointError, match="holds other weights now"):
        dpo(**as_neox_advises)
    assert dpo(**keys, load="moved") == whole[:3] and COMPUTING in capsys.readouterr().err

    shutil.rmtree("run-cache")
    shutil.rmtree("base")
    Path("moved").rename("base")
    assert dpo(**as_neox_advises | {"exit_interval": None, "init_seed": 7}) == whole


def test_a_longer_run_on_other_data_keeps_its_reference(dpo):
    """A new stage, whose reference is the trained weights, shows what the fault would look like."""
    dpo(train_iters=2)
    assert dpo("stage", range(100, 180), train_iters=1, load="run-saved") == pytest.approx([math.log(2)])
    assert dpo(numbers=range(100, 180), train_iters=3, allow_data_change=True)[2] < math.log(2) - 0.02


def test_lora_needs_no_checkpoint(dpo):
    keys = {"lora": {"rank": 2, "alpha": 32, "dropout": 0.1, "targets": ["value", "mlp"]}}
    whole = dpo("whole", **keys)
    dpo(**keys, exit_interval=2)
    shutil.rmtree("base")
    shutil.rmtree("run-cache")
    assert dpo(**keys) == whole and whole[0] == pytest.approx(math.log(2)) and whole[-1] < 0.68


def test_a_start_that_was_killed_keeps_what_it_had_computed(dpo):
    whole, compute, calls = dpo("whole"), ReferenceModel._compute, []

    def dying(self, sequences):
        calls.append(len(sequences))
        if len(calls) == 3:
            raise KeyboardInterrupt
        return compute(self, sequences)

    with patch.object(ReferenceModel, "_compute", dying):
        with pytest.raises(KeyboardInterrupt):
            dpo()
        assert dpo() == whole and len(calls) == 3 + 2


def test_a_request_to_stop_ends_the_reference_pass(dpo, tmp_path):
    whole = dpo("whole", train_iters=6)
    keys = {"load": "base", "finetune": True, "save": "run-saved", "data_cache_dir": "run-cache", "train_iters": 6}
    with as_only_rank():
        args = load_config(write_config(tmp_path, **run_keys(".", "dpo", **SMALL | keys)))
        assert train(args, torch.device("cpu"), lambda: "a signal").step == 1
    assert sum(part.stat().st_size for part in Path("run-cache").glob("*.part")) == 3 * 8 * 16  # three steps' values
    assert dpo(train_iters=6) == whole


@pytest.mark.slow
@pytest.mark.wide
def test_a_killed_run_resumes_on_the_same_curve(dpo, tmp_path):
    """KTO, whose mismatches change with a growing batch, and with a running average beside the weights."""
    keys = {"load": "base", "finetune": True, "save": "saved", "checkpoint_factor": 2, "background_save": False}
    keys |= {"train_iters": 5, "batch_size_schedule": [[1, 2], [4, 4]], "ema_decay": 0.5, "eval_iters": 1}
    keys = run_keys(".", "kto", **SMALL | keys)
    whole = train_here(tmp_path, "whole", **keys | {"save": None, "data_cache_dir": "whole-cache"})
    Path("killer.py").write_text(KILLER)
    options = ("--plugin", "killer.py", "--set", "max_restarts=0", "--set", "data_cache_dir=lost-cache")
    killed = subprocess.run(
        [forked.executable(), "-m", "megatron_lite", "train", write_config(tmp_path, **keys), *options],
        capture_output=True,
    )
    assert killed.returncode and len(series("run", "train/loss")) < 5 and Path("saved/global_step2").exists()
    resumed = train_here(tmp_path, **keys)
    for name in ("train/loss", "train/kl", "validation_ema/loss"):
        assert series(resumed, name) == pytest.approx(series(whole, name), abs=1e-6) and series(whole, name)


def test_a_rollback_reads_batches_that_were_not_planned(dpo, capsys):
    keys = {"train_iters": 4, "split": "1,0,0", "rollback_after_spikes": 1, "checkpoint_factor": 1}
    spikes = iter([False, False, True])
    with patch("megatron_lite.training.guards.SpikeHistory.judge", autospec=True) as judge:
        judge.side_effect = lambda self, *_: setattr(self, "in_a_row", int(next(spikes, False))) or self.in_a_row
        losses = dpo(**keys)
    assert "rollback" in str(run_record("run")) and capsys.readouterr().err.count(COMPUTING) == 2
    assert len(losses) == 4 and max(losses[2:]) < math.log(2) - 0.02


def test_a_run_of_another_objective_is_not_resumed(dpo):
    with pytest.raises(ConfigError, match="set finetune: true and another `save`"):
        dpo(finetune=False)


@pytest.mark.wide
def test_what_disturbs_the_first_loss_is_named(dpo, capsys):
    experts = {"ffn_config": "moe", "moe_num_experts": 2, "moe_router_type": "sinkhorn", "load": None, "finetune": None}
    assert dpo(train_iters=1, hidden_dropout=0.2, **experts) != pytest.approx([math.log(2)], abs=1e-3)
    said = " ".join(capsys.readouterr().err.split())
    assert "hidden_dropout, the sinkhorn router" in said and "RANDOM weights" in said


def test_format_1_of_the_cache(tmp_path):
    stem = "reference-893f1ede40b838b33ebf2fc0f9d0c63b"
    (tmp_path / f"{stem}.about").write_text("{}")
    (tmp_path / f"{stem}.fd31ce21d0b2e360.part").write_bytes(bytes.fromhex("0700000000000000000000000000f8bf"))
    assert ReferenceCache(Cache(str(tmp_path)), ["key"], "weights").read() == {7: -1.5}
