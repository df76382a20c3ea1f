"""How a logical tensor is split among the ranks of one mesh axis, and where a rank's elements lie in it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

Shape = tuple[int, ...]


class Shard(NamedTuple):
    """A rectangular part of a logical tensor. `data` is a view, so writing to it changes the live state."""

    offset: Shape
    data: Tensor

    @property
    def slices(self) -> tuple[slice, ...]:
        """`logical[shard.slices]` is this shard."""
        return tuple(slice(start, start + size) for start, size in zip(self.offset, self.data.shape, strict=True))


@dataclass(frozen=True)
class Sharding:
    """A logical shape and its split.

    `axis=None` means that every rank holds the whole tensor. A fused projection lists its `parts`, such as the
    rows of Q, K and V; each part is split by itself, and a rank stores its slices of them side by side.
    A part that does not divide is padded on the last ranks, and the padding belongs to no shard.
    """

    shape: Shape
    axis: int | None = None
    parts: Shape | None = None

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def local_shape(self, ranks: int) -> Shape:
        if self.axis is None:
            return self.shape
        length = sum(math.ceil(part / ranks) for part in self.parts or (self.shape[self.axis],))
        return _replace(self.shape, self.axis, length)

    def shards(self, values: Tensor, rank: int, ranks: int, start: int = 0) -> Iterator[Shard]:
        """Locate `values`, a flat run of `rank`'s local tensor that begins at its element `start`."""
        for local in rectangles(self.local_shape(ranks), start, values):
            yield from self.place(local, rank, ranks)

    def place(self, local: Shard, rank: int, ranks: int) -> Iterator[Shard]:
        """From a rectangle of `rank`'s local tensor to those of the logical one."""
        if (axis := self.axis) is None:
            yield local
            return
        local_first, local_end = local.offset[axis], local.offset[axis] + local.data.shape[axis]
        slice_first = part_first = 0
        for part in self.parts or (self.shape[axis],):
            width = math.ceil(part / ranks)
            unpadded = min(width, part - rank * width)
            first, end = max(local_first, slice_first), min(local_end, slice_first + unpadded)
            if first < end:
                offset = _replace(local.offset, axis, part_first + rank * width + first - slice_first)
                yield Shard(offset, local.data.narrow(axis, first - local_first, end - first))
            slice_first += width
            part_first += part


def rectangles(shape: Shape, start: int, values: Tensor) -> Iterator[Shard]:
    """Cut a flat run of a tensor into rectangles: a partial first row, whole rows, and a partial last row."""
    row_size = math.prod(shape[1:])
    while remaining := values.numel():
        row, within_row = divmod(start, row_size)
        if within_row == 0 and remaining >= row_size:
            taken = remaining - remaining % row_size
            yield Shard((row, *[0] * len(shape[1:])), values[:taken].view(-1, *shape[1:]))
        else:
            taken = min(remaining, row_size - within_row)
            for inner in rectangles(shape[1:], within_row, values[:taken]):
                yield Shard((row, *inner.offset), inner.data.unsqueeze(0))
        start, values = start + taken, values[taken:]


def _replace(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])
