"""Writing a checkpoint: each rank its own pieces, then one rank the description and the manifest."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from megatron_lite.checkpoint.contents import WEIGHT, Description, NamedShard
from megatron_lite.checkpoint.folder import publish, refuse_foreign, staging_folder, steps_in
from megatron_lite.checkpoint.lock import FolderLock
from megatron_lite.checkpoint.manifest import MANIFEST, Manifest, StoredFile, StoredPiece, describe_file, first_problem
from megatron_lite.checkpoint.reader import TOKENIZER_FOLDER
from megatron_lite.utils.errors import CheckpointError
from megatron_lite.utils.files import flush_to_disk

SHARD_BYTES = 512 << 20


@dataclass
class WrittenFiles:
    """What one rank wrote."""

    files: dict[str, StoredFile] = field(default_factory=dict)
    pieces: list[tuple[str, str, tuple[int, ...], StoredPiece]] = field(default_factory=list)  # name, kind, shape


def write_checkpoint(
    folder: str | os.PathLike[str],
    step: int,
    pieces: Iterable[NamedShard],
    description: Description,
    shard_bytes: int = SHARD_BYTES,
) -> Path:
    """Make `folder` a save folder that holds one step, from one process. Returns that step's folder.

    Pieces are held, not copied, until they fill a shard. So a generator of weights needs about `shard_bytes`
    of memory plus its largest piece, and must not reuse a tensor that it has yielded.
    """
    folder = Path(folder).expanduser()
    refuse_foreign(folder)
    lock = FolderLock(folder)
    lock.acquire()
    try:
        if steps_in(folder) or (folder / MANIFEST).exists():
            raise CheckpointError(f"{folder} already holds a checkpoint. Choose a new folder, or remove this one")
        with explaining_failure(folder, step), staging_folder(folder, step) as staging:
            receipt = write_pieces(staging, map(_refuse_non_finite, pieces), rank=0, shard_bytes=shard_bytes)
            write_manifest(staging, step, [receipt], description)
            return publish(staging, step)
    finally:
        lock.release()


def write_pieces(
    staging: Path, pieces: Iterable[NamedShard], rank: int, shard_bytes: int = SHARD_BYTES
) -> WrittenFiles:
    """Weights and optimizer states go to separate files, so that using the model reads only the former."""
    from megatron_lite.checkpoint.tensor_files import write_tensor_file

    receipt = WrittenFiles()
    shards: dict[str, list[NamedShard]] = {"weights": [], "optimizer": []}
    filled = dict.fromkeys(shards, 0)

    def write_shard(group: str) -> None:
        if shard := shards[group]:
            number = sum(file.startswith(group) for file in receipt.files)
            file = f"{group}-{rank:05d}-{number:03d}.safetensors"
            receipt.files[file] = write_tensor_file(staging / file, shard)
            for name, kind, shape, (offset, data) in shard:
                receipt.pieces.append((name, kind, tuple(shape), StoredPiece(file, tuple(offset), tuple(data.shape))))
        shards[group], filled[group] = [], 0

    for piece in pieces:
        group, size = "weights" if piece.kind == WEIGHT else "optimizer", piece.block.data.nbytes
        if filled[group] + size > shard_bytes:
            write_shard(group)
        if size:
            shards[group].append(piece)
            filled[group] += size
    for group in shards:
        write_shard(group)
    return receipt


def write_manifest(
    staging: Path, step: int, receipts: list[WrittenFiles], description: Description, **run_fields: Any
) -> Manifest:
    files = {name: file for receipt in receipts for name, file in receipt.files.items()}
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
        "tensors": _tensor_index(receipts),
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


def _tensor_index(receipts: list[WrittenFiles]) -> dict[str, Any]:
    tensors: dict[str, Any] = {}
    for receipt in receipts:
        for name, kind, shape, piece in receipt.pieces:
            tensor = tensors.setdefault(name, {"shape": shape, "pieces": {}})
            if tensor["shape"] != shape:
                raise CheckpointError(f"the pieces of {name} disagree on its shape: {tensor['shape']} and {shape}")
            tensor["pieces"].setdefault(kind, []).append(piece)
    return tensors


def _write_config_files(staging: Path, texts: dict[str, str]) -> dict[str, str]:
    """Numbered, because two configs may share a base name, and a name may not suit a file."""
    files = {}
    for number, (name, text) in enumerate(texts.items(), start=1):
        base_name = re.sub(r"[^\w.-]", "_", Path(name).name, flags=re.ASCII)[-100:]
        files[name] = f"configs/{number}-{base_name}"
        (staging / "configs").mkdir(exist_ok=True)
        (staging / files[name]).write_bytes(text.encode(errors="replace"))
    return files


def _refuse_non_finite(piece: NamedShard) -> NamedShard:
    from megatron_lite.checkpoint.tensor_files import is_finite

    if not is_finite(piece):
        raise CheckpointError(f"{piece.name} ({piece.kind}) holds a NaN or an infinity, so no checkpoint was written")
    return piece
