"""The coordinate check: it passes under muP, and fails without it or with any one of its rules broken."""

import numpy as np
import pytest

import megatron_lite as ml
from benchmarks.mup_coordinates import COMMON, MODELS
from megatron_lite.cli import deepy, main
from megatron_lite.config.layers.embedding import EmbeddingKeys
from megatron_lite.model.initialization import MethodInit
from megatron_lite.utils.errors import ConfigError, TrainingError
from megatron_lite.verification.coordinates import judge_coordinates
from megatron_lite.verification.coordinates.page import write_page
from megatron_lite.verification.coordinates.verdict import Coordinates, Verdict
from tests.preferences.cases import run_keys
from tests.support import ROOT, series, write_config, write_corpus

WIDE = pytest.mark.wide
NARROW = {"coord_check": True, "use_mup": True, "mup_base_hidden_size": 32, "coord_check_widths": [32, 128]}
NARROW |= {"attention_config": "global", "init_method_std": 0.02, "optimizer": "adam"}


def verdict_on(folder, **keys):
    data = {"data_path": str(write_corpus(folder)), "tokenizer_type": "CharLevelTokenizer", "seq_length": 8}
    return judge_coordinates(ml.load_config([], COMMON | data | {"optimizer": "adam"} | keys))


@pytest.mark.parametrize(
    "model", ["hybrid-moe", *(pytest.param(name, marks=WIDE) for name in ("transformer", "mamba", "mamba2"))]
)
def test_it_passes_with_mup_and_fails_without_from_width_64_to_512(tmp_path, model):
    keys = MODELS[model] | {"coord_check_widths": [64, 512]}
    assert (verdict := verdict_on(tmp_path, **keys, use_mup=True)).passes, verdict.text()
    assert "logits grows" in verdict_on(tmp_path, **keys).conclusion()


@WIDE
@pytest.mark.parametrize("broken", ["logits", "initial values"])
def test_one_broken_rule_fails_it(tmp_path, monkeypatch, broken):
    if broken == "logits":
        monkeypatch.setattr(EmbeddingKeys, "mup_logit_factor", 1.0)
    else:
        monkeypatch.setattr(MethodInit, "with_deviation", lambda self, shape, deviation: self)
    failing = [each.name for each in verdict_on(tmp_path, **NARROW).findings if each.fault]
    assert ("logits" if broken == "logits" else "layer 0, mlp") in failing


@WIDE
def test_a_plugins_layer_needs_no_code_for_mup(tmp_path):
    ml.load_plugin(str(ROOT / "examples/min_gru.py"))
    assert verdict_on(tmp_path, **NARROW | {"attention_config": "min_gru"}).passes


@WIDE
def test_it_trains_the_configs_own_objective(tmp_path):
    keys = run_keys(tmp_path, "dpo") | NARROW | {"load": tmp_path / "base", "finetune": True}
    assert (verdict := verdict_on(tmp_path, **keys)).passes, verdict.text()


def test_the_command_writes_a_page_and_nothing_else(tmp_path, capsys):
    """Beside a run that has begun, and in spite of a layout and schedules that are meant for a cluster."""
    keys = NARROW | {"coord_check": True, "coord_check_widths": [32, 128], "num_layers": 2, "hidden_size": 64}
    keys |= {"model_parallel_size": 2, "pipe_parallel_size": 2, "precision": "bfloat16", "hidden_dropout": 0.1}
    keys |= {"batch_size_schedule": [[3, 16]], "save": tmp_path / "saved", "load": tmp_path / "saved"}
    config = write_config(tmp_path, **keys)
    (logs := tmp_path / "run").mkdir()
    (logs / "metrics.jsonl").write_text('{"step": 1, "train/lm_loss": 6.0}\n')

    assert deepy.main(["train.py", str(config)]) == 0
    assert "PASS" in capsys.readouterr().out
    assert sorted(each.name for each in logs.iterdir()) == ["coord_check.html", "metrics.jsonl"]
    assert series(logs) == [6.0] and not (tmp_path / "saved").exists()
    page = (logs / "coord_check.html").read_text()
    assert "PASS" in page and page.count("<svg") == 2 * 6 and "<script" not in page


@WIDE
def test_a_failure_has_exit_code_1_and_the_api_raises(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("megatron_lite.verification.coordinates.page.figures", lambda charts: "")  # they take seconds
    config = write_config(tmp_path, **NARROW | {"use_mup": False})
    assert main(["train", str(config)]) == 1
    assert "use_mup is off" in capsys.readouterr().out
    with pytest.raises(TrainingError, match="coordinate check failed"):
        ml.train(ml.load_config(config))


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"coord_check_widths": [64, 128]}, "at least 4 times"),
        ({"coord_check_widths": [62, 512]}, "cannot build this model at width 62"),
        ({"coord_check_widths": [64, 2**19]}, "Set coord_check_widths to narrower"),
        ({"optimizer": {"type": "adam", "params": {"lr": 0}}}, "nothing to check"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_training(tmp_path, keys, words):
    with pytest.raises(ConfigError, match=words):
        verdict_on(tmp_path, **keys)


def test_it_never_becomes_a_real_run(tmp_path, capsys):
    assert main(["train", str(write_config(tmp_path, **NARROW)), "--prepare-only"]) == 2
    assert "coord_check takes the place of the run" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "change", "fault"),
    [(-0.5, -0.5, None), (0.5, 0, "grows"), (0, 0.5, "grows"), (0, -1, "learns less"), (0, np.nan, "diverges")],
)
def test_the_criterion(tmp_path, size, change, fault):
    steps = np.arange(3.0)
    measured = {width: {"x": Coordinates((1 + steps) * width**size, steps * width**change)} for width in (4, 8, 16)}
    verdict = Verdict([measured], uses_mup=True)
    assert (verdict.findings[0].fault, verdict.passes) == (fault, fault is None)
    if fault == "diverges":
        write_page(tmp_path / "page.html", verdict)
        assert "x diverges" in (tmp_path / "page.html").read_text()
