"""Where the ranks run, and what ends or restarts them."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from megatron_lite.config.section import ONE_OR_MANY, Count, FilePath, KeyProblem, NonNegative, Positive, Section
from megatron_lite.utils.redaction import holds_credential

HOST_NAME = r"[A-Za-z0-9_][A-Za-z0-9_.-]*"  # no leading dash, which ssh would read as an option

_HOST_AND_SLOTS = rf"{HOST_NAME}(:[0-9]+(,[0-9]+)*)?"
_SET_BY_THE_LAUNCHER = {"RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}

_Limit = Annotated[Positive | None, BeforeValidator(lambda value: None if value in (-1, "-1") else value)]


class LaunchConfig(Section):
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """Where to train. `auto` takes the GPUs if there are any, else the CPU. `cuda` makes a missing GPU an error."""

    distributed_backend: Literal["nccl", "gloo"] | None = None
    """The `torch.distributed` backend. By default nccl on GPUs and gloo on the CPU, where nccl becomes gloo."""

    launcher: Literal["pdsh", "openmpi", "slurm"] | None = None
    """What starts the ranks on other machines. By default `slurm` inside a SLURM job of several tasks or nodes, and
    `pdsh` with a hostfile. `--nproc` always runs on this machine."""

    launcher_args: Annotated[tuple[str, ...], ONE_OR_MANY] = ()
    """More arguments for `srun`, `pdsh` or `mpirun`, one list item each. Checkpoints and logs keep only the options'
    names."""

    deepspeed_slurm: bool = False
    """The same as `launcher: slurm`."""

    deepspeed_mpi: bool = False
    """The same as `launcher: openmpi` with `force_multi`."""

    hostfile: FilePath | None = None
    """A file of `HOST slots=N` lines. By default `$DLTS_HOSTFILE`, else `/job/hostfile` if that exists."""

    include: str | None = None
    """Use only these hosts and slots of the hostfile, as in `node1@node2:0,2`. With no hostfile the one host is
    `localhost`. Under SLURM it names whole nodes of the job."""

    exclude: str | None = None
    """Leave out these hosts and slots, written as for `include`."""

    num_nodes: _Limit = None
    """Use only the first so many hosts of the hostfile or the SLURM job."""

    num_gpus: _Limit = None
    """Ranks on each host. By default its slots in the hostfile, its tasks in the SLURM job, or its GPUs."""

    global_num_gpus: Positive | None = None
    """The number of ranks that the config is written for. A job of another size is refused, since its global batch
    could differ."""

    force_multi: bool = False
    """Go through the launcher even when the hostfile leaves one host. Otherwise that job runs on this machine."""

    no_ssh_check: bool = False
    """Do not test, before `pdsh` starts, that the first host can be reached by ssh without a password."""

    master_addr: str | None = None
    """Where the ranks of a job on several machines find rank 0. By default the first host. `$MASTER_ADDR` wins."""

    master_port: Annotated[int, Field(gt=0, lt=65536)] | None = None
    """The port at which the ranks meet. By default a free one on one machine, one made from the job's number under
    SLURM, and 29500 with a hostfile. `$MASTER_PORT` wins in a job on several machines."""

    account: str | None = None
    """The SLURM account, for `srun` and for the `sbatch` line that is printed outside a job."""

    comment: str | None = None
    """A SLURM comment, for `srun` and for the `sbatch` line that is printed outside a job."""

    env: dict[str, str] = Field(default_factory=dict)
    """Environment variables for every rank, set before torch is loaded, as in `{NCCL_DEBUG: WARN}`. Checkpoints and
    logs keep only their names. A plain credential, such as `HF_TOKEN`, is refused: export it in the shell."""

    max_restarts: Count = 0
    """How many times the launcher brings a crashed or hung job back from its last checkpoint. Needs `save`."""

    exit_duration_in_mins: Annotated[float, Field(gt=0)] | None = None
    """Save and leave after this much wall time."""

    requeue: bool = True
    """Put a SLURM batch job back in the queue when SIGUSR1, a preemption or `exit_duration_in_mins` has stopped it,
    so that it goes on from `save`. A job that `scancel` ended stays ended."""

    watchdog_timeout: NonNegative = 1800
    """End the job, with the stacks of the stuck rank, after this many seconds without progress. Building a data cache
    does not count. 0 turns the watchdog off."""

    @property
    def chosen_launcher(self) -> Literal["pdsh", "openmpi", "slurm"] | None:
        return "slurm" if self.deepspeed_slurm else "openmpi" if self.deepspeed_mpi else self.launcher

    @field_validator("include", "exclude", mode="before")
    @classmethod
    def _join_hosts(cls, hosts: Any) -> Any:
        return "@".join(map(str, hosts)) if isinstance(hosts, list) else hosts

    @field_validator("include", "exclude")
    @classmethod
    def _check_selection(cls, selection: str | None) -> str | None:
        if selection and not re.fullmatch(rf"{_HOST_AND_SLOTS}(@{_HOST_AND_SLOTS})*", selection):
            raise ValueError("write hosts and their slots as in node1@node2:0,2")
        return selection or None

    @field_validator("master_addr")
    @classmethod
    def _check_address(cls, address: str | None) -> str | None:
        if address is not None and not re.fullmatch(rf"{HOST_NAME}|[0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:]*", address):
            raise ValueError("give a host name or an IP address, without a port")
        return address

    @field_validator("account", "comment", "launcher_args")
    @classmethod
    def _check_arguments(cls, value: str | tuple[str, ...] | None) -> str | tuple[str, ...] | None:
        if "\0" in "".join(value or ""):
            raise ValueError("a command's argument cannot hold a NUL character")
        return value

    @field_validator("env", mode="before")
    @classmethod
    def _numbers_as_text(cls, env: Any) -> Any:
        if not isinstance(env, dict):
            return env
        for name, value in env.items():
            if isinstance(value, bool):  # YAML reads on, yes and true alike, and programs do not
                raise ValueError(f"put the value of {name} in quotes, spelled as the program expects it")
        return {name: str(value) if isinstance(value, int | float) else value for name, value in env.items()}

    @field_validator("env")
    @classmethod
    def _check_env(cls, env: dict[str, str]) -> dict[str, str]:
        for name, value in env.items():
            if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name) or "\0" in value:
                raise ValueError(f"{name!r} cannot be set as an environment variable")
            if name in _SET_BY_THE_LAUNCHER:
                raise ValueError(f"the launcher sets {name}; remove it")
            if holds_credential({name: None}):
                raise ValueError(
                    f"{name} looks like a credential, and configs get shared; export it in your shell instead"
                )
        return env

    @model_validator(mode="after")
    def _check_keys_agree(self) -> Self:
        if self.deepspeed_slurm and self.deepspeed_mpi:
            raise KeyProblem("a job has one launcher; remove one of them", "deepspeed_slurm", "deepspeed_mpi")
        if self.launcher not in (None, self.chosen_launcher):
            flag = "deepspeed_slurm" if self.deepspeed_slurm else "deepspeed_mpi"
            raise KeyProblem(f"{flag} means launcher: {self.chosen_launcher}; remove one of them", "launcher", flag)
        if self.include and self.exclude:
            raise KeyProblem("give include or exclude, not both", "include", "exclude")
        by_name = "include" if self.include else "exclude" if self.exclude else None
        by_count = "num_nodes" if self.num_nodes else "num_gpus" if self.num_gpus else None
        if by_name and by_count:
            raise KeyProblem("choose hosts and slots by name or by number, not both", by_name, by_count)
        return self
