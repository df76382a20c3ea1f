"""Kills, full disks, locks and several ranks, with real processes."""

import itertools
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from megatron_lite.checkpoint import Checkpoint, lock
from megatron_lite.utils.errors import CheckpointError
from tests.checkpoint import jobs, toy

pytestmark = pytest.mark.slow


def exit_codes(children):
    for child in children:
        child.start()
    try:
        for child in children:
            child.join(90)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()


def run_ranks(processes, work, ranks, folder):
    children = [processes.Process(target=jobs.as_rank, args=(work, rank, ranks, folder)) for rank in range(ranks)]
    assert exit_codes(children) == [0] * ranks


@pytest.mark.parametrize("step", [2, 1], ids=["new step", "same step again"])
def test_a_kill_before_any_file_operation_leaves_a_good_checkpoint(tmp_path, processes, step):
    toy.train([1], save=tmp_path / "before", load=tmp_path / "before")
    found_the_new_one = []
    for operations in itertools.count():
        folder = shutil.copytree(tmp_path / "before", tmp_path / str(operations))
        [code] = exit_codes([processes.Process(target=jobs.save_until_killed, args=(folder, step, operations))])
        Checkpoint.open(folder).verify()
        checkpoint = toy.train([], save=folder, load=folder).checkpoint
        found_the_new_one.append("again" in checkpoint.state)
        toy.assert_holds(checkpoint, step if found_the_new_one[-1] else 1)
        assert toy.names_in(folder) in (toy.saved(1), toy.saved(1, 2), toy.saved(2))
        assert (folder / "latest").read_text() == checkpoint.path.name
        if code == 0:
            break
        assert code == -signal.SIGKILL
    assert found_the_new_one == sorted(found_the_new_one)
    assert min(found_the_new_one.count(False), found_the_new_one.count(True)) > 5
    assert toy.names_in(folder) == toy.saved(step)


def test_a_live_job_locks_the_folder_and_a_dead_one_does_not(tmp_path, processes, monkeypatch):
    monkeypatch.setattr(lock, "PATIENCE_SECONDS", 0)
    ours, theirs = processes.Pipe()
    holder = processes.Process(target=jobs.hold_lock, args=(tmp_path, theirs))
    holder.start()
    theirs.close()
    with ours:
        try:
            assert ours.recv() == "locked"
            with pytest.raises(CheckpointError, match=rf"another job \(process {holder.pid} on "):
                toy.train([1], save=tmp_path)
        finally:
            holder.kill()
            holder.join()
        toy.train([1], save=tmp_path)
    assert toy.names_in(tmp_path) == toy.saved(1)


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    mount = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=256k none "$0" && exec "$@"', tmp_path]
    if not shutil.which("unshare") or subprocess.run([*mount, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system in a private namespace")
    program = "import sys, pathlib, tests.checkpoint.jobs as jobs; jobs.fill_the_disk(pathlib.Path(sys.argv[1]))"
    command = [*mount, sys.executable, "-c", program, tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert result.returncode == 0, result.stderr
    assert "warning: step 2 could not be saved" in result.stderr
    assert json.loads(result.stdout) == toy.saved(1, 4)


def test_ranks_share_failures_and_resume_under_another_split(tmp_path, processes):
    folder = tmp_path / "run"
    run_ranks(processes, jobs.save_by_rows_through_failures, 2, tmp_path)
    assert toy.names_in(folder) == toy.saved(1, 5, 6)
    toy.flip_last_byte(folder / "global_step6" / "optimizer-00001-000.safetensors")
    run_ranks(processes, jobs.resume_by_columns, 3, tmp_path)
    assert toy.names_in(folder) == sorted([*toy.saved(1, 5, 6), "global_step6.damaged"])
    toy.assert_holds(Checkpoint.open(folder), 6)


def test_a_failing_rank_leaves_without_its_peers(tmp_path, processes):
    run_ranks(processes, jobs.fail_while_a_peer_hangs, 2, tmp_path)
    assert toy.train([], save=tmp_path / "run", load=tmp_path / "run") is None
    assert toy.names_in(tmp_path / "run") == []
