"""Which run a launch belongs to, and that no launch costs any run its logs."""

import json
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from megatron_lite.checkpoint import Checkpoint, lock
from megatron_lite.cli import main
from megatron_lite.config import load_config
from megatron_lite.monitoring.metrics_file import MetricsFile
from megatron_lite.training.evaluation.task_jobs import TaskJobs, results_file
from megatron_lite.training.guards import SpikeHistory
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.monitoring.test_outputs import wandb_records, wandb_rows
from tests.support import metric_lines, run_record, series, train_here

SMALL = {"num_layers": 1, "attention_config": ["global"], "train_batch_size": 2, "train_iters": 6}
DEFAULT = Path("logs/run")


def train(**keys):
    """In the working folder, and by default to the default log_dir."""
    train_here(Path.cwd(), **SMALL | {"log_dir": None, "checkpoint_factor": 2} | keys)


def steps(log_dir):
    return [line["step"] for line in metric_lines(log_dir) if "train/lm_loss" in line]


def run_id(folder):
    return Checkpoint.open(folder).state["run_id"]


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def board_steps(folder):
    from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

    return [event.step for event in EventAccumulator(str(folder)).Reload().Tensors("train/lm_loss")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trunk")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        train(save="trunk", load="trunk", exit_interval=4, tensorboard_dir="board", probe_interval=4)
    return folder


@pytest.fixture
def trunk(trained, tmp_path, monkeypatch):
    """The id of a run that stands at step 4 of 6, with `save: trunk` in the working folder."""
    monkeypatch.chdir(shutil.copytree(trained, tmp_path / "work"))
    return run_id("trunk")


def test_a_branch_is_another_run_and_leaves_its_trunk_alone(trunk):
    before = files_in(DEFAULT)
    for _ in range(2):
        train(load="trunk", iteration=2, save="branch", exit_interval=3, tensorboard_dir="board")
    branch = run_id("branch")
    logs = Path(f"logs/run-branch-{branch[:8]}")

    assert branch != trunk and files_in(DEFAULT) == before
    assert steps(logs) == board_steps(f"board/{branch}") == [3, 4, 5, 6]
    assert board_steps("board") == [1, 2, 3, 4]
    record = run_record(logs)
    parent = {"run_id": trunk, "checkpoint": str(Path.cwd() / "trunk/global_step2"), "step": 2, "finetune": False}
    assert (record["run_id"], record["resume_count"], record["events"][0]["event"]) == (branch, 1, "started")
    assert record["parent"] == Checkpoint.open("branch").state["parent"] == parent
    assert main(["report", str(logs)]) == 0 and "trunk/global_step2, step 2" in Path("report.html").read_text()

    train(load="trunk")  # without `save`
    assert len(list(Path("logs").iterdir())) == 3 and files_in(DEFAULT) == before


@pytest.mark.parametrize("other", [{"iteration": 2}, {"finetune": True, "train_iters": 1}], ids=["branch", "fine-tune"])
def test_a_run_takes_its_logs_back_when_another_has_had_the_folder(trunk, other):
    (DEFAULT / "evaluation").mkdir()
    (DEFAULT / "evaluation/global_step4.json").write_text("{}")
    train(load="trunk", save="other", log_dir=DEFAULT, **other)
    theirs = metric_lines(DEFAULT)
    assert steps(DEFAULT / "earlier-1") == [1, 2, 3, 4] and not any((DEFAULT / "evaluation").iterdir())
    assert run_record(DEFAULT)["parent"]["finetune"] == ("finetune" in other)

    train(load="trunk", save="trunk", log_dir=DEFAULT)
    assert (steps(DEFAULT), run_record(DEFAULT)["run_id"]) == ([1, 2, 3, 4, 5, 6], trunk)
    assert (DEFAULT / "probes/step-4.json").exists() and (DEFAULT / "evaluation/global_step4.json").exists()
    assert metric_lines(DEFAULT / "earlier-2") == theirs


def test_a_moved_save_folder_is_the_same_run(trunk):
    Path("trunk").rename("moved")
    train(load="moved", save="moved", exit_interval=5)
    shutil.copytree("moved", "elsewhere/save")
    shutil.copytree(DEFAULT, "elsewhere/logs")
    train(load="elsewhere/save", save="elsewhere/save", log_dir="elsewhere/logs")
    assert (run_id("elsewhere/save"), steps("elsewhere/logs")) == (trunk, [1, 2, 3, 4, 5, 6])


def test_a_copied_save_folder_is_a_branch_and_keeps_its_id_through_a_remote_copy(trunk):
    keys = {"s3_path": Path.cwd() / "remote", "exit_interval": 5}
    shutil.copytree("trunk", "a/copy")
    train(load="a/copy", save="a/copy", **keys)
    branch = run_id("a/copy")
    assert branch != trunk and any("is a copy of trunk" in notice for notice in notices_so_far())
    assert sorted(path.name for path in Path("remote/copy").glob("global*")) == [f"global_step{n}" for n in (2, 4, 5)]

    train(load="b/copy", save="b/copy", **keys)  # as on another node's disk
    assert (run_id("b/copy"), steps(f"logs/run-copy-{branch[:8]}")) == (branch, [5, 6])
    assert steps(DEFAULT) == [1, 2, 3, 4]


@pytest.mark.parametrize("waiting", ["a task of the same array", "an evaluation job"])
def test_a_new_run_leaves_the_folder_to_a_job_that_waits(trunk, monkeypatch, waiting):
    if "array" in waiting:
        monkeypatch.setenv("SLURM_ARRAY_JOB_ID", "7")
    else:
        Path("trunk/.evaluation/global_step4").mkdir(parents=True)
    train(save="sibling", train_iters=1)
    assert (steps(DEFAULT), steps(f"logs/run-sibling-{run_id('sibling')[:8]}")) == ([1, 2, 3, 4], [1])


@contextmanager
def another_job_logging_to(folder):
    hold = "import fcntl, sys; f = open(sys.argv[1], 'w'); fcntl.lockf(f, fcntl.LOCK_EX); print(flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold, folder / ".log-lock"], **pipes) as job:
        job.stdout.readline()
        yield
        job.communicate(b"\n")


def test_a_second_live_run_gets_its_own_folder_or_is_refused(trunk, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    with another_job_logging_to(DEFAULT):
        before = files_in(DEFAULT)
        with pytest.raises(ConfigError, match=r"another job .* is logging to logs/run"):
            train(log_dir=DEFAULT)
        train(save="second", load="second", exit_interval=1)
        assert files_in(DEFAULT) == before
    train(save="second", load="second", exit_interval=1)
    assert steps(f"logs/run-second-{run_id('second')[:8]}") == [1, 2]


def test_a_run_holds_its_log_folder_for_as_long_as_it_trains(trunk, monkeypatch):
    take = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    codes = []

    def try_to_take(*_):
        codes.append(
            subprocess.run([sys.executable, "-c", take, DEFAULT / ".log-lock"], capture_output=True).returncode
        )

    monkeypatch.setattr("megatron_lite.monitoring.console.Console.close", try_to_take)
    train(train_iters=1)
    try_to_take()
    assert codes == [1, 0]


def test_abandoned_steps_are_kept_and_retrained_ones_reach_the_dashboards(trunk, monkeypatch):
    """First the run goes back by `iteration`, and then by a rollback from step 5."""
    judge, calls = SpikeHistory.judge, iter(range(1, 100))

    def spike_once(history, loss, norm, *rest):
        return judge(history, float("nan") if next(calls) == 3 else loss, norm, *rest)

    monkeypatch.setattr(SpikeHistory, "judge", spike_once)
    first = metric_lines(DEFAULT)
    keys = {"save": "trunk", "load": "trunk", "iteration": 2, "use_wandb": True, "tensorboard_dir": "board"}
    time.sleep(1)  # TensorBoard orders its files by the second in their names
    train(**keys, rollback_after_spikes=1, gradient_clipping=0.01)

    abandoned = [json.loads(line) for line in (DEFAULT / "abandoned/steps.jsonl").read_text().splitlines()]
    assert abandoned[:2] == first[2:] and [line["step"] for line in abandoned] == [3, 4, 5]
    assert steps(DEFAULT) == board_steps("board") == [1, 2, 3, 4, 5, 6]
    rows = wandb_rows(DEFAULT)
    assert [(row["_step"], row["step"]) for row in rows] == [(5, 3), (6, 4), (7, 5), (8, 5), (9, 6)]
    assert list({row["step"]: row["train/lm_loss"] for row in rows}.values()) == series(DEFAULT)[2:]
    records = list(wandb_records(DEFAULT))
    assert next(each.run.run_id for each in records if each.HasField("run")) == trunk
    assert {each.metric.glob_name: each.metric.step_metric for each in records}["train/*"] == "step"


def test_task_results_follow_a_rollback(trunk, monkeypatch):
    """Those of the step that it returns to stay, and those of a later checkpoint never arrive."""
    Path("sbatch").symlink_to(shutil.which("true"))
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    args = load_config("run.yml", {"eval_launcher": "slurm"})
    jobs = TaskJobs(args, first_step=0)
    for step in (2, 4):
        jobs.expect(step)
        Path(f"trunk/global_step{step}/manifest.json").touch()
    assert list(jobs.poll()) == []
    jobs.go_back_to(2)
    for step in (2, 4):
        results_file(args, step).write_text("{}")
    assert [step for step, _ in jobs.poll()] == [2]

    metrics = MetricsFile(DEFAULT, 4, repeats_tasks=False)
    metrics.write(2, {"eval/acc": 1.0})
    metrics.write(2, {"validation/lm_loss": 1.0})
    metrics.rewind(2)
    metrics.close()
    assert metric_lines(DEFAULT)[2:] == [{"step": 2, "eval/acc": 1.0}]
