"""The terminal, metrics.jsonl, TensorBoard and W&B, each read back with its own tools."""

import json
import os
import pty
import re
import subprocess
import sys
import termios
from types import SimpleNamespace

import pytest

from megatron_lite.config import load_config
from megatron_lite.monitoring.dashboards import Dashboards, TensorBoard
from megatron_lite.monitoring.throughput import peak_tflops
from megatron_lite.utils.notices import notices_so_far
from tests.support import ROOT, command, metric_lines, series, train_here, write_config

SECRET = "0123456789abcdef" * 2 + "01234567"


def wandb_records(log_dir, start=0):
    from wandb.proto.wandb_internal_pb2 import Record

    path = sorted(log_dir.glob("wandb/offline-run-*/*.wandb"))[start]
    data, position, payload = path.read_bytes(), 7, b""
    while position + 7 <= len(data):  # LevelDB's log format: blocks of 32 KiB, with a 7-byte header before each piece
        if (room := -position % 32768) and room < 7:
            position += room
            continue
        length, kind = int.from_bytes(data[position + 4 : position + 6], "little"), data[position + 6]
        payload += data[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):
            yield Record.FromString(payload)
            payload = b""


def values_of(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def wandb_rows(log_dir, start=0):
    return [values_of(record.history.item) for record in wandb_records(log_dir, start) if record.HasField("history")]


@pytest.mark.slow
def test_every_sink_gets_the_same_metrics_and_no_key(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    names = {"wandb_group": "g", "wandb_team": "t", "wandb_project": "p", "wandb_run_name": "n"}
    keys = {"use_wandb": True, "wandb_host": "http://127.0.0.1:9", "tensorboard_dir": tmp_path / "board"}
    keys |= {"wall_clock_breakdown": True, "log_interval": 4, "eval_iters": 1, "eval_interval": 5, "num_workers": 2}
    config = write_config(tmp_path, **keys, **names, save=tmp_path / "saved")
    result = command("train", config, env={"WANDB_API_KEY": SECRET}, cwd=tmp_path, fresh=True)
    log_dir = tmp_path / "run"

    assert result.stdout == ""
    labels = "notice:|model|optimizer|data|batch|layout|kernels|steps|output|step|validation|test|finished|Tokenising"
    assert [line for line in result.stderr.splitlines() if not re.match(f"({labels}| ) ", line)] == []
    assert re.findall(r"^step (\d+)/10", result.stderr, re.M) == ["1", "4", "8", "10"]
    for words in ("39,200 parameters", "wandb sync", "num_workers: one thread"):
        assert result.stderr.count(words) == 1

    first = metric_lines(log_dir)[0]
    assert first["runtime/tokens_per_sec"] == pytest.approx(128 / first["runtime/iteration_time"])
    assert 1e8 < first["runtime/peak_memory_bytes"] < 1e10
    parts = [first[f"timers/{name}"] for name in ("forward", "backward", "optimizer", "batch generator")]
    assert 0.5 < sum(parts) / first["runtime/iteration_time"] <= 1

    board = EventAccumulator(str(tmp_path / "board")).Reload()
    records = list(wandb_records(log_dir))
    history = [values_of(record.history.item) for record in records if record.HasField("history")]
    for name in ("train/lm_loss", "train/grad_norm", "validation/lm_loss", "timers/forward"):
        expected = {line["step"]: line[name] for line in metric_lines(log_dir) if name in line}
        assert {event.step: event.value for event in board.Scalars(name)} == pytest.approx(expected)
        assert {row["_step"]: row[name] for row in history if name in row} == pytest.approx(expected)
    run = next(record.run for record in records if record.HasField("run"))
    assert [run.run_group, run.entity, run.project, run.display_name] == list(names.values())
    assert values_of(run.config.update)["config_files"] == {"run.yml": config.read_text()}

    assert SECRET not in result.stderr
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


def test_an_unreachable_wandb_goes_offline(tmp_path, monkeypatch):
    monkeypatch.delenv("WANDB_MODE")
    monkeypatch.setenv("WANDB_API_KEY", SECRET)
    monkeypatch.setattr("megatron_lite.monitoring.dashboards.WANDB_PATIENCE_SECONDS", 2)
    log_dir = train_here(tmp_path, use_wandb=True, wandb_host="http://127.0.0.1:9", train_iters=2)
    assert any("127.0.0.1:9 cannot be reached" in notice and "wandb sync" in notice for notice in notices_so_far())
    assert sum(record.HasField("history") for record in wandb_records(log_dir)) == 2


def test_late_task_results_reach_wandb_at_the_server_of_its_login(tmp_path, monkeypatch):
    import wandb

    (tmp_path / "settings").write_text("[default]\nbase_url = http://127.0.0.1:9\n")
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    args = load_config(write_config(tmp_path, use_wandb=True, log_dir=tmp_path))
    dashboards = Dashboards(SimpleNamespace(args=args, run_id="late", step=0))
    wandb_host = wandb.run.settings.base_url
    dashboards.write(9, {"train/lm_loss": 2.0})
    dashboards.write(4, {"eval/task_acc": 0.5})
    dashboards.write(6, {"eval/task_acc": 0.75})
    dashboards.write(10, {"train/lm_loss": 1.0})
    dashboards.close()
    rows = [(row["_step"], row["step"], row["eval/step"], row["eval/task_acc"]) for row in wandb_rows(tmp_path)]
    assert rows == [(9, 9, 4, 0.5), (10, 10, 6, 0.75)]
    assert wandb_host == "http://127.0.0.1:9"


def test_a_failing_dashboard_does_not_stop_training(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    assert len(series(train_here(tmp_path, "blocked", tensorboard_dir=tmp_path / "file/board"))) == 10

    def fail(board, step, metrics):
        raise ConnectionError(f"the key {SECRET} was refused")

    monkeypatch.setattr(TensorBoard, "write", fail)
    assert len(series(train_here(tmp_path, tensorboard_dir=tmp_path / "board"))) == 10
    failures = [notice for notice in notices_so_far() if "TensorBoard is off" in notice]
    assert len(failures) == 2
    assert SECRET not in failures[1]


def test_utilisation(tmp_path):
    keys = {"attention_config": ["global"] * 2, "train_iters": 1, "peak_theoretical_tflops": 0.5}
    (line,) = metric_lines(train_here(tmp_path, **keys, checkpoint_activations=True))
    blocks, head = 2 * (24 * 32**2 + 4 * 32 * 8.5), 2 * 514 * 32
    percent_per_flop = 100 * line["runtime/tokens_per_sec"] / 0.5e12
    assert line["runtime/model_flops_utilization"] == pytest.approx(3 * (blocks + head) * percent_per_flop)
    assert line["runtime/hardware_flops_utilization"] == pytest.approx((4 * blocks + 3 * head) * percent_per_flop)
    assert [peak_tflops(name) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H100 PCIe", "RTX A4000")] == [
        989.5,
        756,
        None,
    ]


def test_another_runs_logs_are_kept_and_a_cut_line_is_dropped(tmp_path):
    first = metric_lines(train_here(tmp_path, train_iters=2))
    keys = {"save": tmp_path / "saved", "load": tmp_path / "saved", "train_iters": 4, "exit_interval": 2}
    log_dir = train_here(tmp_path, **keys)
    assert metric_lines(log_dir / "earlier-1") == first
    with (log_dir / "metrics.jsonl").open("a") as file:
        file.write('{"step": 3, "train/lm_loss": 1.0}\n{"step": 4, "tra')
    assert [line["step"] for line in metric_lines(train_here(tmp_path, **keys))] == [1, 2, 3, 4]


@pytest.mark.slow
def test_a_terminal_gets_a_bar(tmp_path):
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    config = write_config(tmp_path, train_iters=60, train_micro_batch_size_per_gpu=1)
    process = subprocess.Popen([sys.executable, ROOT / "deepy.py", "train.py", config], stderr=theirs, cwd=tmp_path)
    os.close(theirs)
    shown = b""
    with pytest.raises(OSError, match="Input/output error"):  # how Linux says that the other end has closed
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0
    assert re.search(r"\rstep \d+.* of 60 \|.*\|, loss \d\.\d+, [\d,]+ tokens/s, [\d:]+ left", shown.decode())
