"""The choice of device and back end, with torch told how many GPUs to report."""

import pytest
import torch

from megatron_lite.config.launch import LaunchConfig
from megatron_lite.errors import ConfigError
from megatron_lite.launch.identity import Identity
from megatron_lite.launch.process_group import choose_backend, choose_device


@pytest.fixture(autouse=True)
def four_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)


@pytest.mark.parametrize(
    ("keys", "device", "backend"),
    [({}, "cuda:2", "nccl"), ({"distributed_backend": "gloo"}, "cuda:2", "gloo"), ({"device": "cpu"}, "cpu", "gloo")],
)
def test_rank_takes_the_gpu_of_its_local_number(keys, device, backend):
    config = LaunchConfig(**keys)
    chosen = choose_device(config, Identity(rank=6, world_size=8, local_rank=2, local_world_size=4))
    assert (str(chosen), choose_backend(config, chosen)) == (device, backend)


def test_more_ranks_than_gpus():
    with pytest.raises(ConfigError, match=r"5 ranks run on .* 4 GPUs"):
        choose_device(LaunchConfig(), Identity(0, 5, 0, 5))
