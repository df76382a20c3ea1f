"""The choice of device and backend, with torch told which GPUs to report."""

import os

import pytest
import torch.distributed as dist

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.errors import ConfigError
from megatron_lite.launch.identity import Identity
from megatron_lite.launch.process_group import choose_backend, choose_device
from megatron_lite.notices import notices_so_far
from tests.launch.stand_in import reporting_visible_gpus


def chosen_gpus(monkeypatch, *visible):
    """For the ranks of a node, each with its own CUDA_VISIBLE_DEVICES: the GPU that each takes."""
    store, chosen = dist.HashStore(), []
    for rank, names in enumerate(visible):
        monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", names)
        with reporting_visible_gpus():
            device = choose_device(LaunchConfig(), Identity(rank, len(visible), rank, len(visible)), store)
        chosen.append(names.split(",")[device.index])
    return "".join(chosen)


@pytest.mark.parametrize(
    ("keys", "device", "backend"),
    [({}, "cuda:2", "nccl"), ({"distributed_backend": "gloo"}, "cuda:2", "gloo"), ({"device": "cpu"}, "cpu", "gloo")],
)
def test_rank_takes_the_gpu_of_its_local_number(monkeypatch, keys, device, backend):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0,1,2,3")
    config, identity = LaunchConfig(**keys), Identity(rank=6, world_size=8, local_rank=2, local_world_size=4)
    with reporting_visible_gpus():
        chosen = choose_device(config, identity, dist.HashStore())
    assert (str(chosen), choose_backend(config, chosen)) == (device, backend)
    assert not notices_so_far()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [(["5", "7", "2"], "572"), (["0,1", "0,1", "2,3", "2,3"], "0123"), (["0,1", "2,3", "0,1", "2,3"], "0312")],
    ids=["its own", "by socket", "by socket, with tasks dealt in turn"],
)
def test_ranks_that_see_only_some_gpus(monkeypatch, visible, expected):
    assert chosen_gpus(monkeypatch, *visible) == expected
    assert "--gpus-per-node" in notices_so_far()[0]


@pytest.mark.parametrize(
    ("visible", "words"), [(["0,1,2,3"] * 5, "5 ranks .* 4 GPUs"), (["3"] * 2, "2 ranks .* 1 GPU ")]
)
def test_more_ranks_than_gpus(monkeypatch, visible, words):
    with pytest.raises(ConfigError, match=words):
        chosen_gpus(monkeypatch, *visible)
