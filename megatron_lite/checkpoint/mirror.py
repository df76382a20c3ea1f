"""Keeping `save` and its remote copy in step: downloads before training, uploads beside it."""

import os
import threading
import time
from pathlib import Path

from megatron_lite.checkpoint.directory import CheckpointDirectory
from megatron_lite.checkpoint.folder import staging_folder, step_name, steps_in
from megatron_lite.checkpoint.manifest import DamagedCheckpoint, Manifest
from megatron_lite.checkpoint.remote import Remote, RemoteFailure, branches_from
from megatron_lite.checkpoint.start import Damage, Report, same_folder, source_of, would_overwrite
from megatron_lite.checkpoint.writer import explaining_failure
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.notices import notice, say

FIRST_RETRY_SECONDS = 1.0
LONGEST_RETRY_SECONDS = 60.0


class Mirror:
    """Lives on the first rank."""

    def __init__(
        self, url: str, config: CheckpointConfig, directory: CheckpointDirectory, damage: Damage, report: Report
    ) -> None:
        self._config, self._directory, self._damage, self._report = config, directory, damage, report
        try:
            self._remote = Remote(f"{url.rstrip('/')}/{Path(os.path.abspath(directory.path)).name}", config)
            self._remote.check()
        except RemoteFailure as error:
            raise CheckpointError(
                f"s3_path cannot be used ({error}). Check the URL, s3_options, that the bucket exists, "
                "and the credentials in the environment"
            ) from None
        self._damaged_there: dict[int, DamagedCheckpoint] = {}
        self._waiting: dict[int, object] = {}  # step -> a token that changes when the step is saved again
        self._given_up: set[int] = set()
        self._news = threading.Condition(directory.changing)
        self._closed = False
        self._thread = threading.Thread(target=self._upload_until_closed, name="checkpoint-upload", daemon=True)

    def catch_up(self) -> None:
        """Fetch the newest whole remote checkpoint if it is newer than every good local one, and the step asked for."""
        local = self._damage.newest_good(steps_in(self._directory.path))
        for step in reversed(self._remote.steps()):
            if (manifest := self._manifest_there(step)) is None:
                continue
            if self._config.load is None or (local and not _one_history(local.manifest, manifest)):
                raise would_overwrite(self._config, self._remote.url)
            if (local and local.manifest.saved_at >= manifest.saved_at) or self._fetch(manifest, newest=True):
                break
        else:
            if self._damaged_there and local is None:
                raise CheckpointError(
                    f"no good checkpoint is left to start from in {self._directory.path} or {self._remote.url}: "
                    f"{self._damaged_there[max(self._damaged_there)]}. Restore one, or save to a new folder"
                )
        self._fetch_step_asked_for()

    def begin(self) -> None:
        """Start uploading, with whatever an earlier job left undone."""
        with self._news:
            if self._thread.ident is None:
                steps = steps_in(self._directory.path).items()
                self._waiting = {step: object() for step, path in steps if path not in self._damage}
                self._thread.start()

    def add(self, step: int) -> None:
        with self._news:
            self.begin()
            self._waiting[step] = object()
            self._given_up.discard(step)
            self._damaged_there.pop(step, None)
            self._news.notify_all()

    def close(self, timeout: float) -> None:
        with self._news:
            self._news.notify_all()  # a last chance is worth trying at once
            if not self._news.wait_for(lambda: not self._waiting, timeout):
                steps = sorted(self._waiting)
                notice(
                    f"steps {', '.join(map(str, steps))} are not yet in {self._remote.url}. "
                    f"They stay in {self._directory.path}, and the next start uploads them"
                )
                self._report("upload_unfinished", steps=steps)
            self._closed = True
            self._news.notify_all()

    def _fetch_step_asked_for(self) -> None:
        source = source_of(self._config)
        if source is None or source.wanted is None or not same_folder(source.folder, self._directory.path):
            return
        own = self._damage.newest_good(steps_in(self._directory.path))
        if own and own.manifest.origin and own.manifest.origin.step == source.wanted:
            return  # a restart, which has no more need of it
        if not self._damage.newest_good(source.steps) and (manifest := self._manifest_there(source.wanted)):
            self._fetch(manifest, newest=False)

    def _manifest_there(self, step: int) -> Manifest | None:
        try:
            return None if step in self._damaged_there else self._remote.manifest(step)
        except DamagedCheckpoint as error:
            self._note_damage(step, error)
            return None

    def _fetch(self, manifest: Manifest, newest: bool) -> bool:
        step, began = manifest.step, time.monotonic()
        say(f"fetching {self._remote.url_of(step)}")
        with explaining_failure(self._directory.path, step), staging_folder(self._directory.path, step) as staging:
            try:
                self._remote.download(manifest, staging)
            except DamagedCheckpoint as error:
                self._note_damage(step, error)
                return False
            except RemoteFailure as error:
                raise CheckpointError(f"step {step} could not be fetched ({error}). Start again to retry") from None
            if newest:
                self._directory.add_newest(staging, manifest)
            else:
                self._directory.add_earlier(staging, step)
        self._report("fetched", step=step, url=self._remote.url_of(step), seconds=time.monotonic() - began)
        return True

    def _note_damage(self, step: int, error: DamagedCheckpoint) -> None:
        self._damaged_there[step] = error
        notice(f"{error}. It is kept, but not used")
        self._report("damaged", path=self._remote.url_of(step), problem=error.problem)

    def _upload_until_closed(self) -> None:
        pause = 0.0  # above zero during an outage
        while True:
            with self._news:
                if pause and not self._closed:
                    self._news.wait(pause)
                self._news.wait_for(lambda: self._waiting or self._closed)
                if self._closed:
                    return
                step = max(self._waiting)  # the newest is the one that a lost disk would need
                token = self._waiting[step]
            try:
                self._upload(step)
                problem = None
            except RemoteFailure as error:
                if not pause:
                    say(f"warning: step {step} is not uploaded yet ({error}). Training goes on, and so do retries")
                    self._report("upload_failed", step=step, problem=str(error))
                pause = min(max(2 * pause, FIRST_RETRY_SECONDS), LONGEST_RETRY_SECONDS)
                continue
            except Exception as error:  # the local copy is at fault, so retrying would not help
                problem = str(error)
            pause = 0.0
            self._finish(step, token, problem)

    def _upload(self, step: int) -> None:
        path, began = self._directory.path / step_name(step), time.monotonic()
        if step in self._damaged_there or not self._remote.holds(path, step):
            self._remote.upload(path, step)
            self._report("uploaded", step=step, url=self._remote.url_of(step), seconds=time.monotonic() - began)
        if step == max(steps_in(self._directory.path), default=None):
            self._remote.write_latest(step)

    def _finish(self, step: int, token: object, problem: str | None) -> None:
        with self._news:
            if self._closed or self._waiting[step] is not token:
                return
            del self._waiting[step]
            if problem is not None:
                self._given_up.add(step)
                notice(f"step {step} cannot be uploaded: {problem}")
                self._report("upload_failed", step=step, problem=problem)
            not_there = self._waiting.keys() | self._given_up
            if max(steps_in(self._directory.path), default=None) not in not_there:
                self._directory.prune(spare=not_there)
            self._news.notify_all()


def _one_history(one: Manifest, other: Manifest) -> bool:
    return one.run_id == other.run_id or branches_from(one, other) or branches_from(other, one)
