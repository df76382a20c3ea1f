"""The shipped sbatch scripts and `srun train.py`, on a real two-node SLURM cluster."""

import os
import signal
import sys
import time
from contextlib import suppress

import psutil
import pytest

from megatron_lite.launch.start.placement import RANK_MODULE
from tests.launch.jobs import FOR_EVER, ROOT, SHELL_TRAP, STAND_IN, Workspace, wait_until
from tests.launch.services import require, slurm_cluster

pytestmark = pytest.mark.slow

PYTHON = sys.executable


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    require("slurmctld", "slurmd", "sbatch", "munged")
    with slurm_cluster(tmp_path_factory.mktemp("slurm")) as slurm:
        yield slurm


@pytest.fixture
def slurm(cluster, workspace):
    yield cluster
    workspace.clean_up()
    cluster.cancel_all()


def submit_stand_in(slurm, workspace, *options, through="exec", **variables):
    line = " ".join([through, *STAND_IN, "run.yml", *workspace.plugin()])
    return slurm.submit(workspace, "--nodes=2", *options, "--wrap", line, **variables)


def test_launcher_takes_ranks_from_the_job_and_scancel_saves_without_requeue(slurm, workspace):
    workspace.configure(
        train_iters=FOR_EVER,
        save="saved",
        plugin_key=1,
        comment=SHELL_TRAP,
        env={"PROBE": SHELL_TRAP},
        launcher_args=["--job-name", "from launcher_args"],
    )
    job = submit_stand_in(slurm, workspace, "--ntasks=3", "--requeue", SAVE_SECONDS="4")
    workspace.wait_for_ranks(3)

    seen = [workspace.seen_by(rank)[0]["environment"] for rank in range(3)]
    places = [(each["SLURM_NODEID"], each["LOCAL_RANK"], each["LOCAL_WORLD_SIZE"]) for each in seen]
    assert places == [("0", "0", "2"), ("0", "1", "2"), ("1", "0", "1")]
    assert {(each["WORLD_SIZE"], each["MASTER_PORT"], each["PROBE"]) for each in seen} == {
        ("3", str(15000 + int(job)), SHELL_TRAP)
    }
    assert slurm("squeue", "--noheader", f"--steps={job}.0", "--format=%j") == "from launcher_args"

    slurm("scancel", job)
    record = slurm.wait_for(job)
    workspace.assert_no_process_is_left()
    assert (record["JobState"], record["Restarts"]) == ("CANCELLED", "0")
    assert workspace.outcome(0) == workspace.outcome(2)
    assert workspace.outcome(0)[1] == "SIGTERM"
    assert "queue" not in workspace.output
    assert not (workspace.folder / "pwned").exists()


@pytest.mark.parametrize(
    ("options", "through", "visible", "chosen"),
    [
        ("--ntasks=2 --gpus-per-task=1", "srun", 1, "01"),
        pytest.param("--ntasks=2 --gpus-per-task=2", "srun", 2, "03", marks=pytest.mark.wide),
        pytest.param("--ntasks=2 --gres=gpu:2 --gpu-bind=map_gpu:1,0", "srun", 1, "10", marks=pytest.mark.wide),
        pytest.param("--ntasks=2 --gpus-per-task=1", "exec", 2, "01", marks=pytest.mark.wide),
        pytest.param("--ntasks=1 --cpus-per-task=2 --gpus-per-task=a100:2", "exec", 2, "01", marks=pytest.mark.wide),
    ],
)
def test_each_rank_gets_a_gpu_of_its_own(slurm, workspace, options, through, visible, chosen):
    """SLURM hands out device files that are no GPUs. Our own srun line shows a rank all of the job's, as NCCL needs."""
    workspace.configure(train_iters=1, device="auto", launcher="slurm", distributed_backend="gloo")
    job = submit_stand_in(slurm, workspace, "--nodes=1", *options.split(), through=through, PROBE_GPUS="1")
    assert slurm.wait_for(job)["JobState"] == "COMPLETED", workspace.output
    expected = [{"visible": visible, "chosen": f"node1:{name}"} for name in chosen]
    assert [workspace.seen_by(rank)[0]["gpu"] for rank in range(2)] == expected
    assert ("only 2 of this node's 4 GPUs" in workspace.output) == (chosen == "03")
    assert ("each rank sees only 1" in workspace.output) == (visible == 1)


# The launcher's own srun line, with a shell in place of each rank.
SHOW_RANKS = """
import os
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch.start.slurm import place_in_job
(srun,) = place_in_job(LaunchConfig(exclude=os.environ.get("EXCLUDE")), 0).commands({})
shown = "echo rank $SLURM_PROCID $SLURMD_NODENAME $SLURM_LOCALID $CUDA_VISIBLE_DEVICES"
os.execvp(srun.arguments[0], [*srun.arguments[:-4], "sh", "-c", shown])
"""


@pytest.mark.wide
@pytest.mark.parametrize(
    ("options", "exclude", "gpus"),
    [
        ("--nodes=2 --gres=gpu:a100:2", "", "node1:01 node2:01"),
        ("--nodes=2 --ntasks-per-node=1 --gpus=a100:6", "", "node1:0123 node2:01"),
        ("--nodes=2 --gpus=6", "node1", "node2:01"),
        ("--gpus=a100:2 --ntasks-per-gpu=1", "", "node1:01"),
        ("--nodes=2 --ntasks=3 --gpus-per-task=a100:1", "", "node1:01 node2:0"),
        ("--nodes=1 --gpus-per-node=2 --cpus-per-gpu=1 --gpu-bind=per_task:2", "", "node1:01"),
        ("--nodes=1 --ntasks=1 --gres=gpu:3 --gpu-bind=single:1", "", "node1:012"),
        ("--nodes=1 --sockets-per-node=1 --gpus-per-socket=a100:2", "", "node1:01"),
        ("--nodes=1 --exclusive", "", "node1:0123"),
    ],
)
def test_launcher_starts_a_rank_for_each_gpu_however_they_were_asked_for(slurm, workspace, options, exclude, gpus):
    (workspace.folder / "show.py").write_text(SHOW_RANKS)
    job = slurm.submit(workspace, *options.split(), "--wrap", f"{PYTHON} show.py", EXCLUDE=exclude)
    assert slurm.wait_for(job)["JobState"] == "COMPLETED", workspace.output
    seen = sorted(line.split()[1:] for line in workspace.output.splitlines() if line.startswith("rank "))
    nodes = [each.split(":") for each in gpus.split()]
    expected = [[node, local, ",".join(names)] for node, names in nodes for local in names]
    assert seen == [[str(rank), *each] for rank, each in enumerate(expected)], workspace.output


def test_a_task_of_an_array_requeues_only_itself(slurm, workspace):
    """The last task has the array's own job number."""
    workspace.configure(train_iters=FOR_EVER, save="saved", exit_duration_in_mins=0.001)
    script = f'[ "$SLURM_ARRAY_TASK_ID" = 0 ] && exec sleep 600; exec {" ".join(STAND_IN)} run.yml'
    array = slurm.submit(workspace, "--array=0-1", "--requeue", "--open-mode=append", "--wrap", script)
    wait_until(lambda: "back in the queue" in workspace.output, lambda: workspace.output)
    last = slurm.wait_for(f"{array}_1", "PENDING")
    assert (last["JobId"], last["JobState"], last["Restarts"]) == (array, "PENDING", "1")
    sibling = slurm.job(f"{array}_0")
    assert (sibling["JobState"], sibling["Restarts"]) == ("RUNNING", "0")


@pytest.mark.wide
def test_launcher_restarts_a_job_whose_rank_was_killed(slurm, workspace):
    workspace.configure(deepspeed_slurm=True, max_restarts=1, save="saved")
    job = submit_stand_in(slurm, workspace, FAULTS="kill:1:3 mistake:1:4")
    assert slurm.wait_for(job)["ExitCode"] == "2:0"
    workspace.assert_no_process_is_left()
    assert [seen["first_step"] for seen in workspace.seen_by(1)] == [0, 2]
    assert workspace.output.count("error: rank 1 ") == workspace.output.count("error: planted mistake") == 1
    assert "Traceback" not in workspace.output


@pytest.mark.wide
def test_bare_srun_requeues_at_its_time_limit_and_ends_a_frozen_rank(slurm, workspace):
    workspace.configure(train_iters=FOR_EVER, save="saved", exit_duration_in_mins=0.001)
    job = submit_stand_in(slurm, workspace, "--requeue", "--open-mode=append", through="srun")
    workspace.wait_for_ranks(2)
    assert slurm.wait_for(job, "PENDING")["Restarts"] == "1"
    assert workspace.outcome(1) == [1, "exit_duration_in_mins"]

    workspace.configure(train_iters=FOR_EVER, save="saved", watchdog_timeout=3, plugin_key=1)
    slurm.start_again_now(job)
    workspace.wait_for_ranks(2, attempt=2)
    assert workspace.seen_by(0)[1]["first_step"] == 1
    os.kill(workspace.seen_by(0)[1]["pids"][0], signal.SIGSTOP)
    frozen_at = time.monotonic()
    assert slurm.wait_for(job)["JobState"] == "FAILED"
    assert time.monotonic() - frozen_at < 30
    workspace.assert_no_process_is_left()
    assert workspace.output.count("the watchdog ended the job: rank 0") == 1


@pytest.mark.wide
def test_requeue_can_be_turned_off(slurm, workspace):
    workspace.configure(
        train_iters=FOR_EVER, save="saved", exit_duration_in_mins=0.001, requeue=False, num_nodes=1, num_gpus=2
    )
    record = slurm.wait_for(submit_stand_in(slurm, workspace, "--requeue"))
    assert (record["JobState"], record["Restarts"]) == ("COMPLETED", "0")
    environment = workspace.seen_by(0)[0]["environment"]
    assert (environment["WORLD_SIZE"], environment["SLURM_STEP_NODELIST"]) == ("2", "node1")


def test_config_mistake_under_srun_is_shown_once(slurm, workspace):
    workspace.configure(hiden_size=8)
    job = slurm.submit(workspace, "--nodes=2", "--wrap", f"srun {PYTHON} {ROOT / 'train.py'} run.yml")
    assert slurm.wait_for(job)["ExitCode"] == "2:0"
    assert workspace.output.count("hidden_size") == 1
    assert "Traceback" not in workspace.output


@pytest.mark.wide
def test_outside_a_job_the_printed_sbatch_line_works(slurm, workspace):
    workspace.configure(launcher="slurm", account="lab", comment=SHELL_TRAP, plugin_key=1)
    assert workspace.run(*slurm.prefix, *STAND_IN, "run.yml", *workspace.plugin()) == 2
    (line,) = (line for line in workspace.output.splitlines() if line.startswith("  sbatch"))
    job = slurm("sh", "-c", line, cwd=workspace.folder, env=workspace.environment).split()[-1]
    record = slurm.wait_for(job)
    assert (record["JobState"], record["Account"]) == ("COMPLETED", "lab")
    assert SHELL_TRAP in slurm("scontrol", "show", "job", job)
    assert workspace.outcome(0) == [5, None]
    assert not (workspace.folder / "pwned").exists()


def losses(workspace):
    return [
        (line["step"], line["train/lm_loss"]) for line in workspace.lines("metrics.jsonl") if "train/lm_loss" in line
    ]


def hold_after_step(workspace, step):
    """Freeze the ranks, so that the run cannot finish before SLURM has acted."""

    def has_reached_the_step():
        assert "\nerror: " not in f"\n{workspace.output}", workspace.output
        return len(losses(workspace)) >= step

    def both_ranks():
        found = []
        for process in workspace.processes():
            with suppress(psutil.NoSuchProcess):
                if process.cmdline()[1:] == ["-P", "-m", RANK_MODULE] and process.parent().name() == "slurmstepd":
                    found.append(process)
        return len(found) == 2 and found

    ranks = wait_until(both_ranks, "the ranks")
    wait_until(has_reached_the_step, lambda: f"step {step}:\n{workspace.output}", pause=0.01)
    for rank in ranks:
        rank.suspend()
    return ranks


@pytest.mark.wide
def test_shipped_script_survives_preemption_and_its_time_warning(slurm, workspace, tmp_path):
    pytest.importorskip("wandb")
    run = {"train_iters": 50, "hidden_dropout": 0.1, "num_layers": 2, "attention_config": ["global", "min_gru"]}
    plugin = ("--plugin", ROOT / "examples/min_gru.py")
    unbroken = Workspace(tmp_path / "unbroken")
    unbroken.configure(**run)
    job = slurm.submit(unbroken, ROOT / "tools/train_one_node.sbatch", "run.yml", *plugin, "--nproc", 2, PYTHON=PYTHON)
    assert slurm.wait_for(job)["JobState"] == "COMPLETED", unbroken.output

    workspace.configure(**run, use_wandb=True)
    script = ROOT / "tools/train_many_nodes.sbatch"
    job = slurm.submit(
        workspace, script, "run.yml", ROOT / "configs/slurm.yml", *plugin, PYTHON=PYTHON, WANDB_MODE="offline"
    )
    saved = workspace.folder / "checkpoints" / "run"

    hold_after_step(workspace, 3)  # SLURM wakes a job's processes before it sends SIGTERM
    slurm.submit(unbroken, "--partition=urgent", "--nodes=2", "--exclusive", "--wrap", "true")
    assert slurm.wait_for(job, "PENDING")["Restarts"] == "1", workspace.output
    preempted_at = len(losses(workspace))
    assert (saved / "latest").read_text().strip() == f"global_step{preempted_at}"
    slurm.start_again_now(job)

    ranks = hold_after_step(workspace, preempted_at + 3)
    slurm("scancel", "--batch", "--signal=USR1", job)  # what --signal=B:USR1@300 does near the time limit
    time.sleep(1)
    for rank in ranks:
        rank.resume()
    assert slurm.wait_for(job, "PENDING")["Restarts"] == "2", workspace.output
    assert (saved / "latest").read_text().strip() == f"global_step{len(losses(workspace))}"
    slurm.start_again_now(job)

    assert slurm.wait_for(job)["JobState"] == "COMPLETED", workspace.output
    workspace.assert_no_process_is_left()
    assert losses(workspace) == losses(unbroken)
    assert [step for step, _ in losses(workspace)] == list(range(1, 51))
    run_ids = [path.name.rpartition("-")[2] for path in workspace.folder.glob("logs/wandb/offline-run-*")]
    assert len(run_ids) == 3 and len(set(run_ids)) == 1
