import json
import math
import shutil

import pytest

from megatron_lite import load_plugin
from megatron_lite.inference.tasks import flat_metrics
from megatron_lite.utils.errors import ConfigError
from tests.interop.models import run
from tests.launch.jobs import wait_until
from tests.launch.services import require, slurm_cluster
from tests.support import ROOT, metric_lines, series, train_here, train_on_ranks

TASKS = ["cloze", "choice", "rolling", "writing"]


def recorded(log_dir):
    lines = [line for line in metric_lines(log_dir) if any(name.startswith("eval/") for name in line)]
    assert len({line["step"] for line in lines}) == len(lines)
    return {line.pop("step"): line for line in lines}


def by_the_verb(capsys, checkpoint, tasks, task_folder):
    file = checkpoint.parent / "verb.json"
    run(capsys, "eval", checkpoint, "--tasks", ",".join(tasks), "--include-path", task_folder, "--output", file)
    return flat_metrics(json.loads(file.read_text()))


def without_errors(metrics):
    return {name: value for name, value in metrics.items() if "stderr" not in name}


@pytest.mark.slow
@pytest.mark.wide
def test_tasks_score_alike_under_every_layout_and_leave_training_alone(tmp_path, task_folder, capsys):
    plain = {"train_iters": 3, "eval_interval": 2, "eval_iters": 1, "char_level_ppl": True}
    keys = plain | {"eval_tasks": TASKS, "eval_include_path": [task_folder], "inference_batch_tokens": 50}
    layouts = {
        "replicas": {},
        "zero3": {"zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0}},
        "tensor": {"model_parallel_size": 2, "sequence_parallel": True},
        "pipeline": {"pipe_parallel_size": 2},
    }
    train_on_ranks(2, tmp_path, {name: keys | layout for name, layout in layouts.items()})
    alone = train_here(tmp_path, "alone", **plain, save=tmp_path / "saved")
    expected = without_errors(by_the_verb(capsys, tmp_path / "saved", TASKS, task_folder))
    for name in layouts:
        assert list(recorded(tmp_path / name)) == [2, 3]
        assert without_errors(recorded(tmp_path / name)[3]) == pytest.approx(expected, rel=1e-3)
        assert (tmp_path / name / "evaluation/global_step2.json").exists()
        for metric in ("train/lm_loss", "validation/bits_per_byte"):
            assert series(tmp_path / name, metric) == pytest.approx(series(alone, metric), rel=1e-4)


@pytest.mark.slow
@pytest.mark.wide
def test_a_process_scores_each_checkpoint_even_one_that_was_pruned(tmp_path, task_folder, capsys):
    keys = {"train_iters": 2, "checkpoint_factor": 1, "save": tmp_path / "saved", "load": tmp_path / "saved"}
    keys |= {"eval_tasks": "cloze", "eval_include_path": [task_folder], "attention_config": ["min_gru", "global"]}
    load_plugin(ROOT / "examples/min_gru.py")
    inline = recorded(train_here(tmp_path, "inline", **keys | {"save": None, "load": None, "eval_interval": 1}))
    keys |= {"eval_launcher": "process", "keep_last_n_checkpoints": 1}
    for _ in range(2):  # resuming neither loses nor repeats a result
        found = recorded(train_here(tmp_path, **keys))
        assert list(found) == [1, 2]
        assert all(
            without_errors(found[step]) == pytest.approx(without_errors(inline[step]), rel=1e-4) for step in found
        )
    assert [path.name for path in (tmp_path / "saved").rglob("global_step*")] == ["global_step2"]
    with pytest.raises(ConfigError, match="set save"):
        train_here(tmp_path, **keys | {"save": None, "load": None, "keep_last_n_checkpoints": None})


@pytest.mark.slow
@pytest.mark.wide
def test_a_slurm_job_scores_a_checkpoint(tmp_path, task_folder, capsys, monkeypatch):
    require("slurmctld", "slurmd", "sbatch", "munged")
    (tmp_path / "slurm").mkdir()
    with slurm_cluster(tmp_path / "slurm") as slurm:
        # The real sbatch, entered into the cluster's private network.
        (tmp_path / "sbatch").write_text(f'#!/bin/sh\nexec {" ".join(slurm.prefix)} {shutil.which("sbatch")} "$@"\n')
        (tmp_path / "sbatch").chmod(0o755)
        monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
        keys = {"train_iters": 1, "save": tmp_path / "saved", "load": tmp_path / "saved", "eval_launcher": "slurm"}
        keys |= {"eval_tasks": "cloze", "eval_include_path": [task_folder], "eval_sbatch_options": ["--comment=ours"]}
        train_here(tmp_path, **keys)
        assert slurm("squeue", "--noheader", "--format=%j %k") == "eval-step1 ours"
        wait_until(lambda: not slurm("squeue", "--noheader"), "the job's end", seconds=300)
        found = recorded(train_here(tmp_path, **keys))[1]

        capsys.readouterr()
        train_here(
            tmp_path, "refused", **keys | {"save": tmp_path / "other", "load": None, "eval_sbatch_options": ["-pnone"]}
        )
        assert "invalid partition" in capsys.readouterr().err
    assert without_errors(found) == without_errors(by_the_verb(capsys, tmp_path / "saved", ["cloze"], task_folder))


def test_loss_per_character_and_per_byte(tmp_path):
    corpus = tmp_path / "accents.jsonl"
    corpus.write_text('{"text": "\\u00e9\\u00e9 ab"}\n' * 200)  # with its end, 8 bytes and 6 characters
    keys = {"data_path": corpus, "append_eod": True, "train_iters": 1, "eval_iters": 1}
    log_dir = train_here(tmp_path, **keys, char_level_ppl=True)
    for name in ("validation", "test"):
        (loss,) = series(log_dir, f"{name}/lm_loss")
        assert series(log_dir, f"{name}/bits_per_byte") == pytest.approx([loss / math.log(2)])
        # Each row's edge cuts its first character in two, whose halves count as one each.
        assert series(log_dir, f"{name}/lm_loss_char_lvl_ppl") == pytest.approx([math.exp(loss * 16 / 13)])
    assert not series(train_here(tmp_path, "without", **keys), "validation/bits_per_byte")
