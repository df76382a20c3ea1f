"""The copy of `save` at `s3_path`, on any fsspec file system.

An object store has no rename. So a step's manifest is removed before its other files change and is uploaded
after them, and a step without a manifest does not count.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megatron_lite.checkpoint.folder import LATEST, step_name, step_named
from megatron_lite.checkpoint.manifest import MANIFEST, DamagedCheckpoint, Manifest, check_file, parse_manifest
from megatron_lite.config.checkpoint import CheckpointConfig
from megatron_lite.config.checkpoint_config import CONFIG_FILE
from megatron_lite.utils.errors import CheckpointError, UserError
from megatron_lite.utils.extras import import_extra
from megatron_lite.utils.files import flush_to_disk


class RemoteFailure(CheckpointError):
    """The remote store failed or refused. Trying again later may work."""


def branches_from(branch: Manifest, trunk: Manifest) -> bool:
    """A `save` that began as a copy of another holds the steps of both runs, up to the branch point the trunk's."""
    parent = branch.state.get("parent")
    return bool(parent and not parent["finetune"] and parent["run_id"] == trunk.run_id and trunk.step <= parent["step"])


class Remote:
    def __init__(self, url: str, config: CheckpointConfig) -> None:
        fsspec = import_extra("fsspec", extra="s3", needed_for="s3_path")
        self.url = url
        self._is_s3 = url.startswith(("s3://", "s3a://"))
        self._sent: set[tuple[str, str]] = set()  # paths and checksums of the upload under way
        self._put_options: dict[str, Any] = {}
        options = {"use_listings_cache": False, "skip_instance_cache": True, **(config.s3_options or {})}
        if self._is_s3:
            import_extra("s3fs", extra="s3", needed_for="s3_path")
            # Few retries in the client: the uploader has its own, and a wrong address should be reported soon.
            options["config_kwargs"] = {"retries": {"total_max_attempts": 2}, **options.get("config_kwargs", {})}
            self._put_options = {"chunksize": config.s3_chunk_size, "max_concurrency": 4}
        with self._reaching():
            self._fs, self._root = fsspec.core.url_to_fs(url, **options)
            if self._is_s3:
                self._fs.retries = 2

    def check(self) -> None:
        """Do everything that an upload and a download will need."""
        probe = f"{self._root}/.probe-{uuid.uuid4().hex[:8]}"
        with self._reaching():
            self._make_folder(self._root)
            self._fs.pipe_file(probe, b"probe")
            self._fs.cat_file(probe)
            self._fs.ls(self._root)
            self._fs.rm_file(probe)

    def steps(self) -> list[int]:
        """Every step that has files there, whole or not, oldest first."""
        with self._reaching():
            try:
                paths = self._fs.ls(self._root, detail=False)
            except FileNotFoundError:
                return []
        return sorted({step for path in paths if (step := step_named(path.rstrip("/").split("/")[-1])) is not None})

    def manifest(self, step: int) -> Manifest | None:
        """None if the step was never uploaded in full."""
        content = self._manifest_bytes(step)
        if content is None:
            return None
        manifest = parse_manifest(content, self.url_of(step))
        if manifest.step != step:
            raise DamagedCheckpoint(self.url_of(step), f"it holds step {manifest.step}")
        return manifest

    def url_of(self, step: int) -> str:
        return f"{self.url}/{step_name(step)}"

    def holds(self, path: Path, step: int) -> bool:
        """Whether the checkpoint in `path` is there already, with every file at its size."""
        content = (path / MANIFEST).read_bytes()
        if self._manifest_bytes(step) != content:
            return False
        with self._reaching():
            found = self._fs.find(self._path(step), detail=True)
        files = {name: file for name, file in parse_manifest(content, path).files.items() if name != CONFIG_FILE}
        return all(found.get(self._path(step, name), {}).get("size") == file.size for name, file in files.items())

    def download(self, manifest: Manifest, staging: Path) -> None:
        step = manifest.step
        for name, file in manifest.files.items():
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            with self._reaching():
                if self._fs.exists(self._path(step, name)):
                    self._fs.get_file(self._path(step, name), str(staging / name))
            try:
                check_file(staging, name, file)
            except DamagedCheckpoint as error:
                raise DamagedCheckpoint(self.url_of(step), error.problem) from None
        (staging / MANIFEST).write_bytes(self._manifest_bytes(step) or b"")
        if parse_manifest((staging / MANIFEST).read_bytes(), self.url_of(step)).files != manifest.files:
            raise RemoteFailure(f"{self.url_of(step)} changed while it was fetched. Another job is writing there")
        for path in staging.rglob("*"):
            flush_to_disk(path)

    def upload(self, path: Path, step: int) -> None:
        content = (path / MANIFEST).read_bytes()
        manifest = parse_manifest(content, path)
        self._make_way(manifest)
        for name, file in manifest.files.items():
            if (sent := (self._path(step, name), file.checksum)) not in self._sent:
                check_file(path, name, file)
                with self._reaching():
                    self._make_folder(sent[0].rpartition("/")[0])
                    self._fs.put_file(str(path / name), sent[0], **self._put_options)
                self._sent.add(sent)
        if (path / MANIFEST).read_bytes() != content:
            self._sent.clear()
            raise RemoteFailure(f"{path} was saved again while it was uploaded")
        with self._reaching():
            self._fs.pipe_file(self._path(step, MANIFEST), content)
        self._sent.clear()

    def write_latest(self, step: int) -> None:
        with self._reaching():
            self._fs.pipe_file(f"{self._root}/{LATEST}", step_name(step).encode())

    def _make_way(self, new: Manifest) -> None:
        """As in `save`: only the same run's same step is overwritten, and steps left behind stop counting."""
        for step in reversed([step for step in self.steps() if step >= new.step]):
            try:
                old = self.manifest(step)
            except DamagedCheckpoint:
                self._set_aside(step, "damaged")
                continue
            if old is None:
                continue
            if step > new.step and branches_from(old, new):
                continue
            if old.run_id != new.run_id:
                raise RemoteFailure(f"{self.url_of(step)} belongs to another run. Give each run its own s3_path")
            if step == new.step and old.origin == new.origin:
                with self._reaching():
                    self._fs.rm_file(self._path(step, MANIFEST))
            elif step == new.step or old.saved_at < new.saved_at:
                self._set_aside(step, "superseded")

    def _set_aside(self, step: int, reason: str) -> None:
        source = self._path(step)
        target = f"{source}.{reason}-{uuid.uuid4().hex[:8]}"
        with self._reaching():
            # Everything is copied before the manifest goes, and the manifest goes before anything else.
            paths = sorted(self._fs.find(source), key=lambda path: path != self._path(step, MANIFEST))
            for path in reversed(paths):
                copy = target + path.removeprefix(source)
                self._make_folder(copy.rpartition("/")[0])
                self._fs.cp_file(path, copy)
            for path in paths:
                self._fs.rm_file(path)

    def _manifest_bytes(self, step: int) -> bytes | None:
        with self._reaching():
            try:
                return bytes(self._fs.cat_file(self._path(step, MANIFEST)))
            except FileNotFoundError:
                return None

    def _path(self, step: int, *names: str) -> str:
        return "/".join((self._root, step_name(step), *names))

    def _make_folder(self, path: str) -> None:
        if not self._is_s3:  # there it would create a misspelt bucket
            self._fs.makedirs(path, exist_ok=True)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except UserError:
            raise
        except Exception as error:  # each backend has its own errors
            raise RemoteFailure(f"{self.url}: {type(error).__name__}: {error}") from None
