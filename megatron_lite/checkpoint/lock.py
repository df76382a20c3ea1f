"""One writer for each `save` folder."""

import errno
import fcntl
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from megatron_lite.checkpoint.folder import steps_in, tidy
from megatron_lite.errors import CheckpointError
from megatron_lite.files import write_text_atomically
from megatron_lite.notices import notice

PATIENCE_SECONDS = 5.0  # a job that was just killed may need a moment to die

_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held_here: set[Path] = set()  # a process never conflicts with its own POSIX locks


class FolderLock:
    """A POSIX record lock: the kernel drops it when its process dies, and forked data workers do not inherit it.

    Some cluster file systems lock only within a node, or not at all. So the holder also signs the folder,
    and checks its signature before each change: there the later job takes over and the earlier one stops.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock_file, self._owner_file = folder / ".lock", folder / ".owner"
        self._descriptor: int | None = None
        job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
        self._signature = f"process {os.getpid()} on {socket.gethostname()}{job}\n{uuid.uuid4().hex}\n"

    def acquire(self) -> None:
        """Create the folder, lock it, and clear up after its last writer."""
        if self._folder.resolve() in _held_here:
            raise self._taken()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            deadline = time.monotonic() + PATIENCE_SECONDS
            while not self._try_to_lock():
                if time.monotonic() > deadline:
                    raise self._taken()
                time.sleep(0.1)
            _held_here.add(self._folder.resolve())
            tidy(self._folder)  # first, since leftovers may be what fills the disk
            write_text_atomically(self._owner_file, self._signature)
        except OSError as error:
            self.release()
            raise CheckpointError(
                f"checkpoints cannot be written to {self._folder} ({error.strerror}). Choose another folder, "
                "or mend this one"
            ) from None

    def confirm(self) -> None:
        """Make sure that the folder is still ours. If it was deleted under us, start it anew."""
        if (owner := self._owner()) == self._signature:
            return
        still_locked = self._descriptor is not None and self._is_lock_file(self._descriptor)
        if owner or (steps_in(self._folder) and not still_locked):  # the other job may have ended already
            raise self._taken()
        self.release()
        self.acquire()

    def release(self) -> None:
        if self._descriptor is None:
            return
        if self._owner() in (self._signature, ""):
            with suppress(OSError):
                self._owner_file.unlink(missing_ok=True)
                if self._is_lock_file(self._descriptor):
                    self._lock_file.unlink()
        os.close(self._descriptor)
        self._descriptor = None
        _held_here.discard(self._folder.resolve())

    def _try_to_lock(self) -> bool:
        descriptor = os.open(self._lock_file, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                os.close(descriptor)
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                raise
            notice(f"the file system of {self._folder} has no locks: a second job there would stop this one")
        if not self._is_lock_file(descriptor):  # its last holder removed it while we waited
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        return True

    def _is_lock_file(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), self._lock_file.stat())
        except FileNotFoundError:
            return False

    def _owner(self) -> str:
        try:
            return self._owner_file.read_text(encoding="utf-8", errors="replace")
        except OSError:
            return ""

    def _taken(self) -> CheckpointError:
        owner = self._owner().partition("\n")[0] or "unknown"
        return CheckpointError(
            f"another job ({owner}) is writing checkpoints to {self._folder}. End it, or give this one its own folder"
        )
