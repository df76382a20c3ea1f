"""Flash attention on a CPU, on tiles of TILE tokens that stay in the level-1 and level-2 caches.

Tensors are fp32 [batch heads tiles, ...], and a tile is stored "by rows" as [TILE, d] or "by columns" as [d, TILE].
Scores are [keys, queries]: with a query to each lane, the softmax needs no sum across lanes. They are in base 2.
`visible` is [batch tiles, 2, TILE]: the first and the last key that each query sees.
"""

import math

from megatron_lite.kernels.simd.functions import Vector, View, exp2, inlined
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.tiles import multiply
from megatron_lite.kernels.simd.vectors import LANES, at_least, at_most, filled, where_negative
from megatron_lite.kernels.simd.views import as_floats, as_vectors

TILE = 64
VECTORS = TILE // LANES


@inlined
def _masked(score: Vector, key: int, first: Vector, last: Vector, slope: float) -> Vector:
    distance = last - key
    return where_negative(at_most(key - first, distance), -math.inf, score - distance * slope)


@inlined
def _probability(exponent: Vector) -> Vector:
    return where_negative(exponent + 64.0, 0.0, exp2(exponent))


@ParallelKernel
def forward(
    tile: int, q_columns: View, k_rows: View, v_columns: View, visible: View, slopes: View, tiles: int, group: int,
    output_columns: View, softmax: View, scores: View,
) -> None:  # fmt: skip
    """A task is a tile of queries. It leaves in `softmax` each query's largest score, and its sum of exponentials."""
    head, query_tile = tile // tiles, tile % tiles
    place, slope = head // slopes.shape[0] * tiles + query_tile, slopes[head % slopes.shape[0]]
    output, running, bounds = as_vectors(output_columns), as_vectors(softmax), as_vectors(visible)
    for v in range(VECTORS):
        running[tile, 0, v], running[tile, 1, v] = filled(-1e30), filled(0.0)
    for key_tile in range(int(visible[place, 0, 0]) // TILE, query_tile + 1):
        keys = head // group * tiles + key_tile
        multiply(scores, 0, k_rows, keys, as_vectors(q_columns), tile, 0)
        for v in range(VECTORS):
            peak, first, last = running[tile, 0, v], bounds[place, 0, v], bounds[place, 1, v]
            for j in range(TILE):
                scores[0, j, v] = score = _masked(scores[0, j, v], key_tile * TILE + j, first, last, slope)
                peak = at_least(peak, score)
            rescale = _probability(running[tile, 0, v] - peak)
            total = running[tile, 1, v] * rescale
            for j in range(TILE):
                scores[0, j, v] = probability = _probability(scores[0, j, v] - peak)
                total += probability
            running[tile, 0, v], running[tile, 1, v] = peak, total
            for d in range(output.shape[1]):
                output[tile, d, v] *= rescale
        multiply(output, tile, v_columns, keys, scores, 0, 1)
    for v in range(VECTORS):
        for d in range(output.shape[1]):
            output[tile, d, v] /= running[tile, 1, v]


@ParallelKernel
def backward(
    head: int, q_rows: View, q_columns: View, k_rows: View, k_columns: View, v_rows: View,
    grad_rows: View, grad_columns: View, softmax: View, visible: View, slopes: View, tiles: int, group: int,
    grad_q_columns: View, grad_k_rows: View, grad_v_rows: View, scores: View,
) -> None:  # fmt: skip
    """A task is one head of one sequence. `softmax` holds each query's logsumexp, and its output times its gradient."""
    slope, totals, bounds = slopes[head % slopes.shape[0]], as_vectors(softmax), as_vectors(visible)
    for query_tile in range(tiles):
        tile, place = head * tiles + query_tile, head // slopes.shape[0] * tiles + query_tile
        for key_tile in range(int(visible[place, 0, 0]) // TILE, query_tile + 1):
            keys, own_keys = head // group * tiles + key_tile, head * tiles + key_tile
            multiply(scores, 0, k_rows, keys, as_vectors(q_columns), tile, 0)
            multiply(scores, 1, v_rows, keys, as_vectors(grad_columns), tile, 0)
            for v in range(VECTORS):
                first, last = bounds[place, 0, v], bounds[place, 1, v]
                for j in range(TILE):
                    score = _masked(scores[0, j, v], key_tile * TILE + j, first, last, slope)
                    scores[0, j, v] = probability = _probability(score - totals[tile, 0, v])
                    scores[1, j, v] = probability * (scores[1, j, v] - totals[tile, 1, v])
            multiply(as_vectors(grad_v_rows), own_keys, as_floats(scores), 0, as_vectors(grad_rows), tile, 1)
            multiply(as_vectors(grad_k_rows), own_keys, as_floats(scores), 1, as_vectors(q_rows), tile, 1)
            multiply(as_vectors(grad_q_columns), tile, k_columns, keys, scores, 1, 1)
