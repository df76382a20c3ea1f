"""What the launcher needs to know about any way of starting ranks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

RANK_MODULE = "megatron_lite.launch.rank"

Starter = Literal["external", "lone rank", "nproc", "local", "slurm", "pdsh", "openmpi"]
"""What starts the ranks. `external` is srun, torchrun or mpirun, without our launcher."""


@dataclass(frozen=True)
class Command:
    """A child of the launcher: one rank, or a program such as srun that starts many. No shell reads it."""

    name: str
    arguments: list[str]
    variables: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Placement:
    world_size: int
    launcher_address: str
    """This machine, as the ranks reach it."""
    commands: Callable[[dict[str, str]], list[Command]]
    """Given the variables that a rank must have when Python starts, what to run for one attempt."""
    starter: Starter = "local"
    inherits_environment: bool = True
    is_cluster_job: bool = False
