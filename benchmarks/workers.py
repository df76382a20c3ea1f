"""Training steps in processes of their own, so that each has its own peak memory, yet they can take turns."""

import io
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stderr
from multiprocessing.connection import Connection
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist

from benchmarks.timing import Job, seconds
from megatron_lite.config import load_config
from megatron_lite.monitoring.memory import peak_memory_bytes
from megatron_lite.training.startup import open_trainer

Contestant = Callable[[torch.device], AbstractContextManager[Job]]
"""Sets up a model, and gives its step. It must be picklable."""


class Worker:
    def __init__(self, contestant: Contestant, device: torch.device, variables: dict[str, str]) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(contestant, device, theirs), daemon=True)
        with patch.dict(os.environ, variables | os.environ):
            self._process.start()
        theirs.close()
        self.idle_bytes: int = self._pipe.recv()
        self.peak_bytes = self.idle_bytes

    def step(self) -> None:
        self._pipe.send(True)
        self.peak_bytes = self._pipe.recv()

    def close(self) -> None:
        self._pipe.send(False)
        self._process.join()


def _serve(contestant: Contestant, device: torch.device, pipe: Connection) -> None:
    with contestant(device) as step:
        pipe.send(peak_memory_bytes(device))
        while pipe.recv():
            seconds(step, device)  # waits for a GPU
            pipe.send(peak_memory_bytes(device))


@contextmanager
def ours(config: str, keys: dict[str, Any], device: torch.device) -> Iterator[Job]:
    """The trainer's real step: reading the batch, DeepSpeed, clipping, the optimizer and the logs."""
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(io.StringIO()):
        args = load_config(config, keys | {"log_dir": folder, "eval_iters": 0, "train_iters": 100})
        with open_trainer(args, device, lambda: None) as trainer:
            yield trainer.train_step
    dist.destroy_process_group()


@contextmanager
def theirs(kind: str, keys: dict[str, Any], shape: tuple[int, int], device: torch.device) -> Iterator[Job]:
    """A plain loop over a transformers model, with clipping and PyTorch's fused AdamW. In bf16 on a GPU."""
    import transformers

    transformers.logging.set_verbosity_error()
    config = transformers.AutoConfig.for_model(kind, use_cache=False, **keys)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, betas=(0.9, 0.95), weight_decay=0.1, fused=True)
    tokens = torch.randint(config.vocab_size, shape, device=device)

    def step() -> None:
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = model(tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    yield step
