"""The choice of device and backend, with torch told which GPUs to report."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch.gpu_assignment import View, assign_gpus
from megatron_lite.launch.identity import Identity
from megatron_lite.launch.process_group import choose_backend, choose_device
from megatron_lite.utils.errors import ConfigError
from megatron_lite.utils.notices import notices_so_far
from tests.launch.stand_in import reporting_visible_gpus


def chosen_gpus(*visible):
    """For the ranks of a node, each with the GPUs that it sees: the one that each takes."""
    indices = assign_gpus([View("node", rank, list(names)) for rank, names in enumerate(visible)])
    return "".join(names[index] for names, index in zip(visible, indices, strict=True))


@pytest.mark.parametrize(
    ("keys", "device", "backend"),
    [({}, "cuda:2", "nccl"), ({"distributed_backend": "gloo"}, "cuda:2", "gloo"), ({"device": "cpu"}, "cpu", "gloo")],
)
def test_rank_takes_the_gpu_of_its_local_number(monkeypatch, keys, device, backend):
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "0,1,2,3")
    config, store = LaunchConfig(**keys), dist.HashStore()
    with reporting_visible_gpus(), ThreadPoolExecutor(4) as ranks:
        chosen = list(ranks.map(lambda rank: choose_device(config, Identity(rank, 4, rank, 4), store), range(4)))
    assert (str(chosen[2]), choose_backend(config, chosen[2])) == (device, backend)
    assert not notices_so_far()


@pytest.mark.parametrize(
    ("visible", "expected"),
    [("5 7 2", "572"), ("01 01 23 23", "0123"), ("01 23 01 23", "0312"), ("012 01 0", "210")],
    ids=["its own", "by socket", "by socket, with tasks dealt in turn", "overlapping masks"],
)
def test_ranks_that_see_only_some_gpus(visible, expected):
    assert chosen_gpus(*visible.split()) == expected


def test_each_node_has_gpus_of_its_own():
    views = [View(host, rank, list(names)) for host, names in (("a", "012"), ("b", "0")) for rank in range(len(names))]
    assert assign_gpus(views) == [0, 1, 2, 0]


@pytest.mark.parametrize(
    ("visible", "words"),
    [(["0123"] * 5, "5 ranks .* 4 GPUs"), (["3"] * 2, "2 ranks .* 1 GPU "), (["0", ""], "rank 1 on node sees no GPU")],
)
def test_more_ranks_than_gpus(visible, words):
    with pytest.raises(ConfigError, match=words):
        chosen_gpus(*visible)


def test_a_job_whose_gpus_torch_cannot_use_says_so(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_GPUS", "0")
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert choose_device(LaunchConfig(), Identity(0, 1, 0, 1), dist.HashStore()).type == "cpu"
    assert "ON THE CPU" in notices_so_far()[0]
