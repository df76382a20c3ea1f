"""Which run a launch belongs to, and in which folder that run logs.

A run is the line of checkpoints in one `save` folder. That folder may be moved, renamed or fetched from `s3_path`.
"""

import os
import uuid
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from megatron_lite.checkpoint import Checkpoint, Start
from megatron_lite.checkpoint.folder import steps_in
from megatron_lite.checkpoint.lock import ProcessLock
from megatron_lite.checkpoint.start import same_folder
from megatron_lite.config import NeoXArgs
from megatron_lite.monitoring.log_folder import earlier_runs, read_record
from megatron_lite.monitoring.record_format import Parent, Record
from megatron_lite.training.evaluation.task_jobs import HELD_FOLDER
from megatron_lite.training.state import TrainState
from megatron_lite.utils.errors import CheckpointError, ConfigError
from megatron_lite.utils.notices import notice

_ID_IN_NAMES = 8  # characters


class RunIdentity(NamedTuple):
    run_id: str
    parent: Parent | None
    log_dir: Path
    own_logs: Path | None
    """Where the run's logs are so far. None for a new run, or one whose logs are lost."""
    is_new: bool


def identify_run(args: NeoXArgs, start: Start | None, state: TrainState, locks: ExitStack) -> RunIdentity:
    """On the first rank. The log folder stays locked until `locks` is closed."""
    run_id, parent, is_new = state.run_id, state.parent, True
    if start is not None and not start.weights_only and _goes_on(args, start.checkpoint):
        is_new = False
    elif start is not None:
        base = start.checkpoint
        run_id = uuid.uuid4().hex[:16]
        parent = Parent(
            run_id=base.state.get("run_id"),
            checkpoint=os.path.abspath(base.path),
            step=base.step,
            finetune=start.weights_only,
        )
    own_logs = None if is_new else _find_logs(args, run_id)
    log_dir = _claim_folder(args, run_id, parent, own_logs, locks)
    if own_logs is None and not is_new and read_record(log_dir) is None:
        own_logs = log_dir  # nothing says that the metrics there are another run's
    return RunIdentity(run_id, parent, log_dir, own_logs, is_new)


def _goes_on(args: NeoXArgs, checkpoint: Checkpoint) -> bool:
    """Whether this launch continues the run that wrote `checkpoint`, or else branches from it."""
    save, run_id = args.checkpoint.save, checkpoint.manifest.run_id
    if save is None or not (steps_in(Path(save)) or same_folder(checkpoint.path.parent, Path(save))):
        return False
    if not _lives_elsewhere(args, checkpoint.config, run_id) or _find_logs(args, run_id):
        return True
    notice(
        f"{save} is a copy of {checkpoint.config['save']}, which still holds that run, so this is a new run that "
        "branches from it. To move a run, move its save folder, or copy its log_dir along with it"
    )
    return False


def _lives_elsewhere(args: NeoXArgs, stored_config: dict[str, Any], run_id: str) -> bool:
    """Whether `stored_config` names another `save` than ours, and the run is still there."""
    ours, theirs, url = Path(args.checkpoint.save or ""), stored_config.get("save"), args.checkpoint.s3_path
    if not isinstance(theirs, str) or same_folder(Path(theirs), ours):
        return False
    if url is not None and (url, ours.name) == (stored_config.get("s3_path"), Path(theirs).name):
        return False  # both stand for one remote copy
    try:
        return Checkpoint.open(theirs).manifest.run_id == run_id
    except (CheckpointError, OSError):
        return False


def _find_logs(args: NeoXArgs, run_id: str) -> Path | None:
    asked = Path(args.logging.log_dir)
    beside = sorted(asked.parent.glob(f"*-{run_id[:_ID_IN_NAMES]}")) if _has_default_log_dir(args) else []
    for folder in (*beside, asked):
        for place in (folder, *earlier_runs(folder)):
            if (record := read_record(place)) is not None and record.run_id == run_id:
                is_copy = not same_folder(Path(str(record.config.get("log_dir"))), folder)
                if is_copy or not _lives_elsewhere(args, record.config, run_id):
                    return place
    return None


def _claim_folder(args: NeoXArgs, run_id: str, parent: Parent | None, own_logs: Path | None, locks: ExitStack) -> Path:
    asked = Path(args.logging.log_dir)
    if not _has_default_log_dir(args):
        return _lock(asked, locks)
    if own_logs is not None and own_logs != asked and own_logs.parent != asked:
        return _lock(own_logs, locks)  # it has had a folder of its own since an earlier start

    if own_logs != asked and (other := read_record(asked)) is not None and _is_expected_back(other, parent):
        why = "holds the logs of another run"
    else:
        try:
            return _lock(asked, locks, patient=own_logs == asked)
        except _InUse:
            if own_logs == asked:
                raise
            why = "is in use by another job"
    label = Path(os.path.abspath(args.checkpoint.save)).name[:64] if args.checkpoint.save else ""
    own = asked.with_name("-".join(filter(None, (asked.name, label, run_id[:_ID_IN_NAMES]))))
    notice(f"{asked} {why}, so this run logs to {own}")
    return _lock(own, locks)


def _is_expected_back(other: Record, parent: Parent | None) -> bool:
    """A branch's trunk is, and so are an array's tasks that wait in the queue, and evaluation jobs that do."""
    if (parent is not None and not parent.finetune) or "SLURM_ARRAY_JOB_ID" in os.environ:
        return True
    save = other.config.get("save")
    return isinstance(save, str) and any(Path(save, HELD_FOLDER).glob("global_step*"))


class _InUse(ConfigError):
    pass


def _lock(folder: Path, locks: ExitStack, patient: bool = True) -> Path:
    lock = ProcessLock(folder / ".log-lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if not lock.acquire(patient):
            raise _InUse(
                f"another job ({lock.holder()}) is logging to {folder}. End it, or give this one its own log_dir"
            )
    except OSError as error:
        raise ConfigError(f"log_dir {folder} cannot be written ({error.strerror}). Choose another.") from None
    locks.callback(lock.release)
    return folder


def _has_default_log_dir(args: NeoXArgs) -> bool:
    return args.origin_of("log_dir") in (None, "the default")
