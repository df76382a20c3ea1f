"""Training steps in processes of their own, so that each has its own peak memory, yet they can take turns."""

import io
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from functools import partial
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch

from benchmarks.peers import PeerTrainer, has_experts
from benchmarks.settings import Settings
from benchmarks.timing import Job, interleaved_medians, seconds
from megatron_lite.allocator import huge_page_variables
from megatron_lite.config import NeoXArgs, load_config
from megatron_lite.launch.alone import as_only_rank
from megatron_lite.monitoring.memory import peak_memory_bytes
from megatron_lite.training.startup import open_trainer
from megatron_lite.training.trainer import Trainer

Contestant = Callable[[torch.device], AbstractContextManager[Job]]
"""Sets up a model, and gives its step. It must be picklable."""


class Worker:
    """It has taken one step, to warm up, by the time that it exists."""

    def __init__(self, contestant: Contestant, device: torch.device) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contestant, device, theirs), daemon=True)
        self._process.start()
        theirs.close()
        self.idle_bytes: int = self._pipe.recv()
        self.step()

    def step(self) -> None:
        self._pipe.send(True)
        self.peak_bytes: int = self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(False)
        self._process.join()


def _serve(contestant: Contestant, device: torch.device, pipe: Connection) -> None:
    with contestant(device) as step:
        pipe.send(peak_memory_bytes(device))
        while pipe.recv():
            seconds(step, device)  # waits for a GPU
            pipe.send(peak_memory_bytes(device))


def our_worker(config: str, keys: dict[str, Any], device: torch.device) -> Worker:
    """With the settings that `train` would choose."""
    with patch.dict(os.environ, huge_page_variables(load_config(config, keys))):
        return Worker(partial(_ours, config, keys), device)


def peer_worker(peer: str, config: str, keys: dict[str, Any], settings: Settings, device: torch.device) -> Worker:
    with settings.for_new_processes():
        return Worker(partial(_theirs, peer, config, keys, settings), device)


def fastest_variant(
    start: Callable[[Settings], Worker], offered: Settings, trials: int
) -> tuple[Worker, Settings, int]:
    """Begin with all settings, and drop each one without which the steps are faster. Also gives the least peak seen."""
    best, settings, peaks = start(offered), offered, []
    for name in offered.names:
        rival = start(settings.without(name))
        medians = interleaved_medians({"with": best.step, "without": rival.step}, torch.device("cpu"), trials, 0)
        if medians["without"] < medians["with"]:
            best, rival, settings = rival, best, settings.without(name)
        peaks.append(rival.peak_bytes)
        rival.close()
    return best, settings, min([best.peak_bytes, *peaks])


@contextmanager
def lone_trainer(args: NeoXArgs) -> Iterator[Trainer]:
    """The real trainer, as the only rank of a job. Its step includes the batch, the optimizer and the logs."""
    with as_only_rank(args) as device, open_trainer(args, device, lambda: None) as trainer:
        yield trainer


@contextmanager
def _ours(config: str, keys: dict[str, Any], device: torch.device) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        own = {"log_dir": folder, "eval_iters": 0, "train_iters": 100, "device": device.type}
        with lone_trainer(load_config(config, keys | own)) as trainer:
            yield trainer.train_step


@contextmanager
def _theirs(peer: str, config: str, keys: dict[str, Any], settings: Settings, device: torch.device) -> Iterator[Job]:
    settings.tune_memory()
    args = load_config(config, keys)
    trainer = PeerTrainer(peer, args, device)
    if has_experts(args.model):
        theirs: Any = trainer.model.model
        theirs.set_experts_implementation("grouped_mm" if settings.grouped_experts else "eager")
    with settings.applied():
        yield partial(trainer.step, args.batch_sizes(1).micro)
