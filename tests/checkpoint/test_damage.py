"""Seeded property tests: whatever happens to the files, the result is the right one or our error."""

import copy
import json
import random

import pytest
import xxhash

from megatron_lite.checkpoint import Checkpoint, write_checkpoint
from megatron_lite.checkpoint.manifest import DamagedCheckpoint
from megatron_lite.utils.errors import CheckpointError
from tests.checkpoint import toy

ODD_VALUES = [None, True, -1, 0, 1, 5, 2**64, 0.5, float("nan"), "", "x", "../x", "/x", [], [0], [[]], {}, {"x": {}}]


@pytest.fixture
def folder(tmp_path):
    return write_checkpoint(tmp_path, 1, toy.shards(1), toy.description())


def read_everything(folder):
    checkpoint = Checkpoint.open(folder)
    toy.assert_holds(checkpoint, 1)
    return checkpoint.config_files


def mangled(content, rng):
    at, length = rng.randrange(len(content)), rng.randint(1, 9)
    return rng.choice(
        [
            content[:at],
            content[:at] + bytes([content[at] ^ 1 << rng.randrange(8)]) + content[at + 1 :],
            content[:at] + content[at + length :],
            content[:at] + rng.randbytes(length) + content[at:],
            bytes(len(content)),
            content * 2,
        ]
    )


def write_with_right_checksum(folder, body):
    first_line = f'{{"checksum": "{xxhash.xxh3_128_hexdigest(body)}",\n'
    (folder / "manifest.json").write_bytes(first_line.encode() + body)


def rewrite(folder, fields):
    write_with_right_checksum(folder, json.dumps(fields).encode()[1:])


def fields_of(folder):
    fields = json.loads((folder / "manifest.json").read_bytes())
    del fields["checksum"]
    return fields


def places(node):
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield node, key
        yield from places(node[key])


def test_any_change_to_any_file_is_found_and_named(folder):
    rng = random.Random(0)
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    assert len(files) == 4
    for path in files:
        content = path.read_bytes()
        for changed in [None, *(mangled(content, rng) for _ in range(100))]:
            path.unlink() if changed is None else path.write_bytes(changed)
            for use in (read_everything, lambda folder: Checkpoint.open(folder).verify()):
                with pytest.raises(DamagedCheckpoint, match=path.name):
                    use(folder)
        path.write_bytes(content)
    assert read_everything(folder) == toy.description().config_files


def test_a_wrong_manifest_with_a_right_checksum_never_gives_wrong_tensors(folder):
    rng, original, refused = random.Random(1), fields_of(folder), 0
    for _ in range(1000):
        fields = copy.deepcopy(original)
        parent, key = rng.choice([place for place in places(fields) if place[1] != "step"])
        if rng.random() < 0.2:
            del parent[key]
        else:
            other_parent, other_key = rng.choice(list(places(original)))
            parent[key] = rng.choice([rng.choice(ODD_VALUES), other_parent[other_key]])
        rewrite(folder, fields)
        try:
            read_everything(folder)
        except CheckpointError:
            refused += 1
    assert refused > 800


@pytest.mark.parametrize(
    "body", [b"", b"}", b"\xff", b'"a": ' + b"[" * 100_000, b'"step": ' + b"9" * 5000 + b"}"], ids=len
)
def test_a_manifest_that_is_not_one(folder, body):
    write_with_right_checksum(folder, body)
    with pytest.raises(DamagedCheckpoint, match=r"manifest\.json"):
        Checkpoint.open(folder)


def test_a_manifest_cannot_point_outside_its_folder(folder):
    fields = fields_of(folder)
    fields["files"]["../latest"] = {"size": 12, "checksum": xxhash.xxh3_128_hexdigest(b"global_step1")}
    rewrite(folder, fields)
    with pytest.raises(DamagedCheckpoint, match="not a path inside"):
        Checkpoint.open(folder)


def test_a_later_format_stops_the_run_instead_of_sending_it_back_a_step(tmp_path):
    toy.train([1, 2], save=tmp_path)
    rewrite(tmp_path / "global_step2", fields_of(tmp_path / "global_step2") | {"version": 2, "new": 1})
    with pytest.raises(CheckpointError, match=r"format version 2.*Upgrade"):
        toy.train([], save=tmp_path, load=tmp_path)
