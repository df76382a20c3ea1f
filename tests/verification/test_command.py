"""`verify` as a user runs it."""

import json
import signal
import sys

import pytest

from megatron_lite.checkpoint.lock import FolderLock
from tests.launch.jobs import Workspace, wait_until
from tests.launch.services import require, slurm_cluster
from tests.support import command, series, train_here, write_config
from tests.verification.running import HYBRID, planted

pytestmark = pytest.mark.slow

VERIFY = [sys.executable, "-m", "megatron_lite", "verify"]
GRID = {"model_parallel_size": 2, "pipe_parallel_size": 2}


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(tmp_path / "work")
    yield workspace
    workspace.clean_up()


def scratch_in(folder):
    return list(folder.rglob(".megatron-lite-verify-*"))


def files_in(*folders):
    return {
        path: (path.stat().st_mtime_ns, path.stat().st_size) for each in folders for path in [each, *each.rglob("*")]
    }


def test_a_hybrid_agrees_under_tensor_and_pipeline_parallelism(tmp_path):
    outputs = {"save": tmp_path / "run" / "saved", "tensorboard_dir": tmp_path / "board", "use_wandb": True}
    config = write_config(tmp_path, **HYBRID | GRID | outputs, s3_path=f"file://{tmp_path}/remote")
    report = json.loads(command("verify", config, "--nproc", 4, "--json", cwd=tmp_path).stdout)
    assert (report["version"], report["agrees"], report["world_size"], report["shrunk"]) == (1, True, 4, {})
    assert report["loss_difference"] < 1e-5
    assert report["grad_norm_difference"] < 1e-5
    assert 0 < max(each["difference"] for each in report["gradients"]) < 1e-4
    assert {"embedding.weight", "blocks.3.mixer.A_log"} <= {each["name"] for each in report["gradients"]}
    assert report["checks"]["resumed_update"]["difference"] == 0
    assert {path.name for path in tmp_path.iterdir()} == {"run.yml", "corpus.jsonl", ".megatron-lite"}


@pytest.mark.wide
def test_a_wrong_kernel_gradient_is_traced_to_its_layer(tmp_path):
    config = write_config(tmp_path, **HYBRID | {"attention_config": ["mamba", "mamba2", "global", "mamba"]})
    env = planted(tmp_path / "fault", "kernel_gradient_one_percent_off")
    result = command("verify", config, "--steps", 1, expect=1, env=env, cwd=tmp_path)
    assert "The first layer that disagrees is blocks.1." in result.stdout
    assert "blocks.1.mixer.A_log" in result.stdout.splitlines()[-1]
    assert not scratch_in(tmp_path)


@pytest.mark.wide
def test_a_missing_all_reduce_is_traced_to_its_layer(tmp_path):
    keys = {"attention_config": ["global", "global", "mamba", "global"], "mamba_inner_func_fusion": False}
    config = write_config(tmp_path, **HYBRID | keys, model_parallel_size=2)
    env = planted(tmp_path / "fault", "all_reduce_of_a_gradient_left_out")
    result = command("verify", config, "--nproc", 2, "--steps", 1, "--json", expect=1, env=env, cwd=tmp_path)
    report = json.loads(result.stdout)
    assert (report["agrees"], report["first_layer"]) == (False, "blocks.2")


@pytest.mark.wide
def test_base_weights_are_read_and_a_live_run_is_left_alone(tmp_path):
    base, own = tmp_path / "base", tmp_path / "own"
    trained = series(train_here(tmp_path, "first", save=base, train_iters=30))
    keys = {"load": base, "finetune": True, "save": own, "train_iters": 2}
    train_here(tmp_path, "second", **keys)
    lock = FolderLock(own)
    lock.acquire()
    try:
        before = files_in(base, own, tmp_path / "second")
        result = command("verify", tmp_path / "second.yml", "--steps", 1, cwd=tmp_path)
        assert files_in(base, own, tmp_path / "second") == before
    finally:
        lock.release()
    first_loss = float(result.stderr.partition("step 1/2 | loss ")[2].split()[0])
    assert first_loss < trained[-1] + 0.5 < trained[0] - 1


def test_a_mistake_exits_2_and_prints_no_report(tmp_path):
    result = command("verify", write_config(tmp_path, **GRID), "--nproc", 2, "--json", expect=2, cwd=tmp_path)
    assert result.stdout == ""
    assert "--nproc 4" in result.stderr


@pytest.mark.wide
def test_ctrl_c_is_no_success_and_leaves_nothing(workspace):
    workspace.configure()
    process = workspace.start(*VERIFY, "run.yml", "--steps", 10**5)
    wait_until(lambda: "step 2/" in workspace.output, lambda: workspace.output)
    assert scratch_in(workspace.folder)
    process.send_signal(signal.SIGINT)
    assert workspace.finish() == 130
    assert "AGREES" not in workspace.output
    assert not scratch_in(workspace.folder)


@pytest.mark.wide
def test_under_srun_on_two_nodes(workspace, tmp_path):
    require("slurmctld", "slurmd", "sbatch", "munged")
    workspace.configure(save="runs/saved", load="runs/saved")
    (tmp_path / "slurm").mkdir()
    srun = f"srun {' '.join(VERIFY)} run.yml --steps 1 --json > report.json"
    with slurm_cluster(tmp_path / "slurm") as slurm:
        try:
            record = slurm.wait_for(slurm.submit(workspace, "--nodes=2", "--wrap", srun))
            assert record["ExitCode"] == "0:0", workspace.output
            report = json.loads((workspace.folder / "report.json").read_text())
            assert (report["agrees"], report["world_size"]) == (True, 2)

            killing = planted(tmp_path / "fault", "killed_after_saving")
            record = slurm.wait_for(slurm.submit(workspace, "--nodes=2", "--wrap", srun, **killing))
            assert record["JobState"] == "FAILED"
            assert "rank 1" in workspace.output
        finally:
            workspace.clean_up()
            slurm.cancel_all()
    assert not scratch_in(workspace.folder)
    assert not {"runs", "logs"} & {path.name for path in workspace.folder.iterdir()}
