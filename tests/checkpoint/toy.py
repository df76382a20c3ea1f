"""A stand-in for the trainer: tensors whose right values follow from the run and the step alone."""

import math
from contextlib import contextmanager

import torch

from megatron_lite.checkpoint import CheckpointStore, Description, NamedShard
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.parallel.sharding import Shard

SHAPES = {"embedding": (6, 4), "norm": (4,)}
KINDS = ("weight", "exp_avg")


def values(name, kind, step, run="a", shapes=SHAPES):
    start = 1000 * step + 100 * KINDS.index(kind) + ord(run[0]) / 128
    return torch.arange(math.prod(shapes[name]), dtype=torch.float32).view(shapes[name]) + start


def whole(name, tensor, kind="weight"):
    return NamedShard(name, kind, tuple(tensor.shape), Shard((0,) * tensor.dim(), tensor))


def shards(step, run="a", shapes=SHAPES):
    return [whole(name, values(name, kind, step, run, shapes), kind) for name in shapes for kind in KINDS]


def description(run="a", **state):
    return Description({"hidden_size": 4}, {"model.yml": "hidden_size: 4\n"}, None, {"run_id": run, **state})


def assert_holds(checkpoint, step, run="a"):
    assert checkpoint.step == step
    for name in SHAPES:
        for kind in KINDS:
            assert torch.equal(checkpoint.read(name, kind), values(name, kind, step, run))


def config(**keys):
    return CheckpointConfig(**{key: str(value) if hasattr(value, "parts") else value for key, value in keys.items()})


@contextmanager
def job(**keys):
    with CheckpointStore(config(**keys), None) as store:
        yield store, store.find_start()


def train(steps, run="a", **keys):
    """One launch that saves `steps`. Returns where it started."""
    with job(**keys) as (store, start):
        for step in steps:
            store.save(step, shards(step, run), description(run))
    return start


def names_in(folder):
    return sorted(entry.name for entry in folder.iterdir())


def saved(*steps):
    return sorted([f"global_step{step}" for step in steps] + ["latest"])


def flip_last_byte(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def damage(step_folder):
    flip_last_byte(next(step_folder.glob("optimizer-*")))
