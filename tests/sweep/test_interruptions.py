"""Real runs: an interrupted sweep that is run again gives the results of an unbroken one."""

import csv
import re
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests import forked
from tests.launch.jobs import Workspace, wait_until
from tests.launch.services import require, slurm_cluster
from tests.support import run_record, series

pytestmark = pytest.mark.slow

SWEEP = [
    *("-m", "megatron_lite", "sweep", "run.yml", "--grid", "seed=[1, 2]", "--set", "train_iters=6"),
    *("--plugin", Path(__file__).with_name("pausing_plugin.py"), "--output", "sweep 100%"),
]


def configured(folder):
    workspace = Workspace(folder)
    (folder / "corpus.jsonl").write_text("".join(f'{{"text": "{n} and {n * n} are numbers"}}\n' for n in range(300)))
    workspace.configure(data_path="corpus.jsonl", split="8,2,0", eval_iters=1, eval_interval=2, checkpoint_factor=2)
    return workspace


def results(workspace):
    with (workspace.folder / "sweep 100%/results.csv").open() as file:
        rows = csv.DictReader(file)
        return [{name: cell for name, cell in row.items() if not name.startswith("runtime/")} for row in rows]


def logs(workspace, seed):
    return workspace.folder / f"sweep 100%/logs/seed-{seed}"


def start_and_pause(workspace, command, seed, step):
    (pause := workspace.folder / f"pause-{seed}-{step}").touch()
    workspace.start(*command)
    paused = workspace.folder / "paused"
    wait_until(lambda: paused.exists() or workspace.process.poll() is not None, lambda: workspace.output, seconds=600)
    assert paused.exists(), workspace.output
    paused.unlink()
    return pause


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    workspace = configured(tmp_path_factory.mktemp("unbroken") / "work")
    workspace.start(forked.executable(), *SWEEP)
    assert workspace.finish(600) == 0, workspace.output
    rows = results(workspace)
    for row, seed in zip(rows, (1, 2), strict=True):
        assert (row["seed"], row["status"], row["step"], row["tokens"]) == (str(seed), "finished", "6", "192")
        assert float(row["validation/lm_loss"]) == series(logs(workspace, seed), "validation/lm_loss")[-1]
        assert float(row["train/twice"]) == 2 * float(row["train/lm_loss"])
        assert int(row["flops"]) == pytest.approx(6 * 192 * int(row["parameters"]), rel=0.1)
    assert rows[0]["train/lm_loss"] != rows[1]["train/lm_loss"]
    return rows


@pytest.fixture
def workspace(tmp_path):
    workspace = configured(tmp_path / "work")
    yield workspace
    workspace.clean_up()


def test_after_ctrl_c_and_a_kill_the_same_command_gives_the_same_results(workspace, unbroken):
    command = [forked.executable(), *SWEEP]
    pause = start_and_pause(workspace, command, seed=1, step=1)
    workspace.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in (logs(workspace, 1) / "output.log").read_text(), lambda: workspace.output)
    pause.unlink()
    assert workspace.finish(600) == 130 and "Traceback" not in workspace.output
    assert [row["status"] for row in results(workspace)] == ["stopped", "pending"]

    pause = start_and_pause(workspace, command, seed=2, step=4)
    workspace.clean_up()  # SIGKILL to every process
    workspace.assert_no_process_is_left()
    pause.unlink()
    workspace.start(*command)
    assert workspace.finish(600) == 0, workspace.output
    assert results(workspace) == unbroken
    assert [run_record(logs(workspace, seed))["resume_count"] for seed in (1, 2)] == [1, 1]


@pytest.mark.wide
def test_a_run_saves_and_stops_if_the_sweep_alone_is_killed(workspace):
    pause = start_and_pause(workspace, [sys.executable, *SWEEP, "--set", "train_iters=1000000"], seed=1, step=1)
    workspace.process.kill()
    pause.unlink()
    wait_until(lambda: not workspace.processes(), "the run to stop")
    assert (logs(workspace, 1) / "sweep-status").read_text() == "stopped\n"


@pytest.mark.wide
def test_a_slurm_array_that_was_killed_gives_the_same_results(workspace, unbroken, tmp_path_factory):
    require("slurmctld", "slurmd", "sbatch", "munged")
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        command = [*slurm.prefix, sys.executable, *SWEEP, "--set", "device=auto", "--slurm", "--jobs", "1"]
        workspace.start(*command, "--sbatch=-p nowhere")
        assert workspace.finish() == 2 and "invalid partition" in workspace.output

        pause = start_and_pause(workspace, [*command, "--sbatch=--time=30 --comment='a b'"], seed=2, step=4)
        assert re.fullmatch("a b 30:00 gres.gpu:1", slurm("squeue", "--noheader", "--states=R", "--format=%k %l %b"))
        workspace.process.send_signal(signal.SIGINT)
        assert workspace.process.wait(60) == 130

        workspace.start(*command)  # it finds the task in the queue, and waits for it
        wait_until(lambda: "waiting for 1 run" in workspace.output, lambda: workspace.output)
        assert "submitted" not in workspace.output
        for process in workspace.processes():
            with suppress(psutil.Error):
                if "SLURM_JOB_ID" in process.environ():
                    process.kill()
        assert workspace.finish(300) == 1, workspace.output
        assert [row["status"] == "finished" for row in results(workspace)] == [True, False]

        pause.unlink()
        (workspace.folder / "sweep 100%/results.csv").unlink()
        workspace.start(*command)
        wait_until(lambda: "submitted 1 run" in workspace.output, lambda: workspace.output)
        workspace.process.kill()  # the last task writes the results all the same
        wait_until(lambda: not slurm("squeue", "--noheader"), "an empty queue", seconds=600, pause=1)
    assert results(workspace) == unbroken
    assert [run_record(logs(workspace, seed))["resume_count"] for seed in (1, 2)] == [0, 1]
    assert (workspace.folder / "sweep 100%/report.html").exists()
