"""Writing a checkpoint: each rank its own shards, then one rank the description and the manifest."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megatron_lite.checkpoint.contents import EMA, WEIGHT, Description, NamedShard
from megatron_lite.checkpoint.folder import publish, refuse_foreign, staging_folder, steps_in
from megatron_lite.checkpoint.lock import FolderLock
from megatron_lite.checkpoint.manifest import MANIFEST, Manifest, StoredFile, StoredShard, describe_file, first_problem
from megatron_lite.checkpoint.reader import TOKENIZER_FOLDER
from megatron_lite.config.checkpoint_config import CONFIG_FILE, config_text
from megatron_lite.config.stored import stored_file_name
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.files import flush_to_disk

FILE_BYTES = 512 << 20


@dataclass
class WrittenFiles:
    """What one rank wrote."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    shards: list[tuple[str, str, tuple[int, ...], StoredShard]] = field(default_factory=list)  # name, kind, shape


def write_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    shards: Iterable[NamedShard],
    description: Description,
    file_bytes: int = FILE_BYTES,
) -> Path:
    """Make `folder` a save folder that holds one step, from one process. Returns that step's folder.

    Shards are held, not copied, until they fill a file. So a generator of weights needs about `file_bytes`
    of memory plus its largest shard, and must not reuse a tensor that it has yielded.
    """
    folder = Path(folder).expanduser()
    refuse_foreign(folder)
    lock = FolderLock(folder)
    lock.acquire()
    try:
        if steps_in(folder) or (folder / MANIFEST).exists():
            raise CheckpointError(f"{folder} already holds a checkpoint. Choose a new folder, or remove this one")
        with explaining_failure(folder, step), staging_folder(folder, step) as staging:
            written = write_shards(staging, map(_refuse_non_finite, shards), rank=0, file_bytes=file_bytes)
            write_manifest(staging, step, [written], description)
            return publish(staging, step)
    finally:
        lock.release()


def write_shards(staging: Path, shards: Iterable[NamedShard], rank: int, file_bytes: int = FILE_BYTES) -> WrittenFiles:
    """Weights, their running average and optimizer states go to separate files, so that a model reads only its own."""
    from megatron_lite.checkpoint.tensor_files import write_tensor_file

    written = WrittenFiles()
    pending: dict[str, list[NamedShard]] = {"weights": [], "ema": [], "optimizer": []}
    filled = dict.fromkeys(pending, 0)

    def write_file(group: str) -> None:
        if contents := pending[group]:
            number = sum(file.startswith(group) for file in written.files)
            file = f"{group}-{rank:05d}-{number:03d}.safetensors"
            written.files[file] = write_tensor_file(staging / file, contents)
            for name, kind, shape, (offset, data) in contents:
                written.shards.append((name, kind, tuple(shape), StoredShard(file, tuple(offset), tuple(data.shape))))
        pending[group], filled[group] = [], 0

    for shard in shards:
        group, size = {WEIGHT: "weights", EMA: "ema"}.get(shard.kind, "optimizer"), shard.data.nbytes
        if filled[group] + size > file_bytes:
            write_file(group)
        if size:
            pending[group].append(shard)
            filled[group] += size
    for group in pending:
        write_file(group)
    return written


def write_manifest(
    staging: Path, step: int, by_rank: list[WrittenFiles], description: Description, **run_fields: Any
) -> Manifest:
    files = {name: file for written in by_rank for name, file in written.files.items()}
    if missing := [name for name in files if not _exists(staging / name)]:
        raise CheckpointError(
            f"the first rank cannot see {missing[0]}, which another rank wrote in {staging.parent}. "
            "save must be on a file system that all ranks share"
        )
    config_files = _write_config_files(staging, description.config_files)
    tokenizer = None
    if description.tokenizer is not None:
        (staging / TOKENIZER_FOLDER).mkdir()
        tokenizer = description.tokenizer.save(staging / TOKENIZER_FOLDER).model_dump(mode="json", exclude_none=True)
    if description.keys_that_ran is not None:
        (staging / CONFIG_FILE).write_text(config_text(description.keys_that_ran, step, tokenizer), encoding="utf-8")
    for path in sorted(staging.rglob("*")):
        if (name := path.relative_to(staging).as_posix()) not in files:
            flush_to_disk(path)
            if path.is_file():
                files[name] = describe_file(path)
    fields = {
        "step": step,
        "config": description.config,
        "config_files": config_files,
        "tokenizer": tokenizer,
        "state": description.state,
        "files": files,
        "tensors": _tensor_index(by_rank),
    }
    try:
        manifest = Manifest.model_validate(fields | run_fields)
    except ValidationError as error:
        raise CheckpointError(f"step {step} was not saved: {first_problem(error)}") from None
    (staging / MANIFEST).write_bytes(manifest.to_bytes())
    flush_to_disk(staging / MANIFEST)
    return manifest


@contextmanager
def explaining_failure(folder: Path, step: int) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = f"{error.strerror}: {error.filename}" if error.filename else error.strerror or error
        raise CheckpointError(
            f"step {step} could not be saved in {folder} ({cause}). Earlier checkpoints there are intact. "
            "Make room or mend the disk, then start again"
        ) from error


def _exists(path: Path) -> bool:
    """Listing the folder makes NFS forget that it found no such file a moment ago."""
    return path.exists() or path.name in os.listdir(path.parent)


def _tensor_index(by_rank: list[WrittenFiles]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for written in by_rank:
        for name, kind, shape, shard in written.shards:
            tensor = tensors.setdefault(name, {"shape": shape, "pieces": {}})
            if tensor["shape"] != shape:
                raise CheckpointError(f"the shards of {name} disagree on its shape: {tensor['shape']} and {shape}")
            tensor["pieces"].setdefault(kind, []).append(shard)
    return tensors


def _write_config_files(staging: Path, texts: dict[str, str]) -> dict[str, str]:
    files = {}
    for number, (name, text) in enumerate(texts.items(), start=1):
        files[name] = f"configs/{stored_file_name(number, name)}"
        (staging / "configs").mkdir(exist_ok=True)
        (staging / files[name]).write_bytes(text.encode(errors="replace"))
    return files


def _refuse_non_finite(shard: NamedShard) -> NamedShard:
    from megatron_lite.checkpoint.tensor_files import is_finite

    if not is_finite(shard):
        raise CheckpointError(f"{shard.name} ({shard.kind}) holds a NaN or an infinity, so no checkpoint was written")
    return shard
