"""Reading a checkpoint, in any layout."""

from __future__ import annotations

import os
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import ValidationError

from megatron_lite.checkpoint.contents import EMA, WEIGHT
from megatron_lite.checkpoint.folder import is_step_folder, refuse_foreign, steps_in
from megatron_lite.checkpoint.manifest import DamagedCheckpoint, Manifest, StoredShard, check_file, read_manifest
from megatron_lite.config.data import TokenizerConfig
from megatron_lite.utils.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

    from megatron_lite.data import Tokenizer
    from megatron_lite.parallel.sharding import Shape, Shard

TOKENIZER_FOLDER = "tokenizer"


class Checkpoint:
    """One saved step. Each file is held to its checksum before anything is first taken from it."""

    def __init__(self, path: Path, manifest: Manifest, verified: bool = False, ema: bool = False) -> None:
        """With `ema`, a weight is read as its running average. A frozen one has none, and is read as it is."""
        self.path = path
        self.manifest = manifest
        self.step = manifest.step
        self.config: dict[str, Any] = manifest.config
        self.state: dict[str, Any] = manifest.state
        self.shapes: dict[str, Shape] = {name: tensor.shape for name, tensor in manifest.tensors.items()}
        self.kinds = frozenset(kind for tensor in manifest.tensors.values() for kind in tensor.pieces)
        self.optimizer_kinds = self.kinds - {WEIGHT, EMA}
        if ema and EMA not in self.kinds:
            raise CheckpointError(
                f"{path} holds no running average of the weights, which a run keeps if ema_decay or ema_half_life is "
                "set. To use its plain weights, leave out --ema or use_ema"
            )
        self._reads_ema = ema
        self._verified = set(manifest.files) if verified else set()

    @classmethod
    def open(cls, path: str | os.PathLike[str], ema: bool = False) -> Checkpoint:
        """Open one step's folder, or the newest step of a `save` folder."""
        folder = Path(path).expanduser()
        refuse_foreign(folder)
        if not is_step_folder(folder):
            if not (steps := steps_in(folder)):
                raise CheckpointError(f"there is no checkpoint in {folder}. Give a save folder, or one step's folder")
            folder = steps[max(steps)]
        elif not folder.exists():
            saved = ", ".join(map(str, steps_in(folder.parent))) or "none"
            raise CheckpointError(f"there is no checkpoint {folder}. Steps saved beside it: {saved}")
        return cls(folder, read_manifest(folder), ema=ema)

    @cached_property
    def config_files(self) -> dict[str, str]:
        files = self.manifest.config_files
        return {name: self._checked(file).read_bytes().decode(errors="replace") for name, file in files.items()}

    def kinds_of(self, name: str) -> frozenset[str]:
        """The kinds stored for one tensor, which vary when optimizers are mixed."""
        return frozenset(self.manifest.tensors[name].pieces if name in self.shapes else ())

    def read(self, name: str, kind: str = WEIGHT) -> Tensor:
        """The whole logical tensor, on the host, in the dtype in which it was stored."""
        import torch

        from megatron_lite.parallel.sharding import Shard

        kind = self._stored_kind(name, kind)
        shards = self._shards(name, kind)
        dtype = self._map(name, kind, shards[0]).dtype if shards else torch.float32
        whole = torch.empty(self.shapes[name], dtype=dtype, device="cpu")
        self.read_into(name, kind, Shard((0,) * whole.dim(), whole))
        return whole

    def read_into(self, name: str, kind: str, target: Shard) -> None:
        """Fill `target`, of any dtype and on any device, from the stored shards that overlap it."""
        kind = self._stored_kind(name, kind)
        shards, shape, wanted = self._shards(name, kind), self.shapes[name], target.slices
        if len(wanted) != len(shape) or any(
            span.start < 0 or span.stop > size for span, size in zip(wanted, shape, strict=True)
        ):
            raise CheckpointError(
                f"{name} has shape {list(shape)} in {self.path}, which does not hold a shard of shape "
                f"{list(target.data.shape)} at {list(target.offset)}. The config describes another model"
            )
        for shard in shards:
            overlap = [
                (max(span.start, start), min(span.stop, start + size))
                for span, start, size in zip(wanted, shard.offset, shard.shape, strict=True)
            ]
            if all(first < end for first, end in overlap):
                source = self._map(name, kind, shard)[_relative(overlap, shard.offset)]
                target.data.detach()[_relative(overlap, target.offset)].copy_(source)

    def verify(self) -> None:
        """Hold every file to its checksum now."""
        self._verified.clear()
        for file in self.manifest.files:
            self._checked(file)

    def load_tokenizer(self) -> Tokenizer | None:
        if self.manifest.tokenizer is None:
            return None
        from megatron_lite.data import load_tokenizer

        try:
            config = TokenizerConfig.model_validate(self.manifest.tokenizer)
        except ValidationError:
            raise DamagedCheckpoint(self.path, f"{self.manifest.tokenizer} does not describe a tokenizer") from None
        for name in filter(None, (config.vocab_file, config.merge_file)):
            if (file := f"{TOKENIZER_FOLDER}/{name}") not in self.manifest.files:
                raise DamagedCheckpoint(self.path, f"{file} is used but has no checksum")
        for file in self.manifest.files:
            if file.startswith(f"{TOKENIZER_FOLDER}/"):
                self._checked(file)
        return load_tokenizer(config, root=self.path / TOKENIZER_FOLDER)

    def _stored_kind(self, name: str, kind: str) -> str:
        return EMA if self._reads_ema and kind == WEIGHT and EMA in self.kinds_of(name) else kind

    def _shards(self, name: str, kind: str) -> list[StoredShard]:
        if kind not in self.kinds_of(name):
            raise CheckpointError(f"the checkpoint {self.path} holds no {kind} for {name}")
        return self.manifest.tensors[name].pieces[kind]

    def _map(self, name: str, kind: str, shard: StoredShard) -> Tensor:
        from megatron_lite.checkpoint.tensor_files import map_shard

        self._checked(shard.file)
        return map_shard(self.path, name, kind, shard)

    def _checked(self, file: str) -> Path:
        if file not in self._verified:
            check_file(self.path, file, self.manifest.files[file])
            self._verified.add(file)
        return self.path / file


def _relative(spans: list[tuple[int, int]], offset: Shape) -> tuple[slice, ...]:
    return tuple(slice(first - start, end - start) for (first, end), start in zip(spans, offset, strict=True))
