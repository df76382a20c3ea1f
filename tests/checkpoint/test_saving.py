import errno
import fcntl
import os
import shutil
import threading

import pytest
import torch
from pydantic import ValidationError

from megatron_lite.checkpoint import Checkpoint, lock
from megatron_lite.checkpoint import store as store_module
from megatron_lite.checkpoint.tensor_files import HostBuffer
from megatron_lite.utils.errors import CheckpointError, TrainingError
from tests.checkpoint import toy


def before_each_write(monkeypatch, action):
    write_shards = store_module.write_shards
    monkeypatch.setattr(store_module, "write_shards", lambda *arguments: (action(), write_shards(*arguments))[1])


def test_training_goes_on_while_a_copy_is_written(tmp_path, monkeypatch):
    allowed = threading.Event()
    before_each_write(monkeypatch, lambda: allowed.wait(20))
    with toy.job(save=tmp_path) as (store, _):
        shards, description = toy.shards(1), toy.description(losses=[1.0])
        store.save(1, shards, description)
        assert not (tmp_path / "global_step1").exists()
        for shard in shards:
            shard.data.zero_()
        description.state["losses"].append(2.0)
        allowed.set()
        store.wait()
        toy.assert_holds(Checkpoint.open(tmp_path), 1)
        assert Checkpoint.open(tmp_path).state["losses"] == [1.0]
        [event] = store.take_events()
        assert (event["event"], event["step"], store.take_events()) == ("checkpoint_saved", 1, [])
        assert event["paused_seconds"] < event["seconds"]


def test_the_host_copy_takes_any_dtype_and_grows(tmp_path):
    tensors = {"odd": torch.randn(3).half(), "wide": torch.randn(5, 3).double().T, "scalar": torch.tensor(2.0)}
    with toy.job(save=tmp_path) as (store, _):
        for step in (1, 3, 2):
            store.save(step, [toy.whole(name, tensors[name]) for name in list(tensors)[:step]], toy.description())
            checkpoint = store.newest()
            assert len(checkpoint.shapes) == step
            for name in checkpoint.shapes:
                torch.testing.assert_close(checkpoint.read(name), tensors[name], rtol=0, atol=0)


def test_no_room_for_the_host_copy_names_the_way_out():
    with pytest.raises(CheckpointError, match="background_save: false"):
        HostBuffer().copy([toy.whole("huge", torch.zeros(1).expand(1 << 58))])


def test_background_save_off_writes_before_it_returns(tmp_path, monkeypatch):
    threads = []
    before_each_write(monkeypatch, lambda: threads.append(threading.current_thread()))
    with toy.job(save=tmp_path, background_save=False) as (store, _):
        store.save(1, toy.shards(1), toy.description())
        toy.assert_holds(Checkpoint.open(tmp_path), 1)
    assert threads == [threading.current_thread()]


def test_pruning_spares_the_newest_the_kept_and_what_it_does_not_know(tmp_path):
    keys = {"save": f"{tmp_path}/", "load": tmp_path, "keep_last_n_checkpoints": 2}
    (tmp_path / "global_step1_best").mkdir()
    with toy.job(**keys, extra_save_iters=[0]) as (store, _):
        for step in (0, 1, 2, 9, 10):
            store.save(step, toy.shards(step), toy.description(), keep=step == 2)
    assert toy.names_in(tmp_path) == sorted([*toy.saved(0, 2, 9, 10), "global_step1_best"])
    toy.train([11, 12], **keys, extra_save_iters=[9])  # step 0 stays although the config no longer lists it
    assert toy.names_in(tmp_path) == sorted([*toy.saved(0, 2, 9, 11, 12), "global_step1_best"])


def test_after_a_rollback_the_same_step_is_saved_again(tmp_path):
    with toy.job(save=tmp_path, keep_last_n_checkpoints=1) as (store, _):
        assert store.newest() is None
        store.save(1, toy.shards(1), toy.description(), keep=True)
        toy.assert_holds(store.newest(), 1)
        store.save(1, toy.shards(1), toy.description(rollbacks=1))
        store.save(2, toy.shards(2), toy.description())
        store.wait()
        toy.damage(tmp_path / "global_step2")
        assert store.newest().state["rollbacks"] == 1
        store.save(2, toy.shards(2), toy.description())
    assert toy.names_in(tmp_path) == sorted([*toy.saved(1, 2), "global_step2.damaged"])


def test_no_save_optim_stores_the_weights_alone(tmp_path):
    toy.train([1], save=tmp_path, no_save_optim=True)
    assert Checkpoint.open(tmp_path).kinds == {"weight"}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_non_finite_values_are_refused(tmp_path, value, dtype):
    moments = torch.zeros(10, 100, dtype=dtype)
    moments[7, 33] = value
    with toy.job(save=tmp_path) as (store, _), pytest.raises(TrainingError, match=r"head \(exp_avg\) holds a NaN"):
        store.save(1, [toy.whole("head", moments.T, "exp_avg")], toy.description())
    assert toy.names_in(tmp_path) == []


def test_one_failed_write_is_outlived_but_a_failed_last_one_is_raised(tmp_path, monkeypatch, capsys):
    outcomes = [errno.EIO, None, errno.EDQUOT]

    def fail():
        if code := outcomes.pop(0):
            raise OSError(code, os.strerror(code))

    before_each_write(monkeypatch, fail)
    with pytest.raises(CheckpointError, match=r"step 3 could not be saved.*quota"):
        toy.train([1, 2, 3], save=tmp_path, keep_last_n_checkpoints=1)
    assert "warning: step 1 could not be saved" in capsys.readouterr().err
    assert toy.names_in(tmp_path) == toy.saved(2)


def test_a_save_under_way_is_finished_when_training_fails(tmp_path):
    with pytest.raises(ZeroDivisionError), toy.job(save=tmp_path) as (store, _):
        store.save(1, toy.shards(1), toy.description())
        raise ZeroDivisionError
    assert toy.names_in(tmp_path) == toy.saved(1)


def test_an_unusable_save_is_refused_on_entry(tmp_path):
    toy.train([1], save=tmp_path)
    for save, message in (
        (tmp_path / "latest", "is a file"),
        (tmp_path / "latest" / "run", "Not a directory"),
        (tmp_path / "global_step1", "one step's folder"),
        ("/proc/run", "cannot be written"),
    ):
        with pytest.raises(CheckpointError, match=message):
            toy.train([], save=save)


def test_a_folder_deleted_under_the_job_is_made_again(tmp_path):
    with toy.job(save=tmp_path / "run") as (store, _):
        shutil.rmtree(tmp_path / "run")
        store.save(1, toy.shards(1), toy.description())
    assert toy.names_in(tmp_path / "run") == toy.saved(1)


def test_without_file_locks_the_earlier_job_stops(tmp_path, monkeypatch):
    def no_locks(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "lockf", no_locks)
    with toy.job(save=tmp_path, background_save=False) as (earlier, _):
        with pytest.raises(CheckpointError, match="another job"):
            toy.train([], save=tmp_path)
        monkeypatch.setattr(lock, "_held_here", set())  # as if the next were another process
        with toy.job(save=tmp_path) as (later, _):
            with pytest.raises(CheckpointError, match="another job"):
                earlier.save(1, toy.shards(1), toy.description())
            later.save(1, toy.shards(1, "b"), toy.description("b"))
        with pytest.raises(CheckpointError, match="another job"):  # even once the later one has ended
            earlier.save(1, toy.shards(1), toy.description())
    toy.assert_holds(Checkpoint.open(tmp_path), 1, "b")


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({}, []),
        ({"checkpoint_factor": 400, "extra_save_iters": [0, 3]}, [0, 3, 400, 800]),
        ({"checkpoint_factor": 10, "checkpoint_scale": "log"}, [1, 10, 100, 1000]),
        ({"checkpoint_factor": 2.5, "checkpoint_scale": "log"}, [1, 2, 6, 15, 39, 97, 244, 610]),
    ],
)
def test_save_steps(keys, steps):
    config = toy.config(**keys)
    assert [step for step in range(1001) if config.is_save_step(step)] == steps


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"checkpoint_factor": 1.5}, "whole number"),
        ({"checkpoint_factor": 1, "checkpoint_scale": "log"}, "above 1"),
        ({"save": "s3://bucket/run"}, "local folder"),
        ({"iteration": 1}, "Set load"),
        ({"s3_path": "s3://bucket"}, "Set save"),
        ({"save": "run", "s3_path": "sftp://me:word@host/runs"}, "credential"),
        ({"s3_options": {"client_kwargs": {"aws_secret_access_key": "word"}}}, "credential"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, message):
    with pytest.raises(ValidationError, match=message):
        toy.config(**keys)
