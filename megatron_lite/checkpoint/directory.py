"""The `save` directory, which rank 0 manages: publishing checkpoints, setting them aside and pruning them."""

import threading
from collections.abc import Collection
from pathlib import Path

from megatron_lite.checkpoint import folder
from megatron_lite.checkpoint.lock import FolderLock
from megatron_lite.checkpoint.manifest import MANIFEST, Manifest, read_manifest
from megatron_lite.checkpoint.start import Damage, Report
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice


class CheckpointDirectory:
    def __init__(self, path: Path, config: CheckpointConfig, damage: Damage, report: Report) -> None:
        self.path = path
        self.lock = FolderLock(path)
        self.changing = threading.RLock()  # the writer's thread and the uploader's both come here
        self._config, self._damage, self._report = config, damage, report

    def open(self) -> None:
        if self.path.is_file():
            raise CheckpointError(f"save must be a folder, but {self.path} is a file")
        folder.refuse_foreign(self.path)
        if (self.path / MANIFEST).exists():
            raise CheckpointError(f"save ({self.path}) is one step's folder. Give the folder above it, or a new one")
        self.lock.acquire()

    def new_staging(self, step: int) -> Path:
        with self.changing:
            self.lock.confirm()
            staging = folder.hidden_path(self.path, step)
            staging.mkdir()
            return staging

    def is_kept(self, step: int) -> bool:
        manifest = self._manifest_at(self.path / folder.step_name(step))
        return manifest is not None and manifest.keep

    def add_newest(self, staging: Path, manifest: Manifest) -> Path:
        """Publish a checkpoint as the one to resume from. Only the same run's same step is ever overwritten."""
        with self.changing:
            self.lock.confirm()
            for step, path in reversed(folder.steps_in(self.path).items()):
                if path in self._damage:
                    self._set_aside(path, step, "damaged")
                elif step > manifest.step or (step == manifest.step and not self._is_same_launch(path, manifest)):
                    self._set_aside(path, step, "superseded")
            return folder.publish(staging, manifest.step)

    def add_earlier(self, staging: Path, step: int) -> Path:
        with self.changing:
            if (path := self.path / folder.step_name(step)).exists():
                self._set_aside(path, step, "damaged")
            return folder.publish(staging, step)

    def leave_behind(self, step: int) -> None:
        """Set aside the steps after `step`, from which the run has gone back to take another course."""
        with self.changing:
            self.lock.confirm()
            for later, path in reversed(folder.steps_in(self.path).items()):
                if later > step:
                    self._set_aside(path, later, "damaged" if path in self._damage else "superseded")

    def prune(self, spare: Collection[int] = ()) -> None:
        """Delete what is neither among the newest, nor marked to be kept, nor in `spare`.

        While the run is in a loss spike, the newest checkpoint from before the spike stays too.
        """
        if (count := self._config.keep_last_n_checkpoints) is None:
            return
        with self.changing:
            steps = [(step, path) for step, path in folder.steps_in(self.path).items() if path not in self._damage]
            if len(steps) <= count or (newest := self._manifest_at(steps[-1][1])) is None:
                return
            last_good_step = newest.state.get("last_good_step", newest.step)
            before_spike = max((step for step, _ in steps if step <= last_good_step), default=None)
            for step, path in steps[:-count]:
                if step in spare or step == before_spike or step in (self._config.extra_save_iters or ()):
                    continue
                manifest = self._manifest_at(path)
                if manifest is not None and not manifest.keep and manifest.run_id == newest.run_id:
                    try:
                        self.lock.confirm()
                        folder.delete(path, step)
                    except (OSError, CheckpointError) as error:
                        notice(f"{path} could not be pruned: {error}")
                    else:
                        self._report("pruned", step=step)

    def _is_same_launch(self, path: Path, manifest: Manifest) -> bool:
        earlier = self._manifest_at(path)
        return earlier is not None and (earlier.run_id, earlier.origin) == (manifest.run_id, manifest.origin)

    def _set_aside(self, path: Path, step: int, reason: str) -> None:
        moved = folder.set_aside(path, reason)
        self._damage.forget(path)
        notice(f"the {reason} checkpoint of step {step} is now {moved}. Delete it when you no longer need it")
        self._report("set_aside", step=step, reason=reason, path=str(moved))

    @staticmethod
    def _manifest_at(path: Path) -> Manifest | None:
        try:
            return read_manifest(path)
        except CheckpointError:
            return None
