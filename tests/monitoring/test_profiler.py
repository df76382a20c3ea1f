import gzip
import json

import pytest

from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.support import series, train_here

SMALL = {"train_iters": 4, "train_batch_size": 2, "num_layers": 1, "attention_config": ["global"]}


def test_the_trace_and_the_snapshot_cover_the_chosen_steps(tmp_path):
    plain = train_here(tmp_path, "plain", **SMALL)
    steps = {"profile_step_start": 2, "profile_step_stop": 3}
    memory = {"memory_profiling": True, "memory_profiling_path": tmp_path / "memory"}
    log_dir = train_here(tmp_path, profile=True, **memory, **steps, **SMALL)

    assert series(log_dir) == series(plain)
    assert not (plain / "profile").exists()
    (trace,) = (log_dir / "profile").iterdir()
    assert trace.name == "steps-2-3.rank-0.trace.json.gz"
    names = [event["name"] for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert names.count("aten::embedding") == names.count("aten::embedding_backward") == 2

    snapshot = json.loads((tmp_path / "memory" / "steps-2-3.rank-0.memory.json").read_text())
    gradients = 4 * json.loads((log_dir / "run.json").read_text())["parameters"]
    assert gradients < snapshot["peak_bytes"] == max(snapshot["timeline"]["bytes"]) < 10 * gradients
    assert snapshot["allocated_bytes_by_operator"]["aten::mm"] > 0


def test_a_run_that_ends_within_the_window_keeps_what_it_has(tmp_path):
    log_dir = train_here(tmp_path, memory_profiling=True, profile_step_start=4, **SMALL)
    assert [path.name for path in (log_dir / "profile").iterdir()] == ["steps-4-4.rank-0.memory.json"]


def test_a_window_beyond_the_run_is_pointed_out(tmp_path):
    train_here(tmp_path, profile=True, **SMALL | {"train_iters": 0})
    assert any("nothing is profiled" in each for each in notices_so_far())


def test_mistakes_are_refused_before_training(tmp_path):
    with pytest.raises(ConfigError, match="the first step lies after the last"):
        train_here(tmp_path, profile=True, profile_step_start=20)
    with pytest.raises(ConfigError, match="memory_profiling_path"):
        train_here(tmp_path, memory_profiling=True, memory_profiling_path=tmp_path / "corpus.jsonl" / "inner")
