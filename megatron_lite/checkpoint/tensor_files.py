"""Pieces in safetensors files. The only module of this package that imports torch when it is loaded."""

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
from megatron_lite.checkpoint.manifest import DamagedCheckpoint, StoredFile, StoredPiece, checksum_of
from megatron_lite.parallel.sharding import Shape, Shard
from megatron_lite.utils.errors import CheckpointError

_DTYPE_NAMES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int8: "I8",
    torch.uint8: "U8",
}


def piece_key(name: str, kind: str, offset: Shape) -> str:
    return f"{kind}/{name}@{','.join(map(str, offset))}"


def is_finite(piece: NamedShard) -> bool:
    # The extremes show a NaN or an infinity without a temporary of the tensor's size.
    data = piece.block.data.detach()
    return data.numel() == 0 or bool(torch.stack(data.aminmax()).isfinite().all())


class HostBuffer:
    """Room for a copy of a rank's pieces. It is used again, because new memory is several times slower to fill."""

    def __init__(self) -> None:
        self._bytes = torch.empty(0, dtype=torch.uint8, device="cpu")

    def copy(self, pieces: list[NamedShard]) -> list[NamedShard]:
        """Contiguous copies, valid until the next call."""
        aligned_sizes = (piece.block.data.nbytes + -piece.block.data.nbytes % 64 for piece in pieces)
        *starts, size = itertools.accumulate(aligned_sizes, initial=0)
        if size > self._bytes.numel():
            try:
                self._bytes = torch.from_numpy(np.empty(size, np.uint8))  # NumPy asks the kernel for huge pages
            except MemoryError:
                raise CheckpointError(
                    f"this host has no room for a {size / 2**30:.1f} GiB copy of the state. Set background_save: false"
                ) from None
        copies = []
        for piece, start in zip(pieces, starts, strict=True):
            offset, data = piece.block
            room = self._bytes[start : start + data.nbytes].view(data.dtype).view(data.shape)
            copies.append(piece._replace(block=Shard(offset, room.copy_(data.detach()))))
        return copies


def write_tensor_file(path: Path, pieces: list[NamedShard]) -> StoredFile:
    """Write a safetensors file one piece at a time.

    The library's writer wants every tensor contiguous and on the host at once, and a checksum of its output
    would have to be read back. Here the checksum is of the bytes in memory.
    """
    pieces = sorted(pieces, key=lambda piece: -piece.block.data.element_size())  # keeps every piece aligned
    entries, end = {}, 0
    for name, kind, _, (offset, data) in pieces:
        entry = {"dtype": _DTYPE_NAMES[data.dtype], "shape": data.shape, "data_offsets": (end, end + data.nbytes)}
        entries[piece_key(name, kind, offset)] = entry
        end += data.nbytes
    header = json.dumps(entries, separators=(",", ":")).encode()
    header += b" " * (-len(header) % 8)
    chunks = itertools.chain([len(header).to_bytes(8, "little"), header], map(_raw_bytes, pieces))

    with path.open("xb") as file:

        def written() -> Iterator[bytes | memoryview]:
            for chunk in chunks:
                file.write(chunk)
                yield chunk

        checksum = checksum_of(written())
        file.flush()
        os.fsync(file.fileno())
        return StoredFile(size=file.tell(), checksum=checksum)


def _raw_bytes(piece: NamedShard) -> bytes | memoryview:
    data = piece.block.data.detach().cpu().contiguous()
    return data.as_strided((data.numel(),), (1,)).view(torch.uint8).numpy().data


def map_piece(folder: Path, name: str, kind: str, piece: StoredPiece) -> Tensor:
    """A stored piece, mapped into memory: only the pages that the caller touches are read."""
    key = piece_key(name, kind, piece.offset)
    try:
        with safe_open(folder / piece.file, framework="pt") as file:
            data: Tensor = file.get_tensor(key)
    except (SafetensorError, OSError) as error:
        raise DamagedCheckpoint(folder, f"{key} cannot be read from {piece.file} ({error})") from None
    if data.shape != piece.shape:
        raise DamagedCheckpoint(folder, f"{key} in {piece.file} has shape {list(data.shape)}, not {list(piece.shape)}")
    return data
