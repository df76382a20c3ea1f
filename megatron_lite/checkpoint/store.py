"""A training job's checkpoints: where it starts, and saving as it goes."""

import json
import math
import shutil
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self

from megatron_lite.checkpoint.contents import EMA, WEIGHT, Description, NamedShard
from megatron_lite.checkpoint.directory import CheckpointDirectory
from megatron_lite.checkpoint.folder import LATEST, latest_in, step_name, steps_in, update_latest
from megatron_lite.checkpoint.manifest import DamagedCheckpoint, Origin, check_file
from megatron_lite.checkpoint.mirror import Mirror
from megatron_lite.checkpoint.ranks import Ranks
from megatron_lite.checkpoint.reader import Checkpoint
from megatron_lite.checkpoint.start import Damage, Decision, Start, decide
from megatron_lite.checkpoint.writer import WrittenFiles, explaining_failure, write_manifest, write_shards
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.utils.errors import CheckpointError, TrainingError
from megatron_lite.utils.notices import notice, say
from megatron_lite.utils.phases import enter_phase

if TYPE_CHECKING:
    from megatron_lite.checkpoint.tensor_files import HostBuffer

GRACE_SECONDS = 5.0  # how long a failing job lets a save finish


class CheckpointStore:
    """A context manager for all ranks. Every method but `take_events` is collective.

    `group` is a gloo group that nothing else uses, because the writer's thread talks over it while training
    goes on. Its timeout must allow for the slowest write or download.
    """

    def __init__(self, config: CheckpointConfig, group: Any = None) -> None:
        self._config = config
        self._ranks = Ranks(group)
        self._events: deque[dict[str, Any]] = deque()
        self._writer: threading.Thread | None = None
        self._buffer: HostBuffer | None = None
        self._failure: Exception | None = None  # of the last save; the same on all ranks
        # The rest is used on the first rank only.
        self._damage = Damage(self._report)
        self._directory = (
            CheckpointDirectory(Path(config.save), config, self._damage, self._report) if config.save else None
        )
        self._mirror: Mirror | None = None
        self._origin: Origin | None = None
        self._went_back_to: int | None = None
        self._saved_at = 0.0

    def __enter__(self) -> Self:
        self._ranks.on_first(self._open)
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        try:
            if self._writer is not None:
                self._writer.join(None if error is None else GRACE_SECONDS)
            if self._mirror is not None:
                enter_phase("uploading checkpoints", bounded=False)
                self._mirror.close(self._config.s3_exit_timeout if error is None else GRACE_SECONDS)
        finally:
            still_writing = self._writer is not None and self._writer.is_alive()
            if self._directory is not None and not still_writing:  # else the lock ends with the process
                self._directory.lock.release()
        if error is None:
            self.wait()

    def find_start(self) -> Start | None:
        """The checkpoint to start from, with every checksum verified, or None for a new run."""
        enter_phase("finding the checkpoint to start from", bounded=False)
        start, self._origin = self._first_sound(self._decide)
        self._ranks.on_first(lambda: self._settle(start))
        enter_phase("starting")
        return start

    def newest(self, until: float = math.inf) -> Checkpoint | None:
        """The newest good checkpoint in `save` up to a step, verified, to roll back to."""
        self._join_writer()

        def choose() -> Decision:
            checkpoint = self._damage.newest_good({n: path for n, path in self._own_steps().items() if n <= until})
            return Decision(Start(checkpoint, weights_only=False) if checkpoint else None, self._origin)

        start = self._first_sound(choose).start
        return start.checkpoint if start else None

    def go_back_to(self, step: int) -> None:
        """The run takes another course after `step`. Later checkpoints are set aside at the next save."""
        self._join_writer()
        self._went_back_to = step if self._went_back_to is None else min(step, self._went_back_to)

    def save(self, step: int, shards: Iterable[NamedShard], description: Description, keep: bool = False) -> None:
        """Save this rank's shards. The caller may change them, and the description, once this returns.

        If a write fails in the background, that is said at once and training goes on. The next save then
        waits for its own write, and raises if that fails too.
        """
        from megatron_lite.checkpoint.tensor_files import HostBuffer, is_finite

        if self._directory is None:
            raise ValueError("save is not set")
        began, directory = time.monotonic(), self._directory
        self._join_writer()
        in_background = self._config.background_save and self._failure is None
        own = [shard for shard in shards if shard.kind in (WEIGHT, EMA) or not self._config.no_save_optim]

        def take_shards() -> None:
            if bad := next((shard for shard in own if not is_finite(shard)), None):
                raise TrainingError(
                    f"{bad.name} ({bad.kind}) holds a NaN or an infinity, so step {step} was not saved. "
                    "Earlier checkpoints are intact"
                )
            if in_background:
                self._buffer = self._buffer or HostBuffer()
                own[:] = self._buffer.copy(own)

        self._ranks.on_each(take_shards, then=lambda _: None)
        config, state = json.loads(json.dumps([description.config, description.state]))
        description = description._replace(config=config, config_files=dict(description.config_files), state=state)
        arguments = (directory, step, own, description, keep, began)
        if in_background:
            paused = time.monotonic() - began
            self._writer = threading.Thread(
                target=self._write, args=(*arguments, paused), name="checkpoint-write", daemon=True
            )
            self._writer.start()
        else:
            self._write(*arguments, paused=None)
            self.wait()

    def wait(self) -> None:
        """Return when the last save is on disk, or raise if it failed. Uploads may still be under way."""
        self._join_writer()
        failure, self._failure = self._failure, None
        if failure is not None:
            raise failure

    def take_events(self) -> list[dict[str, Any]]:
        """What has happened since the last call, on the first rank. Leaving the context can add more."""
        return [self._events.popleft() for _ in range(len(self._events))]

    def _open(self) -> None:
        if self._directory is None:
            return
        self._directory.open()
        try:
            if url := self._config.s3_path:
                self._mirror = Mirror(url, self._config, self._directory, self._damage, self._report)
        except BaseException:
            self._directory.lock.release()
            raise

    def _decide(self) -> Decision:
        if self._mirror is not None:
            self._mirror.catch_up()
        return decide(self._config, self._damage)

    def _first_sound(self, choose: Callable[[], Decision]) -> Decision:
        """Let the first rank `choose` until its choice passes verification."""
        while True:
            decision = self._ranks.on_first(choose)
            if (start := decision.start) is None:
                return decision
            path, manifest = start.checkpoint.path, start.checkpoint.manifest
            try:
                self._verify(start.checkpoint)
            except DamagedCheckpoint as error:
                self._damage.add(path, error)
            else:
                return decision._replace(start=start._replace(checkpoint=Checkpoint(path, manifest, verified=True)))

    def _verify(self, checkpoint: Checkpoint) -> None:
        files = sorted(checkpoint.manifest.files.items(), key=lambda item: item[1].size, reverse=True)

        def check_own_files() -> None:
            for name, file in files[self._ranks.rank :: self._ranks.size]:
                check_file(checkpoint.path, name, file)

        self._ranks.on_each(check_own_files, then=lambda _: None)

    def _settle(self, start: Start | None) -> None:
        if start is None and self._config.load is not None:
            notice(f"there is no checkpoint in {self._config.load} yet, so the run starts afresh, from random weights")
        if self._directory is None:
            return
        folder, steps = self._directory.path, steps_in(self._directory.path)
        if start is not None and steps:
            step = start.checkpoint.step
            self._saved_at = start.checkpoint.manifest.saved_at
            if max(steps) > step:
                self._went_back_to = step
            elif steps.get(step) == start.checkpoint.path and latest_in(folder) not in (None, step_name(step)):
                notice(f"{folder / LATEST} does not name the newest step, {step}. To go back, set iteration")
            with explaining_failure(folder, step):
                update_latest(folder)
        if self._mirror is not None:
            self._mirror.begin()

    def _own_steps(self) -> dict[int, Path]:
        steps = steps_in(self._directory.path) if self._directory else {}
        last = self._went_back_to
        return {step: path for step, path in steps.items() if last is None or step <= last}

    def _write(
        self,
        directory: CheckpointDirectory,
        step: int,
        shards: list[NamedShard],
        description: Description,
        keep: bool,
        began: float,
        paused: float | None,
    ) -> None:
        staging: Path | None = None

        def prepare() -> Path:
            with explaining_failure(directory.path, step):
                return directory.new_staging(step)

        def write_own() -> WrittenFiles:
            assert staging is not None
            with explaining_failure(directory.path, step):
                staging.mkdir(parents=True, exist_ok=True)  # this node may not have seen it yet
                return write_shards(staging, shards, self._ranks.rank)

        def commit(by_rank: list[WrittenFiles]) -> None:
            assert staging is not None
            with explaining_failure(directory.path, step):
                details = self._commit(directory, staging, step, by_rank, description, keep)
            seconds = time.monotonic() - began
            self._report("saved", **details, seconds=seconds, paused_seconds=seconds if paused is None else paused)

        try:
            staging = self._ranks.on_first(prepare)
            self._ranks.on_each(write_own, then=commit)
            self._failure = None
        except Exception as error:
            self._failure = error
            self._report("save_failed", step=step, problem=str(error))
            if staging is not None:
                shutil.rmtree(staging, ignore_errors=True)
            if paused is not None and isinstance(error, CheckpointError):
                say(f"warning: {error}. Training goes on for now, and stops if the next save fails too")

    def _commit(
        self,
        directory: CheckpointDirectory,
        staging: Path,
        step: int,
        by_rank: list[WrittenFiles],
        description: Description,
        keep: bool,
    ) -> dict[str, Any]:
        self._saved_at = max(time.time(), self._saved_at + 1e-3)  # ordered even if this node's clock is behind
        keep = keep or step in (self._config.extra_save_iters or ()) or directory.is_kept(step)
        manifest = write_manifest(
            staging, step, by_rank, description, saved_at=self._saved_at, keep=keep, origin=self._origin
        )
        with directory.changing:
            if self._went_back_to is not None:
                directory.leave_behind(self._went_back_to)
                self._went_back_to = None
            path = directory.add_newest(staging, manifest)
            if self._mirror is None:
                directory.prune()
            else:
                self._mirror.add(step)  # which prunes once the upload is done
        return {"step": step, "path": str(path), "bytes": sum(file.size for file in manifest.files.values())}

    def _join_writer(self) -> None:
        if self._writer is not None:
            self._writer.join()
            self._writer = None

    def _report(self, event: str, **details: Any) -> None:
        if self._ranks.rank == 0:
            self._events.append({"event": f"checkpoint_{event}", "time": time.time(), **details})
