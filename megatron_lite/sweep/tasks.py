"""A run that is ready to start: its config with its own folders, and what a worker needs to train it."""

import json
import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from megatron_lite.config import NeoXArgs
from megatron_lite.config.launch import LaunchConfig
from megatron_lite.launch.environment import variables_for_ranks
from megatron_lite.plugins.loading import for_other_processes
from megatron_lite.sweep.grid import Point, starts_afresh
from megatron_lite.sweep.state import RunFolders


class Task(NamedTuple):
    folders: RunFolders
    args: NeoXArgs
    world_size: int

    @classmethod
    def of(cls, point: Point, folders: RunFolders) -> Self:
        """No two runs share a place that they write to."""
        logging, checkpoint, name = point.args.logging, point.args.checkpoint, folders.name
        sweep = folders.sweep.resolve().name
        keys: dict[str, Any] = {"save": str(folders.save), "log_dir": str(folders.log_dir), "master_port": None}
        if starts_afresh(point):
            keys["load"] = keys["save"]
        for key in ("tensorboard_dir", "memory_profiling_path"):
            if shared := getattr(logging, key):
                keys[key] = os.path.join(shared, sweep, name)
        if checkpoint.s3_path:
            keys["s3_path"] = f"{checkpoint.s3_path.rstrip('/')}/{sweep}"
        if logging.use_wandb:
            keys["wandb_run_name"] = f"{logging.wandb_run_name}-{name}" if logging.wandb_run_name else name
            keys["wandb_group"] = logging.wandb_group or sweep
        return cls(folders, point.args.with_keys(**keys), point.world_size)

    @property
    def nodes(self) -> int:
        return self.args.launch.num_nodes or 1

    def as_json(self) -> dict[str, Any]:
        if self.nodes > 1:
            args = self.args.with_keys(launcher="slurm", num_gpus=self.world_size // self.nodes)
        else:  # the sweep has acted on these
            used = ("launcher", "deepspeed_slurm", "num_nodes", "num_gpus", "account", "comment")
            args = self.args.with_keys(**dict.fromkeys(used))
        return {
            "name": self.folders.name,
            "config": args.to_json(),
            "nproc": None if self.nodes > 1 else self.world_size,
        }


def worker_command() -> list[str]:
    return [sys.executable, "-P", "-m", "megatron_lite.sweep.worker"]


def worker_variables() -> dict[str, str]:
    """PYTHONPATH, for a clone that is not installed."""
    return variables_for_ranks(LaunchConfig(), inherited=True)[0]


def worker_input(tasks: Sequence[Task]) -> str:
    spec = {"folder": str(tasks[0].folders.sweep), "plugins": for_other_processes()}
    return json.dumps(spec | {"tasks": [task.as_json() for task in tasks]}) + "\n"
