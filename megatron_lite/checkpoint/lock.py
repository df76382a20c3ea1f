"""One writer for each folder."""

import errno
import fcntl
import os
import socket
import time
import uuid
from contextlib import suppress
from pathlib import Path

from megatron_lite.checkpoint.folder import steps_in, tidy
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.files import write_text_atomically
from megatron_lite.utils.notices import notice

PATIENCE_SECONDS = 5.0  # a job that was just killed may need a moment to die

_NO_LOCKS_HERE = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)
_held_here: set[Path] = set()  # a process never conflicts with its own POSIX locks


def _this_process() -> str:
    job = f", SLURM job {os.environ['SLURM_JOB_ID']}" if "SLURM_JOB_ID" in os.environ else ""
    return f"process {os.getpid()} on {socket.gethostname()}{job}"


class ProcessLock:
    """A POSIX record lock: the kernel drops it when its process dies, and forked data workers do not inherit it."""

    def __init__(self, path: Path) -> None:
        self._path = Path(os.path.realpath(path))
        self._descriptor: int | None = None

    def acquire(self, patient: bool = True) -> bool:
        """False if another holds it."""
        if self._path in _held_here:
            return False
        deadline = time.monotonic() + PATIENCE_SECONDS * patient
        while not self._try_to_lock():
            if time.monotonic() > deadline:
                return False
            time.sleep(0.1)
        _held_here.add(self._path)
        return True

    def holder(self) -> str:
        if self._path in _held_here:  # closing any descriptor of the file would drop the lock
            return _this_process()
        with suppress(OSError):
            return self._path.read_text(encoding="utf-8", errors="replace") or "unknown"
        return "unknown"

    @property
    def was_acquired(self) -> bool:
        return self._descriptor is not None

    @property
    def is_intact(self) -> bool:
        """False once the file has been deleted or replaced."""
        return self._descriptor is not None and self._is_lock_file(self._descriptor)

    def release(self, remove: bool = True) -> None:
        if self._descriptor is None:
            return
        with suppress(OSError):
            if remove and self.is_intact:
                self._path.unlink()
        os.close(self._descriptor)
        self._descriptor = None
        _held_here.discard(self._path)

    def _try_to_lock(self) -> bool:
        descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in _NO_LOCKS_HERE:
                os.close(descriptor)
                if error.errno in (errno.EACCES, errno.EAGAIN):
                    return False
                raise
            notice(f"the file system of {self._path.parent} has no locks: a second job there would not be refused")
        if not self._is_lock_file(descriptor):  # its last holder removed it while we waited
            os.close(descriptor)
            return False
        self._descriptor = descriptor
        with suppress(OSError):  # the name only serves a message
            os.ftruncate(descriptor, 0)
            os.write(descriptor, _this_process().encode())
        return True

    def _is_lock_file(self, descriptor: int) -> bool:
        try:
            return os.path.samestat(os.fstat(descriptor), self._path.stat())
        except FileNotFoundError:
            return False


class FolderLock:
    """The lock of a `save` folder.

    Some cluster file systems lock only within a node, or not at all. So the holder also signs the folder,
    and checks its signature before each change: there the later job takes over and the earlier one stops.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock, self._owner_file = ProcessLock(folder / ".lock"), folder / ".owner"
        self._signature = f"{_this_process()}\n{uuid.uuid4().hex}\n"

    def acquire(self) -> None:
        """Create the folder, lock it, and clear up after its last writer."""
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            if not self._lock.acquire():
                raise self._taken()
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
        if owner or (steps_in(self._folder) and not self._lock.is_intact):  # the other job may have ended already
            raise self._taken()
        self.release()
        self.acquire()

    def release(self) -> None:
        if not self._lock.was_acquired:
            return
        if is_ours := self._owner() in (self._signature, ""):
            with suppress(OSError):
                self._owner_file.unlink(missing_ok=True)
        self._lock.release(remove=is_ours)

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
