"""The real trainer, launched on this machine."""

import sys

import pytest

from tests.launch.jobs import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.wide
def test_run_that_is_killed_again_and_again_ends_like_an_unbroken_one(workspace):
    workspace.start(sys.executable, ROOT / "benchmarks" / "soak.py", "--kills", 3, "--seed", 1, "--folder", "soak")
    assert workspace.finish(seconds=400) == 0, workspace.output
    assert "identical" in workspace.output


@pytest.mark.wide
def test_prepare_only_builds_every_cache_of_a_later_job(workspace):
    def caches():
        return {path for path in workspace.folder.parent.rglob("*") if path.suffix in (".bin", ".idx", ".npy")}

    workspace.configure(eval_iters=1, split="8,1,1", launcher="slurm")
    deepy = [sys.executable, ROOT / "deepy.py", "train.py", "run.yml", "--nproc", 2]
    assert workspace.run(*deepy, "--prepare-only") == 0, workspace.output
    prepared = caches()
    assert prepared and not workspace.lines("metrics.jsonl")
    assert workspace.run(*deepy) == 0, workspace.output
    assert caches() == prepared
    assert [line["step"] for line in workspace.lines("metrics.jsonl") if "train/lm_loss" in line] == [1, 2, 3, 4, 5]
