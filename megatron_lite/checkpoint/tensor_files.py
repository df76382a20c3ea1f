"""Shards in safetensors files. The only module of this package that imports torch when it is loaded."""

import itertools
import json
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from megatron_lite.checkpoint.contents import NamedShard
from megatron_lite.checkpoint.manifest import DamagedCheckpoint, StoredFile, StoredShard, checksum_of
from megatron_lite.parallel.sharding import Shape, Shard
from megatron_lite.utils.errors import CheckpointError

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.bool: "BOOL",
    torch.int8: "I8",
    torch.uint8: "U8",
}


def shard_key(name: str, kind: str, offset: Shape) -> str:
    return f"{kind}/{name}@{','.join(map(str, offset))}"


def is_finite(shard: NamedShard) -> bool:
    # The extremes show a NaN or an infinity without a temporary of the tensor's size.
    data = shard.data.detach()
    return data.numel() == 0 or bool(torch.stack(data.aminmax()).isfinite().all())


class HostBuffer:
    """Room for a copy of a rank's shards. It is used again, because new memory is several times slower to fill."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, shards: list[NamedShard]) -> list[NamedShard]:
        """Contiguous copies, valid until the next call."""
        aligned_sizes = (shard.data.nbytes + -shard.data.nbytes % 64 for shard in shards)
        *starts, size = itertools.accumulate(aligned_sizes, initial=0)
        if size > self._bytes.numel():
            try:
                self._bytes = torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks the kernel for huge pages
            except MemoryError:
                raise CheckpointError(
                    f"this host has no room for a {size / 2**30:.1f} GiB copy of the state. Set background_save: false"
                ) from None
        copies = []
        for shard, start in zip(shards, starts, strict=True):
            offset, data = shard.shard
            room = self._bytes[start : start + data.nbytes].view(data.dtype).view(data.shape)
            copies.append(shard._replace(shard=Shard(offset, room.copy_(data.detach()))))
        return copies


def write_tensor_file(path: Path, shards: list[NamedShard]) -> StoredFile:
    """Write a safetensors file one shard at a time.

    The library's writer wants every tensor contiguous and on the host at once, and a checksum of its output
    would have to be read back. Here the checksum is of the bytes in memory.
    """
    shards = sorted(shards, key=lambda shard: -shard.data.element_size())  # keeps every shard aligned
    entries, end = {}, 0
    for name, kind, _, (offset, data) in shards:
        entry = {"dtype": _DTYPE_NAMES[data.dtype], "shape": data.shape, "data_offsets": (end, end + data.nbytes)}
        entries[shard_key(name, kind, offset)] = entry
        end += data.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    chunks = itertools.chain([len(header).to_bytes(8, "little"), header], map(_raw_bytes, shards))

    with path.open("xb") as file:

        def written() -> Iterator[bytes | memoryview]:
            for chunk in chunks:
                file.write(chunk)
                yield chunk

        checksum = checksum_of(written())
        file.flush()
        os.fsync(file.fileno())
        return StoredFile(size=file.tell(), checksum=checksum)


def _raw_bytes(shard: NamedShard) -> bytes | memoryview:
    data = shard.data.detach().cpu().contiguous()
    return data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy().data


def map_shard(folder: Path, name: str, kind: str, shard: StoredShard) -> Tensor:
    """A stored shard, mapped into memory: only the pages that the caller touches are read."""
    key = shard_key(name, kind, shard.offset)
    try:
        with safe_open(folder / shard.file, framework="pt") as file:
            data: Tensor = file.get_tensor(key)
    except (SafetensorError, OSError) as error:
        raise DamagedCheckpoint(folder, f"{key} cannot be read from {shard.file} ({error})") from None
    if data.shape != shard.shape:
        raise DamagedCheckpoint(folder, f"{key} in {shard.file} has shape {list(data.shape)}, not {list(shard.shape)}")
    return data
