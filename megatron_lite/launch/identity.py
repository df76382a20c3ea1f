"""Which rank this process is, according to whatever started it."""

import os
from typing import NamedTuple

from megatron_lite.launch import network
from megatron_lite.launch.start import slurm
from megatron_lite.utils.errors import UserError


class Identity(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    def variables(self) -> dict[str, str]:
        return {field.upper(): str(value) for field, value in self._asdict().items()}


_TORCHRUN = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_OPEN_MPI = tuple(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))
_DEEPSPEED_LOCAL_SIZE = "LOCAL_SIZE"

TORCHRUN_SERVES_STORE = "TORCHELASTIC_USE_AGENT_STORE"
IDENTITY_VARIABLES = (*_TORCHRUN, *_OPEN_MPI, _DEEPSPEED_LOCAL_SIZE, TORCHRUN_SERVES_STORE)
"""What a launcher must not pass down from whatever started it."""


def given_identity() -> Identity | None:
    """None if this process is nobody's rank. The innermost starter wins, as when srun runs one torchrun per node."""
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        identity = _from_torch_variables()
    elif _OPEN_MPI[0] in os.environ:
        identity = Identity(*(_number(name) for name in _OPEN_MPI))
    elif slurm.is_task():
        tasks = slurm.expand_counts(os.environ["SLURM_STEP_TASKS_PER_NODE"])
        identity = Identity(
            _number("SLURM_PROCID"), sum(tasks), _number("SLURM_LOCALID"), tasks[_number("SLURM_NODEID")]
        )
    else:
        return None
    if identity.rank >= identity.world_size or identity.local_rank >= identity.local_world_size:
        described = " ".join(f"{name}={value}" for name, value in identity.variables().items())
        raise UserError(f"the environment describes no possible rank ({described}). Ranks count from 0")
    return identity


def _from_torch_variables() -> Identity:
    """Hand-written starters often leave out the local numbers."""
    rank, world_size = _number("RANK"), _number("WORLD_SIZE")
    on_one_machine = network.is_loopback(os.environ.get("MASTER_ADDR", ""))
    local_rank = _number("LOCAL_RANK", default=rank if on_one_machine else 0)
    local_size = _number(_DEEPSPEED_LOCAL_SIZE, default=world_size if on_one_machine else local_rank + 1)
    return Identity(rank, world_size, local_rank, _number("LOCAL_WORLD_SIZE", default=local_size))


def _number(name: str, default: int = 0) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise UserError(f"the environment variable {name} must be a whole number, not {text!r}. Correct or unset it")
    return int(text)
