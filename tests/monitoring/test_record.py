import json
import shutil
import socket
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_lite.config import load_config
from megatron_lite.config.logging import LoggingConfig
from megatron_lite.monitoring.energy import EnergyMeter
from megatron_lite.utils.errors import ConfigError
from tests.support import on_ranks, run_record, series, train_here, write_config

SAMPLE = Path(__file__).parent / "samples" / "run-1"


def resumable(folder, **keys):
    return train_here(folder, save=folder / "save", load=folder / "save", train_iters=3, exit_interval=1, **keys)


def test_stages_count_their_resumes_and_add_up(tmp_path, monkeypatch):
    reached = []
    monkeypatch.setattr(socket.socket, "connect", lambda _, address: reached.append(address))
    monkeypatch.setenv("CODECARBON_EMISSIONS_ENDPOINT", "http://127.0.0.1:9")

    first = run_record(resumable(tmp_path, stage_name="base", track_energy=True, carbon_intensity=200))
    second = run_record(resumable(tmp_path, stage_name="base", track_energy=True, carbon_intensity=200))
    record = run_record(
        resumable(tmp_path, stage_name="tail", track_energy=True, carbon_intensity="fra", train_batch_size=4)
    )
    base, tail = record["stages"].values()

    assert list(record["stages"]) == ["base", "tail"] and base == second["stages"]["base"]
    assert [(each["first_step"], each["step"], each["resume_count"]) for each in (base, tail)] == [(0, 2, 1), (2, 3, 1)]
    assert (record["resume_count"], record["status"], record["step"]) == (2, "finished", 3)
    assert [each["batch"]["tokens_per_step"] for each in (base, tail)] == [128, 64]
    assert base["dataset"]["train"][0]["documents"] == 160
    assert (base["model"]["num_layers"], base["optimizer"]["optimizer"]["params"]["lr"]) == (2, 1e-2)
    assert (base["hardware"]["ranks"], base["hardware"]["nodes"]) == (1, 1)
    assert record["versions"]["torch"] == torch.__version__
    assert any("the global batch changes" in note for note in record["notes"])
    starts = [(each["event"], each["stage"]) for each in record["events"] if "stage" in each]
    assert starts == [("started", "base"), ("resumed", "base"), ("resumed", "tail")]

    steps = series(tmp_path / "run", "runtime/iteration_time")
    assert base["duration_seconds"] > first["duration_seconds"] + steps[1] > steps[0] + steps[1]
    assert record["duration_seconds"] == pytest.approx(base["duration_seconds"] + tail["duration_seconds"])
    assert base["energy"]["kwh"] > first["energy"]["kwh"] > 0
    assert record["energy"]["kwh"] == pytest.approx(base["energy"]["kwh"] + tail["energy"]["kwh"])
    assert base["energy"]["co2_kg"] == pytest.approx(0.2 * base["energy"]["kwh"])
    assert 0.01 < tail["energy"]["co2_kg"] / tail["energy"]["kwh"] < 0.1
    assert 0 < record["energy"]["estimated_kwh"] <= record["energy"]["kwh"] * (1 + 1e-9)
    assert any("France" in note for note in record["energy"]["notes"])
    assert reached == []


def test_a_stored_record_is_continued(tmp_path):
    resumable(tmp_path)
    run_id, stored = run_record(tmp_path / "run")["run_id"], run_record(SAMPLE)
    (tmp_path / "run" / "run.json").write_text(json.dumps(stored | {"run_id": run_id}))

    record = run_record(resumable(tmp_path))
    assert record["stages"]["base"] == stored["stages"]["base"]
    assert record["events"][: len(stored["events"])] == sorted(stored["events"], key=lambda event: event["time"])
    assert (record["resume_count"], record["energy"]) == (stored["resume_count"] + 1, stored["energy"])
    assert record["stages"]["main"]["energy"] is None


def test_a_damaged_record_is_kept_aside_and_the_metrics_go_on(tmp_path):
    log_dir = resumable(tmp_path)
    (log_dir / "run.json").write_text('{"version": 1, "events": 3')
    resumable(tmp_path)
    assert (log_dir / "earlier-1" / "run.json").read_text() == '{"version": 1, "events": 3'
    assert len(series(log_dir)) == 2


def test_another_run_in_the_folder_is_kept_aside(tmp_path):
    shutil.copytree(SAMPLE, tmp_path / "run")
    log_dir = train_here(tmp_path, train_iters=0)
    assert run_record(log_dir / "earlier-1") == run_record(SAMPLE)
    assert (run_record(log_dir)["resume_count"], run_record(log_dir)["energy"]) == (0, None)


def test_without_codecarbon_the_run_goes_on_and_says_so(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "codecarbon", None)
    record = run_record(train_here(tmp_path, train_iters=0, track_energy=True))
    assert record["energy"] is None
    assert any("'energy' extra" in note for note in record["notes"])


def test_a_wrong_intensity_is_refused(tmp_path):
    with pytest.raises(ConfigError, match="three-letter"):
        load_config(write_config(tmp_path, track_energy=True, carbon_intensity="France"))
    with pytest.raises(ConfigError, match="needs track_energy"):
        load_config(write_config(tmp_path, carbon_intensity=50))
    with pytest.raises(ConfigError, match="no country XYZ"):
        train_here(tmp_path, track_energy=True, carbon_intensity="XYZ")


def add_up_over_two_machines():
    meter = EnergyMeter(LoggingConfig(track_energy=True), ["a", "a", "b"], torch.device("cpu"))
    meter.add_up(fresh=True)
    readings = [None] * 3
    dist.all_gather_object(readings, meter._own and meter._own.read(fresh=False)[0])
    meter.close()
    assert readings[0] > 0 and readings[1] is None and readings[2] > 0
    assert dist.get_rank() > 0 or meter.total.kwh == pytest.approx(readings[0] + readings[2])


@pytest.mark.slow
def test_each_machine_is_counted_once():
    on_ranks(3, "tests.monitoring.test_record:add_up_over_two_machines")
