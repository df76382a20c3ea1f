"""The matrices in a parameter: one for each part of a fused projection, and for each expert of a stack."""

from functools import cache
from itertools import accumulate, pairwise, product
from typing import NamedTuple

from torch import Tensor

from megatron_lite.parallel.sharding import Shape, Shard, Sharding


class Region(NamedTuple):
    """A rectangle of a matrix."""

    rows: range
    columns: range

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.rows), len(self.columns)

    def of(self, matrix: Tensor) -> Tensor:
        return matrix[self.rows.start : self.rows.stop, self.columns.start : self.columns.stop]


class Matrix(NamedTuple):
    """Where one lies in a logical tensor [..., outputs, inputs]."""

    stack_index: Shape
    region: Region

    def of(self, logical: Tensor) -> Tensor:
        return self.region.of(logical[self.stack_index])

    def overlap(self, shard: Shard) -> tuple["Matrix", Region] | None:
        """The elements that it shares with a shard: where they lie in the shard's data, and where in this matrix."""
        *stack, rows, columns = (range(each.start, each.stop) for each in shard.slices)
        common = Region(_intersection(rows, self.region.rows), _intersection(columns, self.region.columns))
        if not (all(common) and all(index in span for index, span in zip(self.stack_index, stack, strict=True))):
            return None
        stack_index = tuple(index - span.start for index, span in zip(self.stack_index, stack, strict=True))
        return Matrix(stack_index, _relative(common, Region(rows, columns))), _relative(common, self.region)


@cache
def matrices_in(sharding: Sharding) -> tuple[Matrix, ...]:
    """Part by part. A checkpoint numbers their state in this order."""
    axis, found = sharding.axis or 0, []
    for first, end in pairwise(accumulate(sharding.parts or (sharding.shape[axis],), initial=0)):
        spans = [range(size) for size in sharding.shape]
        spans[axis] = range(first, end)
        found += [Matrix(index, Region(*spans[-2:])) for index in product(*spans[:-2])]
    return tuple(matrix for matrix in found if all(matrix.region))


def _intersection(first: range, second: range) -> range:
    return range(max(first.start, second.start), min(first.stop, second.stop))


def _relative(inner: Region, outer: Region) -> Region:
    return Region(*(range(a.start - b.start, a.stop - b.start) for a, b in zip(inner, outer, strict=True)))
