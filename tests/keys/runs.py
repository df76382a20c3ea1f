"""The ways to run a config that several sections share, from the cheapest to the dearest."""

import io
import os
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megatron_lite.training import train
from megatron_lite.training.job import open_job
from megatron_lite.training.startup import open_trainer
from megatron_lite.utils.errors import TrainingError, UserError
from tests.keys.table import Observation
from tests.keys.workspace import config
from tests.support import metric_lines, run_record, series

CPU = torch.device("cpu")


def opened(keys):
    """The job with its data open, and no model."""
    return open_job(config(keys), 1, None)


def served(split):
    """The tokens and targets of a split's first samples."""

    def look(job):
        rows = getattr(job, split).rows(0, 12 if split == "train" else 4)
        return rows.tokens.tolist(), rows.targets.tolist()

    return Observation(opened, look)


class Trained(NamedTuple):
    folder: Path
    stderr: str

    @property
    def logs(self):
        return self.folder / "logs/run"


@contextmanager
def as_only_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with patch.dict(os.environ, RANK="0", LOCAL_RANK="0", WORLD_SIZE="1"):
            yield
    finally:
        dist.destroy_process_group()


def trained(keys):
    args = config(keys)
    args.check_trainable(1)
    with as_only_rank(), redirect_stderr(io.StringIO()) as stderr:
        train(args, CPU)
    return Trained(Path.cwd(), stderr.getvalue())


def metric(name):
    return Observation(trained, lambda run: series(run.logs, name))


def steps_with(prefix):
    """The steps at which a metric whose name begins so was logged."""

    def look(run):
        return [line["step"] for line in metric_lines(run.logs) if any(name.startswith(prefix) for name in line)]

    return Observation(trained, look)


def names_in(pattern, run=trained):
    """The names of the files in the working folder that match."""
    return Observation(run, lambda result: sorted(path.name for path in result.folder.glob(pattern)))


def recorded(look):
    """Something in `run.json`."""
    return Observation(trained, lambda run: look(run_record(run.logs)))


def _error_of(keys):
    try:
        trained(keys)
    except (UserError, TrainingError) as error:
        return str(error)
    return None


def ends_with(words):
    """Whether the run ends in an error with these words. No other error is expected."""

    def look(error):
        assert error is None or words in error, error
        return error is not None

    return Observation(_error_of, look)


class Launches(TorchDispatchMode):
    """Records each operator and collective, with the shapes and formats of its tensors."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [f"{each.dtype}{list(each.shape)}" for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        if "mm" in operator.name():  # what cuBLAS would be told
            tensors.append(torch.backends.cuda.matmul.fp32_precision)
        self.calls.append(" ".join([operator.name(), *tensors]))
        return operator(*args, **kwargs or {})


def launches_of_steps(keys):
    """On every rank of a group: those of all training steps, and of one validation."""
    args, tf32 = config(keys), torch.backends.cuda.matmul.fp32_precision
    args.check_trainable(dist.get_world_size())
    with open_trainer(args, CPU, lambda: None) as trainer, Launches() as launches:
        for _ in range(trainer.job.total_steps):
            trainer.train_step()
        if trainer.job.valid is not None:
            trainer.validation.on_split("validation", trainer.job.valid, trainer.state.step)
    torch.backends.cuda.matmul.fp32_precision = tf32
    return launches.calls


def launched(keys):
    with as_only_rank():
        return launches_of_steps({"train_iters": 1} | keys)


LOSS = metric("train/lm_loss")
STEPS = steps_with("train/lm_loss")
LAUNCHES = Observation(launched)
MATMULS = Observation(launched, lambda calls: [call for call in calls if "mm" in call.split()[0]])
