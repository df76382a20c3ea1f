"""Matmuls of tiles that lie in the level-1 cache. A view of tiles is [tiles, rows, columns]."""

from typing import Any

import torch

from megatron_lite.kernels.simd.functions import Vector, View, inlined
from megatron_lite.kernels.simd.vectors import filled

# Eight registers of sums hide a multiply-add's latency. Without AVX-512, a vector already takes two or more.
_ABREAST = 2 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 1


@inlined
def _four(out: View, tile: int, row: int, v: int, add: int) -> Any:
    if add:
        return out[tile, row, v], out[tile, row + 1, v], out[tile, row + 2, v], out[tile, row + 3, v]
    return filled(0.0), filled(0.0), filled(0.0), filled(0.0)


@inlined
def _add_products(sums: Any, column: Vector, left: View, tile: int, row: int, k: int) -> Any:
    a, b = sums[0] + column * left[tile, row, k], sums[1] + column * left[tile, row + 1, k]
    return a, b, sums[2] + column * left[tile, row + 2, k], sums[3] + column * left[tile, row + 3, k]


@inlined
def multiply(out: View, out_tile: int, left: View, left_tile: int, right: View, right_tile: int, add: int) -> None:
    """out = left @ right, or += with `add`, for one tile of each. Four rows of sums at a time stay in registers.

    `left` is a view of floats, and the others of vectors. `out` has a multiple of four rows.
    """
    for v in range(0, out.shape[2], _ABREAST):
        w = min(v + _ABREAST, out.shape[2]) - 1
        for row in range(0, out.shape[1], 4):
            first, second = _four(out, out_tile, row, v, add), _four(out, out_tile, row, w, add)
            for k in range(right.shape[1]):
                first = _add_products(first, right[right_tile, k, v], left, left_tile, row, k)
                if _ABREAST == 2:
                    second = _add_products(second, right[right_tile, k, w], left, left_tile, row, k)
            for i in range(4):
                out[out_tile, row + i, v] = first[i]
                if _ABREAST == 2:
                    out[out_tile, row + i, w] = second[i]
