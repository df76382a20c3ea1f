"""A `save` folder: its names, and changes to it that a kill cannot leave half done.

A checkpoint is written under a hidden name and counts from the moment it is renamed to `global_step<N>`.
It is hidden again before it is deleted. So a folder with that name is always whole.
"""

import itertools
import re
import shlex
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from megatron_lite.checkpoint.manifest import MANIFEST
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.files import flush_to_disk, write_text_atomically

LATEST = "latest"

_STEP_NAME = re.compile(r"global_step(0|[1-9][0-9]*)")
_REPLACED = ".replaced"
_LEFTOVER = re.compile(r"\.(global_step[0-9]+|latest|\.owner)\.[0-9a-f]{8}\.partial")


def step_name(step: int) -> str:
    return f"global_step{step}"


def step_named(name: str) -> int | None:
    return int(match[1]) if (match := _STEP_NAME.fullmatch(name)) else None


def is_step_folder(path: Path) -> bool:
    if (path / MANIFEST).exists() or any(path.glob("weights-*.safetensors")):
        return True
    return step_named(path.name) is not None and not steps_in(path)


def steps_in(folder: Path) -> dict[int, Path]:
    """The steps in a save folder, oldest first. One that was being replaced counts until its successor is there."""
    try:
        names = sorted((entry.name for entry in folder.iterdir()), key=len, reverse=True)
    except FileNotFoundError:
        return {}
    except OSError as error:
        raise CheckpointError(f"{folder} cannot be read as a folder of checkpoints ({error.strerror})") from None
    steps = {step: folder / name for name in names if (step := step_named(name.removesuffix(_REPLACED))) is not None}
    return dict(sorted(steps.items()))


def save_folder_below(folder: Path) -> Path | None:
    """The first subfolder with a checkpoint, to suggest to somebody who named its parent."""
    return min((each.parents[1] for each in folder.glob(f"*/global_step*/{MANIFEST}")), default=None)


def latest_in(folder: Path) -> str | None:
    try:
        return (folder / LATEST).read_text(encoding="utf-8-sig", errors="replace").strip()
    except OSError:
        return None


def refuse_foreign(folder: Path) -> None:
    """Stop at another project's checkpoints. GPT-NeoX's have the same folder names as ours."""
    command = f"megatron-lite import {shlex.quote(str(folder))} OUT"
    steps = steps_in(folder)
    if any(any(path.glob("*_states.pt")) for path in (folder, *steps.values())):
        raise CheckpointError(
            f"{folder} holds GPT-NeoX's own checkpoints, which are left as they are. Convert them with `{command}`, "
            "then use OUT (to train: load: OUT, finetune: true, and a new folder as save)"
        )
    if not steps and (folder / "config.json").exists() and any(folder.glob("*model*.*")):
        raise CheckpointError(
            f"{folder} holds a Hugging Face model. Convert it with `{command}`, "
            "then use OUT (to train: load: OUT, finetune: true, and a new folder as save)"
        )


def hidden_path(folder: Path, step: int) -> Path:
    """A name that no reader looks at, and that the next job removes."""
    return folder / f".{step_name(step)}.{uuid.uuid4().hex[:8]}.partial"


@contextmanager
def staging_folder(folder: Path, step: int) -> Iterator[Path]:
    staging = hidden_path(folder, step)
    staging.mkdir()
    try:
        yield staging
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def publish(staging: Path, step: int) -> Path:
    """Make a finished checkpoint count, in place of any of the same step."""
    folder = staging.parent
    final, replaced = folder / step_name(step), folder / f"{step_name(step)}{_REPLACED}"
    flush_to_disk(staging)
    if final.exists():
        final.rename(replaced)  # a folder cannot be renamed over another
    staging.rename(final)
    flush_to_disk(folder)
    update_latest(folder)
    if replaced.exists():
        delete(replaced, step)
    return final


def update_latest(folder: Path) -> None:
    if (steps := steps_in(folder)) and latest_in(folder) != step_name(max(steps)):
        write_text_atomically(folder / LATEST, step_name(max(steps)))


def set_aside(path: Path, reason: str) -> Path:
    """Keep a checkpoint under a name that is neither resumed from nor pruned."""
    names = (f"{path.name}.{reason}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return path.rename(next(path.with_name(name) for name in names if not path.with_name(name).exists()))


def delete(path: Path, step: int) -> None:
    hidden = path.rename(hidden_path(path.parent, step))
    flush_to_disk(path.parent)
    _remove(hidden)


def tidy(folder: Path) -> None:
    """Clear up after a writer that died. Only the holder of the lock may do this."""
    for entry in list(folder.iterdir()):
        if _LEFTOVER.fullmatch(entry.name):
            _remove(entry)
        elif entry.suffix == _REPLACED and (step := step_named(entry.stem)) is not None:
            if entry.with_suffix("").exists():
                delete(entry, step)
            else:
                entry.rename(entry.with_suffix(""))


def _remove(path: Path) -> None:
    if path.is_symlink() or path.is_file():
        path.unlink()
    else:
        shutil.rmtree(path, ignore_errors=True)  # NFS keeps open files a while; the next job tries again
