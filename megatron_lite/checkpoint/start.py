"""Which checkpoint a run starts from. Nothing here writes, or reads more than manifests."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from megatron_lite.checkpoint.folder import (
    LATEST,
    is_step_folder,
    latest_in,
    refuse_foreign,
    save_folder_below,
    step_named,
    steps_in,
)
from megatron_lite.checkpoint.manifest import DamagedCheckpoint, Origin, read_manifest
from megatron_lite.checkpoint.reader import Checkpoint
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice

Report = Callable[..., None]  # report(event, **details), for the run record


class Start(NamedTuple):
    checkpoint: Checkpoint
    weights_only: bool  # begin at step 0, with a new optimizer, schedule and data order
    restart: bool = False  # a launch like this one saved it, so `no_load_optim` has had its effect already


class Decision(NamedTuple):
    start: Start | None
    origin: Origin | None  # to record in the run's checkpoints


class Damage:
    """The checkpoints found to be damaged. Each is named once, and passed over from then on."""

    def __init__(self, report: Report = lambda event, **details: None) -> None:
        self._report = report
        self._errors: dict[Path, DamagedCheckpoint] = {}

    def __contains__(self, path: Path) -> bool:
        return _identity(path) in self._errors

    def __getitem__(self, path: Path) -> DamagedCheckpoint:
        return self._errors[_identity(path)]

    def add(self, path: Path, error: DamagedCheckpoint) -> None:
        self._errors[_identity(path)] = error
        notice(f"{error}. It is kept, but not used")
        self._report("damaged", path=str(path), problem=error.problem)

    def forget(self, path: Path) -> None:
        self._errors.pop(_identity(path), None)

    def newest_good(self, steps: dict[int, Path]) -> Checkpoint | None:
        """The newest that is not known to be damaged, and whose manifest is sound."""
        for step, path in reversed(steps.items()):
            if path not in self:
                try:
                    manifest = read_manifest(path)
                    if manifest.step != step:
                        raise DamagedCheckpoint(path, f"it holds step {manifest.step}")
                    return Checkpoint(path, manifest)
                except DamagedCheckpoint as error:
                    self.add(path, error)
        return None


def _identity(path: Path) -> Path:
    return path.parent.resolve() / path.name


class LoadSource(NamedTuple):
    """What `load` and `iteration` point at."""

    folder: Path  # the save folder that holds, or would hold, the steps
    steps: dict[int, Path]  # those that may be used
    wanted: int | None  # the one step asked for


def peek_start(config: CheckpointConfig) -> Start | None:
    """Where a run would start, judging by local manifests: no lock, no download, no check of the tensors."""
    return None if config.load is None and not config.finetune else decide(config, Damage()).start


def decide(config: CheckpointConfig, damage: Damage) -> Decision:
    if config.finetune and config.load is None:
        raise CheckpointError(
            "finetune takes its weights from load, which is not set, so the run would train from random weights. "
            "Set load to the base model's checkpoint, or remove finetune"
        )
    source = source_of(config)
    base = damage.newest_good(source.steps) if source else None
    origin = Origin(
        load=config.load,
        run_id=base.manifest.run_id if base else None,
        step=source.wanted if source else None,
        finetune=config.finetune,
        no_load_optim=config.no_load_optim and base is not None,
    )
    if config.save is not None:
        save = Path(config.save)
        refuse_foreign(save)
        if own := _newest_or_stop(save, steps_in(save), damage):
            if source is None:
                raise would_overwrite(config, save)
            if _is_restart(origin, own, in_save=same_folder(source.folder, save)):
                if base is None or base.path.resolve() != own.path.resolve():
                    began = config.load if config.iteration is None else f"step {config.iteration} of {config.load}"
                    notice(
                        f"this run has already started from {began}, so it resumes from its own {own.path}. "
                        "To start from there again, set another save"
                    )
                return _resume(own, config, origin)
            if base is not None:
                if config.finetune or base.manifest.run_id != own.manifest.run_id:
                    raise would_overwrite(config, save)
                if own.step > base.step and not same_folder(source.folder, save):
                    if source.wanted is not None:
                        raise would_overwrite(config, save)
                    notice(f"{own.path} is a later step of the run in {config.load}, so the run resumes from it")
                    return _resume(own, config, origin)
            elif source.wanted is None and not source.steps:
                raise would_overwrite(config, save)
    if source is not None and base is None:
        _stop_unless_fresh(config, source, damage)
    return Decision(Start(base, weights_only=config.finetune) if base else None, origin)


def source_of(config: CheckpointConfig) -> LoadSource | None:
    if config.load is None:
        return None
    load = Path(config.load)
    refuse_foreign(load)
    if not is_step_folder(load):
        steps = {step: path for step, path in steps_in(load).items() if config.iteration in (None, step)}
        return LoadSource(load, steps, config.iteration)
    step = step_named(load.name)
    if step is None:
        step = read_manifest(load).step
    if config.iteration not in (None, step):
        raise CheckpointError(f"load is step {step} ({load}), but iteration is {config.iteration}. Remove iteration")
    return LoadSource(load.resolve().parent, {step: load} if load.exists() else {}, step)


def same_folder(one: Path, other: Path) -> bool:
    return one.resolve() == other.resolve()


def would_overwrite(config: CheckpointConfig, place: object) -> CheckpointError:
    starts = "afresh, since load is not set" if config.load is None else f"from load ({config.load})"
    return CheckpointError(
        f"{place} holds the checkpoints of another run, which this one would overwrite: it starts {starts}. "
        f"To continue that run, set load: {config.save}{' without finetune' if config.finetune else ''}. "
        "To begin a new one, give it its own save folder"
    )


def _resume(own: Checkpoint, config: CheckpointConfig, asked: Origin) -> Decision:
    earlier = own.manifest.origin
    origin = (earlier or asked).model_copy(update={"no_load_optim": config.no_load_optim})
    return Decision(Start(own, weights_only=False, restart=origin == earlier), origin)


def _is_restart(asked: Origin, own: Checkpoint, in_save: bool) -> bool:
    """Whether `own`, the newest checkpoint in `save`, came from a launch like this one."""
    earlier = own.manifest.origin
    if in_save and asked.step is None:
        return not asked.finetune or (earlier is not None and earlier.finetune)
    if earlier is None or (earlier.finetune, earlier.step) != (asked.finetune, asked.step):
        return False
    # What the run began from may have been moved, or pruned, since.
    return earlier.load == asked.load if asked.run_id is None else earlier.run_id == asked.run_id


def _newest_or_stop(folder: Path, steps: dict[int, Path], damage: Damage) -> Checkpoint | None:
    """None only if nothing was ever saved: a run whose checkpoints are lost must not begin again unasked."""
    if newest := damage.newest_good(steps):
        return newest
    if steps:
        raise CheckpointError(
            f"no good checkpoint is left to start from in {folder}: {damage[steps[max(steps)]]}. "
            "Restore one, or start from another folder and save to a new one"
        )
    if (named := latest_in(folder)) is not None:
        raise CheckpointError(
            f"{folder / LATEST} names {named[:40]!r}, but the folder holds no checkpoint. "
            f"Restore it, or remove {LATEST} to start afresh"
        )
    return None


def _stop_unless_fresh(config: CheckpointConfig, source: LoadSource, damage: Damage) -> None:
    """`load` has nothing good to give. That is in order only on the first launch of a run."""
    if source.wanted is not None:
        problem = damage[source.steps[source.wanted]] if source.steps else f"there is no step {source.wanted}"
        others = ", ".join(str(step) for step in steps_in(source.folder) if step != source.wanted) or "none"
        raise CheckpointError(f"cannot start from {config.load}: {problem}. Other steps saved there: {others}")
    _newest_or_stop(source.folder, source.steps, damage)
    if config.finetune:
        raise CheckpointError(f"finetune takes its weights from load, but there is no checkpoint in {config.load}")
    if config.save is not None and same_folder(source.folder, Path(config.save)):
        return
    if config.no_load_optim:
        raise CheckpointError(
            f"no_load_optim goes on from the weights in load, but there is no checkpoint in {config.load}"
        )
    is_above_save = config.save is not None and Path(config.save).resolve().is_relative_to(source.folder.resolve())
    if not is_above_save and (inner := save_folder_below(source.folder)):
        raise CheckpointError(f"there is no checkpoint in {config.load} itself. Did you mean load: {inner}?")
