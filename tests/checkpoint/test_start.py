"""Which checkpoint a launch starts from, and which launches are refused."""

import re
import shlex
import shutil

import pytest

from megatron_lite.checkpoint import Checkpoint, peek_start, write_checkpoint
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notices_so_far
from tests.checkpoint import toy


@pytest.fixture
def run(tmp_path):
    """A save folder with steps 2, 4 and 10."""
    folder = tmp_path / "run"
    assert toy.train([2, 4, 10], save=folder, load=folder) is None
    return folder


def test_resumes_the_newest_step_however_the_folder_is_spelt(run, monkeypatch):
    monkeypatch.chdir(run.parent)
    for load in (run, "run/", "./run/../run"):
        start = toy.train([], save=f"{run}/", load=load)
        toy.assert_holds(start.checkpoint, 10)
        assert not start.weights_only
    assert peek_start(toy.config(save=run, load=run)).checkpoint.step == 10
    assert peek_start(toy.config(save=run)) is None
    assert toy.names_in(run) == toy.saved(2, 4, 10)


def test_one_step_is_picked_by_iteration_or_by_its_folder(run, tmp_path):
    toy.assert_holds(toy.train([], load=run, iteration=4).checkpoint, 4)
    toy.assert_holds(toy.train([], load=run / "global_step2").checkpoint, 2)
    toy.assert_holds(toy.train([], load=shutil.copytree(run / "global_step4", tmp_path / "best")).checkpoint, 4)
    for keys in ({"load": run, "iteration": 5}, {"load": run / "global_step5"}):
        with pytest.raises(CheckpointError, match=r"there is no step 5\. Other steps saved there: 2, 4, 10"):
            toy.train([], **keys)
    with pytest.raises(CheckpointError, match="iteration is 2"):
        toy.train([], load=run / "global_step4", iteration=2)


@pytest.mark.parametrize("by_folder", [False, True])
def test_going_back_sets_later_steps_aside_and_survives_a_restart(run, by_folder):
    keys = {"save": run, "load": run / "global_step2"} if by_folder else {"save": run, "load": run, "iteration": 2}
    with toy.job(**keys) as (store, start):
        assert start.checkpoint.step == store.newest().step == 2
    assert toy.names_in(run) == toy.saved(2, 4, 10)  # nothing moves until there is something new

    toy.train([6], **keys, keep_last_n_checkpoints=1)
    assert toy.names_in(run) == ["global_step10.superseded", "global_step4.superseded", "global_step6", "latest"]
    toy.assert_holds(Checkpoint.open(run / "global_step10.superseded"), 10)
    start = toy.train([], **keys)
    assert (start.checkpoint.step, start.restart) == (6, True)
    assert f"already started from {keys['load'] if by_folder else f'step 2 of {run}'}," in notices_so_far()[-1]
    assert "set another save" in notices_so_far()[-1]


def test_finetune_takes_weights_once_then_resumes_itself(run, tmp_path):
    keys = {"save": tmp_path / "tuned", "load": run, "finetune": True}
    start = toy.train([1], "b", **keys)
    assert (start.checkpoint.step, start.weights_only) == (10, True)
    for step in (1, 2):
        start = toy.train([step + 1], "b", **keys)
        toy.assert_holds(start.checkpoint, step, "b")
        assert not start.weights_only
        shutil.rmtree(run, ignore_errors=True)  # the base model is no longer needed


def test_finetune_tells_imported_models_apart(tmp_path):
    for name, step in (("one", 0), ("other", 1), ("one again", 0)):
        write_checkpoint(tmp_path / name, 0, toy.shards(step), toy.description()._replace(state={}))
    keys = {"save": tmp_path / "tuned", "finetune": True}
    toy.train([5], "b", load=tmp_path / "one", **keys)
    assert toy.train([], load=tmp_path / "one again", **keys).checkpoint.step == 5
    with pytest.raises(CheckpointError, match="would overwrite"):
        toy.train([], load=tmp_path / "other", **keys)


def test_branch_resumes_itself_even_when_its_parent_has_gone_further(run, tmp_path):
    branch = tmp_path / "branch"
    assert not toy.train([12], save=branch, load=run).restart
    toy.train([20], save=run, load=run)
    start = toy.train([], save=branch, load=run)
    assert (start.checkpoint.path, start.restart) == (branch / "global_step12", True)


@pytest.mark.parametrize("in_own_folder", [True, False])
def test_no_load_optim_acts_once_each_time_it_is_turned_on(run, tmp_path, in_own_folder):
    keys = {"save": run if in_own_folder else tmp_path / "branch", "load": run}
    resets = []
    for step, asked in enumerate([True, True, False, True, True], start=11):
        start = toy.train([step], **keys, no_load_optim=asked)
        resets.append(asked and not start.restart)
    assert resets == [True, False, False, True, False]


def test_of_two_folders_of_one_run_the_later_step_is_used(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    toy.train([12], save=run, load=run)
    assert toy.train([], save=run, load=copy).checkpoint.path == run / "global_step12"
    assert toy.train([], save=copy, load=run).checkpoint.path == run / "global_step12"


def test_launches_that_would_overwrite_another_run(run, tmp_path):
    other = tmp_path / "other"
    toy.train([20], "b", save=other)
    copy = shutil.copytree(run, tmp_path / "copy")
    for keys in (
        {},
        {"load": other},
        {"load": other, "finetune": True},
        {"load": run, "finetune": True},
        {"load": tmp_path / "misspelt"},
        {"load": copy, "iteration": 2},
    ):
        with pytest.raises(CheckpointError, match=f"would overwrite.*set load: {run}"):
            toy.train([10], "c", save=run, **keys)
    assert toy.names_in(run) == toy.saved(2, 4, 10)
    toy.assert_holds(Checkpoint.open(run), 10)


def test_finetune_from_nothing_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="finetune takes its weights from load"):
        toy.train([], load=tmp_path / "misspelt", finetune=True)


def test_damaged_steps_are_named_passed_over_and_kept(run):
    toy.damage(run / "global_step10")
    (run / "global_step4" / "manifest.json").unlink()
    with toy.job(save=run, load=run, keep_last_n_checkpoints=1) as (store, start):
        toy.assert_holds(start.checkpoint, 2)
        said = "\n".join(notices_so_far())
        assert "global_step10 is damaged: optimizer-00000-000.safetensors does not match its checksum" in said
        assert "global_step4 is damaged: manifest.json is missing" in said
        assert [event["event"] for event in store.take_events()] == ["checkpoint_damaged"] * 2
        store.save(4, toy.shards(4), toy.description())
    assert toy.names_in(run) == ["global_step10.damaged", "global_step4", "global_step4.damaged", "latest"]
    toy.assert_holds(Checkpoint.open(run), 4)


def test_no_other_step_stands_in_for_the_one_asked_for(run):
    toy.damage(run / "global_step4")
    with pytest.raises(CheckpointError, match="global_step4 is damaged"):
        toy.train([], load=run, iteration=4)


def test_a_run_whose_checkpoints_are_lost_does_not_start_afresh(run):
    for step in (2, 4, 10):
        toy.damage(run / f"global_step{step}")
    for keys in ({"save": run}, {}):
        with pytest.raises(CheckpointError, match="no good checkpoint is left"):
            toy.train([], load=run, **keys)
    assert toy.names_in(run) == toy.saved(2, 4, 10)
    for step in (2, 4, 10):
        shutil.rmtree(run / f"global_step{step}")
    with pytest.raises(CheckpointError, match="names 'global_step10', but the folder holds no checkpoint"):
        toy.train([], save=run, load=run)


def test_an_edited_latest_is_not_passed_over_in_silence(run):
    (run / "latest").write_bytes(b"\xef\xbb\xbfglobal_step2\r\n")
    assert toy.train([], save=run, load=run).checkpoint.step == 10
    assert "To go back, set iteration" in notices_so_far()[-1]
    assert (run / "latest").read_text() == "global_step10"


@pytest.mark.parametrize("file", ["mp_rank_00_model_states.pt", "layer_00-model_00-model_states.pt"])
def test_neox_checkpoints_are_recognised_and_untouched(tmp_path, file):
    (tmp_path / "global_step5").mkdir()
    (tmp_path / "global_step5" / file).touch()
    before = tmp_path.stat().st_mtime_ns
    for keys in ({"save": tmp_path, "keep_last_n_checkpoints": 1}, {"load": tmp_path}):
        with pytest.raises(CheckpointError, match=f"megatron-lite import {tmp_path} OUT"):
            toy.train([6], **keys)
    with pytest.raises(CheckpointError, match="GPT-NeoX's own"):
        Checkpoint.open(tmp_path / "global_step5")
    assert (toy.names_in(tmp_path), tmp_path.stat().st_mtime_ns) == (["global_step5"], before)


def test_the_printed_import_command_survives_a_shell(tmp_path):
    folder = tmp_path / "it's $HOME; a run"
    (folder / "global_step5").mkdir(parents=True)
    (folder / "global_step5" / "mp_rank_00_model_states.pt").touch()
    with pytest.raises(CheckpointError) as refusal:
        toy.train([], load=folder)
    command = re.search("megatron-lite import .*? OUT", str(refusal.value))[0]
    assert shlex.split(command) == ["megatron-lite", "import", str(folder), "OUT"]


def test_a_hugging_face_folder_is_not_taken_for_an_empty_one(tmp_path):
    (tmp_path / "config.json").touch()
    (tmp_path / "model.safetensors").touch()
    with pytest.raises(CheckpointError, match=r"Hugging Face model.*megatron-lite import"):
        toy.train([], load=tmp_path)
