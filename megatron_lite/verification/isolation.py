"""Make a config that cannot touch the real run. The launcher calls this, so it loads no torch."""

import os
import secrets
import tempfile
from pathlib import Path

from megatron_lite.config import NeoXArgs
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.inference import EvaluationConfig
from megatron_lite.config.logging import LoggingConfig
from megatron_lite.config.optimization import GuardConfig
from megatron_lite.config.section import KeyProblem
from megatron_lite.utils.inert_keys import add_inert_keys
from megatron_lite.utils.notices import notice

_KEPT = {"finetune", "background_save", "wall_clock_breakdown"}
_DEEPSPEED_MONITORS = {"tensorboard", "wandb", "comet", "csv_monitor", "flops_profiler"}


def isolated(args: NeoXArgs) -> NeoXArgs:
    """With no outputs, restarts or evaluations. `log_dir` names a scratch folder, and `load` only weights to read."""
    with args.explaining():
        _check_writable("save", args.checkpoint.save)
        _check_writable("log_dir", args.logging.log_dir)
    add_inert_keys(args.inert_keys())  # of the real run, not of the copy
    sections = (CheckpointConfig, LoggingConfig, EvaluationConfig, GuardConfig)
    keys: dict[str, object] = {key: None for section in sections for key in section.model_fields if key not in _KEPT}
    save, load = args.checkpoint.save, args.checkpoint.load
    # A live run prunes its own checkpoints, so those are left alone.
    if load and (args.checkpoint.finetune or save is None or Path(load).resolve() != Path(save).resolve()):
        keys |= {"load": load, "iteration": args.checkpoint.iteration}
    extra = {key: value for key, value in args.layout.deepspeed_extra_args.items() if key not in _DEEPSPEED_MONITORS}
    keys |= {"log_dir": str(_scratch_folder(args)), "deepspeed_extra_args": extra, "eval_iters": 0}
    keys["coord_check"] = False
    return args.with_keys(**keys, eval_micro_batch_size=None, max_restarts=0, exit_duration_in_mins=None)


def _check_writable(key: str, folder: str | None) -> None:
    """As far as that can be told without writing there. `train` would refuse it."""
    if folder is not None:
        nearest = next(filter(os.path.lexists, (Path(folder).absolute(), *Path(folder).absolute().parents)))
        if not nearest.is_dir():
            raise KeyProblem(f"{folder} cannot be made, since {nearest} is not a folder. Choose another", key)
        if not os.access(nearest, os.W_OK | os.X_OK):
            raise KeyProblem(f"the run could not write to {folder}, since {nearest} is read-only. Choose another", key)


def _scratch_folder(args: NeoXArgs) -> Path:
    """Beside `save`, which all nodes must share anyway. Without that key, in the working folder."""
    named = (args.checkpoint.save, args.checkpoint.load, args.logging.log_dir, args.logging.tensorboard_dir)
    own = [Path(folder).resolve() for folder in named if folder]
    start = own[0] if args.checkpoint.save else Path.cwd()
    outside = (each for each in (start, *start.parents) if not any(map(each.is_relative_to, own)))
    nearest = next(filter(os.path.isdir, outside), Path.cwd())
    parent = next((each for each in (nearest, Path.cwd()) if os.access(each, os.W_OK)), Path(tempfile.gettempdir()))
    if parent != nearest:
        notice(f"{nearest} is read-only, so verify saves its checkpoint in {parent}")
    return parent / f".megatron-lite-verify-{secrets.token_hex(6)}"
