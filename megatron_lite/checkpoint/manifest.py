"""The manifest: the one file that says what a checkpoint holds, and vouches for every other file.

Its first line holds the checksum of all the bytes after that line. Every format version keeps this rule,
so that a checkpoint from a later release is never mistaken for a damaged one.
"""

import itertools
import json
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

import xxhash
from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

from megatron_lite.config.checkpoint_config import CONFIG_FILE
from megatron_lite.utils.errors import CheckpointError

MANIFEST = "manifest.json"
FORMAT = "megatron-lite checkpoint"
VERSION = 1

_FIRST_LINE = re.compile(rb'\{"checksum": "([0-9a-f]{32})",')
_MOST_AXES = 8


class DamagedCheckpoint(CheckpointError):
    """The files are not the ones that were written."""

    def __init__(self, place: object, problem: str) -> None:
        super().__init__(place, problem)  # these let the error travel between ranks
        self.place, self.problem = place, problem

    def __str__(self) -> str:
        return f"the checkpoint {self.place} is damaged: {self.problem}"


def _inside_checkpoint(path: str) -> str:
    if "\0" in path or {"", ".", ".."} & set(path.split("/")):
        raise ValueError(f"{path!r} is not a path inside the checkpoint")
    return path


Size = Annotated[int, Field(strict=True, ge=0, lt=1 << 63)]
Sizes = Annotated[tuple[Size, ...], Field(max_length=_MOST_AXES)]
InnerPath = Annotated[str, AfterValidator(_inside_checkpoint)]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")


class StoredFile(_Record):
    size: Size
    checksum: str


class StoredShard(NamedTuple):
    """A list in the JSON, because a large job writes very many."""

    file: str
    offset: Sizes
    shape: Sizes


class StoredTensor(_Record):
    shape: Sizes
    pieces: dict[str, list[StoredShard]]  # the shards of each kind; format 1 stores them under this key


class Origin(_Record):
    """What a run was told to start from. A launch that asks for the same is a restart of that run."""

    load: str | None
    run_id: str | None  # of what `load` held
    step: Size | None  # if one was asked for
    finetune: bool
    no_load_optim: bool = False


class Manifest(_Record):
    step: Size
    saved_at: Annotated[float, Field(allow_inf_nan=False)] = 0.0  # Unix time; 0 if no training run wrote it
    keep: bool = False
    origin: Origin | None = None
    config: dict[str, Any]
    config_files: dict[str, str]  # original name -> file
    tokenizer: dict[str, Any] | None
    state: dict[str, Any]
    files: dict[InnerPath, StoredFile]
    tensors: dict[str, StoredTensor]

    @model_validator(mode="after")
    def _check_whole(self) -> Self:
        used = set(self.config_files.values())
        for name, tensor in self.tensors.items():
            for kind, shards in tensor.pieces.items():
                used.update(shard.file for shard in shards)
                if not covers_exactly_once(tensor.shape, shards):
                    raise ValueError(f"the shards of {name} ({kind}) do not cover {list(tensor.shape)} exactly once")
        if unlisted := used - self.files.keys():
            raise ValueError(f"{min(unlisted)} is used but has no checksum")
        return self

    @property
    def run_id(self) -> str:
        """An imported model belongs to no run, so it is known by its contents."""
        if run_id := self.state.get("run_id"):
            return str(run_id)
        return checksum_of([file.checksum.encode() for _, file in sorted(self.files.items())])

    def to_bytes(self) -> bytes:
        fields = {"format": FORMAT, "version": VERSION, **self.model_dump()}
        body = (",\n".join(f' "{key}": {json.dumps(value)}' for key, value in fields.items()) + "\n}\n").encode()
        return f'{{"checksum": "{checksum_of([body])}",\n'.encode() + body


def parse_manifest(content: bytes, place: object) -> Manifest:
    first_line, _, body = content.partition(b"\n")
    stated = _FIRST_LINE.fullmatch(first_line)
    if not stated or stated[1].decode() != checksum_of([body]):
        raise DamagedCheckpoint(place, f"{MANIFEST} does not match its checksum (it was cut short, edited or re-saved)")
    try:
        fields = json.loads(b"{" + body)
    except (ValueError, RecursionError) as error:
        raise DamagedCheckpoint(place, f"{MANIFEST} is not JSON ({error})") from None
    stated_format, version = fields.pop("format", None), fields.pop("version", None)
    if stated_format != FORMAT or type(version) is not int or version < 1:
        raise DamagedCheckpoint(place, f"{MANIFEST} does not name this format and a version of it")
    if version > VERSION:
        raise CheckpointError(
            f"the checkpoint {place} has format version {version}, and this release reads up to {VERSION}. "
            "Upgrade megatron-lite"
        )
    try:
        return Manifest.model_validate(fields)
    except ValidationError as error:
        raise DamagedCheckpoint(place, f"{MANIFEST} is not valid ({first_problem(error)})") from None


def read_manifest(folder: Path) -> Manifest:
    try:
        content = (folder / MANIFEST).read_bytes()
    except OSError as error:
        raise unreadable(folder, MANIFEST, error) from None
    return parse_manifest(content, folder)


def check_file(folder: Path, name: str, expected: StoredFile) -> None:
    if name == CONFIG_FILE:  # people edit it, and nothing is restored from it
        return
    try:
        if (size := (folder / name).stat().st_size) != expected.size:
            raise DamagedCheckpoint(folder, f"{name} has {size:,} bytes instead of {expected.size:,}")
        if describe_file(folder / name) != expected:
            raise DamagedCheckpoint(folder, f"{name} does not match its checksum")
    except OSError as error:
        raise unreadable(folder, name, error) from None


def unreadable(folder: Path, name: str, error: OSError) -> CheckpointError:
    if isinstance(error, PermissionError):  # the files may be sound, so this is no reason to go back a step
        return CheckpointError(f"this user may not read {folder / name}. Change its permissions")
    problem = "is missing" if isinstance(error, FileNotFoundError) else f"cannot be read ({error.strerror})"
    return DamagedCheckpoint(folder, f"{name} {problem}")


def describe_file(path: Path) -> StoredFile:
    with path.open("rb") as file:
        checksum = checksum_of(iter(lambda: file.read(1 << 22), b""))
        return StoredFile(size=file.tell(), checksum=checksum)


def checksum_of(chunks: Iterable[bytes | memoryview]) -> str:
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return digest.hexdigest()


def first_problem(error: ValidationError) -> str:
    problem = error.errors()[0]
    place = ".".join(map(str, problem["loc"]))
    return f"{place}: {problem['msg']}" if place else problem["msg"].removeprefix("Value error, ")


def covers_exactly_once(shape: tuple[int, ...], shards: list[StoredShard]) -> bool:
    """Whether the shards tile the tensor, in time linear in their number.

    Differencing a box's indicator function along every axis leaves +1 and -1 at its corners, and loses nothing.
    So the shards add up to the whole exactly when their signed corners cancel the whole's.
    """
    if any(not len(shard.offset) == len(shard.shape) == len(shape) for shard in shards):
        return False
    corners: Counter[tuple[int, ...]] = Counter()
    boxes = [((0,) * len(shape), shape, -1), *((shard.offset, shard.shape, 1) for shard in shards)]
    for offset, sizes, sign in boxes:
        for far in itertools.product((0, 1), repeat=len(shape)):
            corner = tuple(start + size * side for start, size, side in zip(offset, sizes, far, strict=True))
            corners[corner] += sign * (-1) ** sum(far)
    return not any(corners.values())
