"""The program, checks and restart rules of a job, whatever starts its ranks."""

import os
import shutil
import time
from os.path import realpath
from typing import Any, NamedTuple

from megatron_lite.config import NeoXArgs
from megatron_lite.utils.errors import ConfigError


class Program(NamedTuple):
    """What each rank calls: `function(args, device, stop_requested)`, named as `module:function`."""

    function: str
    check_options: dict[str, Any] | None = None
    """Makes it a check, called as `function(args, device, **check_options)`. Rank 0 returns whether the check passed
    and its report, which is all that reaches stdout. A request to stop ends a check at once. Its `log_dir` is a
    scratch folder, which is removed however the job ends."""

    @property
    def is_check(self) -> bool:
        return self.check_options is not None


def remove_scratch(folder: str | None) -> None:
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def check_job(args: NeoXArgs, world_size: int, is_cluster_job: bool) -> None:
    if args.coordinates.coord_check:
        raise ConfigError(
            "coord_check takes the place of the run, in one process. Give this config to `megatron-lite train` alone, "
            "without srun, torchrun, --prepare-only or a sweep, or remove the key"
        )
    expected = args.launch.global_num_gpus
    if expected not in (None, world_size):
        raise ConfigError(
            f"global_num_gpus is {expected}, but this job has {world_size} ranks, which could change the global batch. "
            "Start that many, or remove the key"
        )
    if args.launch.max_restarts and args.checkpoint.save is None:
        raise ConfigError("max_restarts goes back to the last checkpoint, but save is not set. Set save")
    if is_cluster_job and args.data.is_demo:
        raise ConfigError("no data is configured, and a cluster job does not train on the demo corpus. Set data_path")
    args.check_trainable(world_size)


def was_started_before() -> bool:
    """Whether SLURM has requeued this job, or torchrun has restarted it."""
    return any(os.environ.get(name, "0") != "0" for name in ("SLURM_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"))


def resuming(args: NeoXArgs) -> NeoXArgs:
    """The config for a later attempt. A run that began from another folder or step resumes from `save` itself."""
    save, load = args.checkpoint.save, args.checkpoint.load
    if save is None or (
        load is not None and (args.checkpoint.iteration is not None or realpath(load) != realpath(save))
    ):
        return args
    # no_load_optim was meant for the first start, not for each restart.
    return args.with_keys(load=save, iteration=None, no_load_optim=False)


def deadline_of(args: NeoXArgs) -> float | None:
    minutes = args.launch.exit_duration_in_mins
    return None if minutes is None else time.monotonic() + 60 * minutes


def may_requeue(args: NeoXArgs) -> bool:
    """Without `save` a requeued job would start over, for ever."""
    return args.launch.requeue and args.checkpoint.save is not None
