"""The remote copy. Its rules are tested on a real S3 server and, through the same code, on a file:// URL."""

import shutil
import time

import fsspec
import pytest
import torch

from megatron_lite.checkpoint import mirror
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notices_so_far
from tests.checkpoint import toy


class Place:
    """A save folder and its remote copy."""

    def __init__(self, tmp_path, url, client, options=None):
        self.save = tmp_path / "run"
        self.keys = {"save": self.save, "load": self.save, "s3_path": url, "s3_options": options}
        self.client, self.root = client, f"{url.partition('://')[2]}/run"

    def train(self, steps, run="a", **keys):
        return toy.train(steps, run, **self.keys | keys)

    def whole_steps(self):
        return sorted(path.split("/")[-2] for path in self.client.glob(f"{self.root}/*/manifest.json"))

    def lose_disk(self):
        shutil.rmtree(self.save)


@pytest.fixture
def on_s3(s3, tmp_path):
    return Place(tmp_path, f"s3://bucket/{tmp_path.name}", s3.client, {"endpoint_url": s3.endpoint})


@pytest.fixture(params=["file", pytest.param("s3", marks=pytest.mark.slow)])
def place(request, tmp_path):
    if request.param == "s3":
        return request.getfixturevalue("on_s3")
    return Place(tmp_path, f"file://{tmp_path}/remote", fsspec.filesystem("file"))


def wait_for_event(store, name):
    deadline = time.monotonic() + 120
    while not any(event["event"] == name for event in store.take_events()):
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_an_empty_disk_resumes_from_the_remote_copy(place):
    place.train([1, 2, 3], keep_last_n_checkpoints=1)
    assert toy.names_in(place.save) == toy.saved(3)
    assert place.whole_steps() == ["global_step1", "global_step2", "global_step3"]
    assert place.client.cat_file(f"{place.root}/latest") == b"global_step3"
    place.lose_disk()
    toy.assert_holds(place.train([]).checkpoint, 3)
    toy.assert_holds(place.train([], iteration=1).checkpoint, 1)
    with toy.job(**place.keys) as (store, _):
        pass
    assert store.take_events() == []  # nothing travels twice


def test_the_newer_side_wins(place):
    place.train([1])
    stale = shutil.copytree(place.save, place.save.with_name("stale"))
    place.train([2], s3_path=None)
    assert place.train([]).checkpoint.step == 2
    place.lose_disk()
    stale.rename(place.save)
    toy.assert_holds(place.train([]).checkpoint, 2)


def test_only_a_whole_remote_checkpoint_counts(place):
    place.train([1, 2, 3, 4])
    place.lose_disk()
    place.client.rm_file(f"{place.root}/global_step4/manifest.json")  # as an interrupted upload leaves it
    place.client.rm_file(f"{place.root}/global_step3/configs/1-model.yml")
    file = f"{place.root}/global_step2/weights-00000-000.safetensors"
    place.client.pipe_file(file, place.client.cat_file(file)[::-1])
    toy.assert_holds(place.train([]).checkpoint, 1)
    said = "\n".join(notices_so_far())
    assert f"{place.root}/global_step3 is damaged: configs/1-model.yml is missing" in said
    assert f"{place.root}/global_step2 is damaged: weights-00000-000.safetensors does not match" in said

    place.lose_disk()
    place.client.pipe_file(f"{place.root}/global_step1/manifest.json", b"{")
    with pytest.raises(CheckpointError, match="no good checkpoint is left"):
        place.train([])


def test_a_damaged_local_checkpoint_is_mended_from_the_remote(place):
    place.train([1, 2])
    toy.damage(place.save / "global_step2")
    toy.assert_holds(place.train([]).checkpoint, 2)
    assert toy.names_in(place.save) == sorted([*toy.saved(1, 2), "global_step2.damaged"])


def test_a_damaged_local_checkpoint_is_neither_uploaded_nor_pruned(place):
    place.train([1, 2], s3_path=None)
    toy.damage(place.save / "global_step1")
    place.train([3], keep_last_n_checkpoints=1)
    assert place.whole_steps() == ["global_step2", "global_step3"]
    assert toy.names_in(place.save) == toy.saved(1, 3)


def test_steps_left_behind_do_not_come_back_from_the_remote(place):
    place.train([1, 5])
    place.train([2], iteration=1, s3_path=None)  # as if the upload had not been reached
    assert place.train([]).checkpoint.step == 2
    place.lose_disk()
    toy.assert_holds(place.train([]).checkpoint, 2)
    assert place.whole_steps()[2].startswith("global_step5.superseded")


def test_a_step_saved_again_replaces_its_remote_copy(place):
    with toy.job(**place.keys) as (store, _):
        for rollbacks in range(3):
            store.save(1, toy.shards(rollbacks), toy.description(rollbacks=rollbacks))
    place.lose_disk()
    checkpoint = place.train([]).checkpoint
    assert checkpoint.state["rollbacks"] == 2
    assert torch.equal(checkpoint.read("norm"), toy.values("norm", "weight", 2))


def test_another_runs_remote_copy_is_not_overwritten(place):
    place.train([5])
    place.lose_disk()
    with pytest.raises(CheckpointError, match="would overwrite"):
        place.train([5], "b", load=None)
    place.train([9], "b", s3_path=None)
    with pytest.raises(CheckpointError, match=f"{place.root} holds the checkpoints of another run"):
        place.train([10], "b")
    assert place.whole_steps() == ["global_step5"]


@pytest.mark.slow
def test_an_outage_stops_neither_saving_nor_leaving_and_nothing_is_pruned_during_it(s3, on_s3, monkeypatch):
    monkeypatch.setattr(mirror, "LONGEST_RETRY_SECONDS", 0.1)
    keys = {"keep_last_n_checkpoints": 1}
    with toy.job(**on_s3.keys, **keys, s3_exit_timeout=0.1) as (store, _):
        store.save(1, toy.shards(1), toy.description())
        wait_for_event(store, "checkpoint_uploaded")
        s3.stop()
        for step in (2, 3):
            store.save(step, toy.shards(step), toy.description())
        wait_for_event(store, "checkpoint_upload_failed")
    assert "2, 3 are not yet in s3://" in notices_so_far()[-1]
    assert toy.names_in(on_s3.save) == toy.saved(1, 2, 3)
    with pytest.raises(CheckpointError, match="s3_path cannot be used"):
        on_s3.train([])

    s3.start()
    on_s3.train([], **keys)
    assert on_s3.whole_steps() == ["global_step1", "global_step2", "global_step3"]
    assert toy.names_in(on_s3.save) == toy.saved(3)


@pytest.mark.slow
def test_s3_chunk_size_sets_the_parts(s3, on_s3):
    large = torch.randn(3 << 20)  # 12 MiB
    with toy.job(**on_s3.keys, s3_chunk_size=5 << 20) as (store, _):
        store.save(1, [toy.whole("large", large)], toy.description())
    tag = s3.client.info(f"{on_s3.root}/global_step1/weights-00000-000.safetensors")["ETag"]
    assert tag.strip('"').endswith("-3")  # the server's count of parts
    on_s3.lose_disk()
    assert torch.equal(on_s3.train([]).checkpoint.read("large"), large)


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_wrong_keys_are_refused_before_training_and_not_shown(on_s3, monkeypatch, variable):
    monkeypatch.setenv(variable, "not-the-dummy-one")
    with pytest.raises(CheckpointError, match=r"s3_path cannot be used.*PermissionError") as raised:
        on_s3.train([])
    assert "dummy" not in str(raised.value)
    assert toy.names_in(on_s3.save) == []


def test_an_unknown_protocol_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"s3_path cannot be used.*s4"):
        toy.train([], save=tmp_path, s3_path="s4://bucket")
