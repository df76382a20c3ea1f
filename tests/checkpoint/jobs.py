"""What the tests' child processes do."""

import json
import os
import resource
import signal
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from megatron_lite.checkpoint import CheckpointStore, NamedShard, store
from megatron_lite.parallel.sharding import Sharding
from megatron_lite.utils.errors import CheckpointError, TrainingError
from tests.checkpoint import toy


def save_until_killed(folder, step, operations):
    """Die by SIGKILL just before the save's n-th file operation."""

    def count(event, arguments):
        nonlocal operations
        changes = event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir")
        if changes or (event == "open" and str(arguments[0]).startswith(str(folder))):
            operations -= 1
            if operations < 0:
                os.kill(os.getpid(), signal.SIGKILL)

    with toy.job(save=folder, load=folder, keep_last_n_checkpoints=1) as (checkpoints, _):
        sys.addaudithook(count)
        checkpoints.save(step, toy.shards(step), toy.description(again=True))


def hold_lock(folder, connection):
    with toy.job(save=folder):
        if os.fork() == 0:  # like a data worker that outlives its rank, until the test closes the pipe
            connection.poll(60)
            os._exit(0)
        connection.send("locked")
        time.sleep(60)


def fill_the_disk(folder):
    """`folder` is a file system of its own, too small for `large`."""
    large = [toy.whole("large", torch.ones(1 << 18))]
    with toy.job(save=folder, load=folder, keep_last_n_checkpoints=1) as (checkpoints, _):
        checkpoints.save(1, toy.shards(1), toy.description())
        checkpoints.save(2, large, toy.description())
        with pytest.raises(CheckpointError, match=r"step 3 could not be saved.*No space left on device"):
            checkpoints.save(3, large, toy.description())
    assert toy.names_in(folder) == toy.saved(1)
    toy.assert_holds(toy.train([4], save=folder, load=folder).checkpoint, 1)
    print(json.dumps(toy.names_in(folder)))


def as_rank(work, rank, ranks, folder):
    os.environ.update(RANK=str(rank), GLOO_SOCKET_IFNAME="lo")
    meeting = f"file://{folder}/meeting-{work.__name__}"
    dist.init_process_group("gloo", init_method=meeting, rank=rank, world_size=ranks, timeout=timedelta(seconds=100))
    work(rank, ranks, dist.new_group(backend="gloo"), Path(folder) / "run")
    sys.stderr.flush()
    os._exit(0)


def share(step, rank, ranks, axis):
    """This rank's shards, with every tensor split along `axis`, or its last."""
    for name, shape in toy.SHAPES.items():
        sharding = Sharding(shape, axis=min(axis, len(shape) - 1))
        for kind in toy.KINDS:
            for block in sharding.shards(torch.zeros(sharding.local_shape(ranks)).flatten(), rank, ranks):
                block.data.copy_(toy.values(name, kind, step)[block.slices])
                yield NamedShard(name, kind, shape, block)


def save_by_rows_through_failures(rank, ranks, group, folder):
    def save(step, extra=()):
        checkpoints.save(step, [*share(step, rank, ranks, axis=0), *extra], toy.description())

    with CheckpointStore(toy.config(save=folder, load=folder), group) as checkpoints:
        assert checkpoints.find_start() is None
        save(1)
        with pytest.raises(TrainingError, match=r"bad \(weight\) holds a NaN or an infinity, so step 2"):
            save(2, [toy.whole("bad", torch.tensor([0, -torch.inf]))] if rank == 1 else [])

        save(3, [toy.whole("replicated", torch.ones(2))])
        with pytest.raises(CheckpointError, match=r"shards of replicated \(weight\) do not cover \[2\] exactly once"):
            checkpoints.wait()

        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        if rank == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (64, limits[1]))
        save(4)
        with pytest.raises(CheckpointError, match=r"step 4 could not be saved.*File too large"):
            checkpoints.wait()
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)

        save(5)
        toy.assert_holds(checkpoints.newest(), 5)
        save(6)


def resume_by_columns(rank, ranks, group, folder):
    with pytest.raises(CheckpointError, match="would overwrite"):  # noqa: SIM117
        with CheckpointStore(toy.config(save=folder), group) as checkpoints:
            checkpoints.find_start()
    with CheckpointStore(toy.config(save=folder, load=folder), group) as checkpoints:
        checkpoint = checkpoints.find_start().checkpoint
        assert checkpoint.step == 5
        for name, kind, _, block in share(0, rank, ranks, axis=1):
            checkpoint.read_into(name, kind, block)
            assert torch.equal(block.data, toy.values(name, kind, 5)[block.slices])
        checkpoints.save(6, share(6, rank, ranks, axis=1), toy.description())


def fail_while_a_peer_hangs(rank, ranks, group, folder):
    store.GRACE_SECONDS = 0.1
    left = folder.with_name("left")
    if rank == 1:  # its writer never joins the first rank's
        store.write_shards = lambda *arguments: time.sleep(100)
    with pytest.raises(ZeroDivisionError), CheckpointStore(toy.config(save=folder), group) as checkpoints:
        checkpoints.save(1, share(1, rank, ranks, axis=0), toy.description())
        while rank == 1 and not left.exists():
            time.sleep(0.05)
        raise ZeroDivisionError
    left.touch()
