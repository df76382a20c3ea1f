"""Mamba-2's scan on a CPU: the formulas of `chunk.py` for one head at a time, on tiles that stay in the cache.

B_rows, C_rows: [batch groups chunks, CHUNK, n]    B_columns, C_columns: their transposes
states: [batch heads chunks, n, p], before each chunk
elapsed: [batch heads chunks, CHUNK], the running sum of the log decays in a chunk, in base 2
visible: [batch chunks, 2, CHUNK], each token's first visible token (-1 if it sees the state), and its own index
"""

from megatron_lite.kernels.simd.functions import Vector, View, exp2, inlined
from megatron_lite.kernels.simd.launch import ParallelKernel
from megatron_lite.kernels.simd.tiles import multiply
from megatron_lite.kernels.simd.vectors import LANES, at_most, filled, lane_sum, where_negative
from megatron_lite.kernels.simd.views import as_floats, as_vectors

CHUNK = 64
VECTORS = CHUNK // LANES

# The tiles of the scratch arrays.
_WRITTEN, _SCALED, _RESULT, _INCOMING = range(4)
_FROM_START, _TO_END, _ENDING, _LEAVING = range(4)


@inlined
def _decay(query: Vector, key: Vector, first: Vector, difference: Vector) -> Vector:
    """2^difference where first <= key <= query, else 0."""
    return where_negative(at_most(key - first, query - key), 0.0, exp2(difference))


@inlined
def _edges(per_token: View, elapsed: View, own: int, visible: View, place: int) -> float:
    """Write the decays from the state to each token, and from it to the next state. Returns that between the states."""
    sums, bounds, last = as_vectors(elapsed), as_vectors(visible), CHUNK - 1
    for v in range(VECTORS):
        per_token[_FROM_START, v] = where_negative(bounds[place, 0, v], exp2(sums[own, v]), 0.0)
        per_token[_TO_END, v] = _decay(
            last, bounds[place, 1, v], visible[place, 0, last], elapsed[own, last] - sums[own, v]
        )
    return as_floats(per_token)[_FROM_START, last]


@inlined
def _load(rows: View, tile: int, x: View, b: int, start: int, head: int) -> None:
    for i in range(CHUNK):
        for v in range(rows.shape[2]):
            rows[tile, i, v] = x[b, start + i, head, v * LANES :] if start + i < x.shape[1] else filled(0.0)


@inlined
def _load_written(rows: View, x: View, steps: View, b: int, start: int, head: int) -> None:
    _load(rows, _WRITTEN, x, b, start, head)
    for i in range(min(CHUNK, x.shape[1] - start)):
        for v in range(rows.shape[2]):
            rows[_WRITTEN, i, v] *= steps[b, start + i, head]


@inlined
def _scale_rows(rows: View, target: int, source: int, per_token: View, factors: int) -> None:
    for i in range(CHUNK):
        for v in range(rows.shape[2]):
            rows[target, i, v] = rows[source, i, v] * as_floats(per_token)[factors, i]


@inlined
def _scale(out: View, target: int, source: int, factor: float) -> None:
    for i in range(out.shape[1]):
        for v in range(out.shape[2]):
            # The sum flushes what would else decay into the slow denormal numbers.
            out[target, i, v] = out[source, i, v] * factor + 1e-25 - 1e-25


@inlined
def _clear(out: View, tile: int) -> None:
    for i in range(out.shape[1]):
        for v in range(out.shape[2]):
            out[tile, i, v] = filled(0.0)


@ParallelKernel
def forward(
    task: int, x: View, steps: View, D: View, elapsed: View, visible: View, B_columns: View, C_rows: View,
    scores: View, groups: int, y: View, states: View, rows: View, mixing: View, per_token: View,
) -> None:  # fmt: skip
    """A task is one head of one sequence. `scores` is C B^T."""
    _, length, heads, _size = x.shape
    b, head, chunks, S = task // heads, task % heads, -(-length // CHUNK), as_vectors(states)
    _clear(S, task * chunks)
    for chunk in range(chunks):
        own, shared, place = task * chunks + chunk, task // (heads // groups) * chunks + chunk, b * chunks + chunk
        start, through = chunk * CHUNK, _edges(per_token, elapsed, own, visible, place)
        _load_written(rows, x, steps, b, start, head)
        for i in range(CHUNK):
            for v in range(VECTORS):
                difference = elapsed[own, i] - as_vectors(elapsed)[own, v]
                between = _decay(i, as_vectors(visible)[place, 1, v], visible[place, 0, i], difference)
                mixing[0, i, v] = between * as_vectors(scores)[shared, i, v]
        multiply(rows, _RESULT, C_rows, shared, S, own, 0)
        _scale_rows(rows, _RESULT, _RESULT, per_token, _FROM_START)
        multiply(rows, _RESULT, as_floats(mixing), 0, rows, _WRITTEN, 1)
        for t in range(start, min(start + CHUNK, length)):
            for v in range(rows.shape[2]):
                y[b, t, head, v * LANES :] = rows[_RESULT, t - start, v] + x[b, t, head, v * LANES :] * D[head]
        if chunk + 1 < chunks:
            _scale_rows(rows, _SCALED, _WRITTEN, per_token, _TO_END)
            _scale(S, own + 1, own, through)
            multiply(S, own + 1, B_columns, shared, rows, _SCALED, 1)


@inlined
def _transpose(columns: View, target: int, rows: View, source: int) -> None:
    for i in range(CHUNK):
        for c in range(columns.shape[1]):
            as_floats(columns)[target, c, i] = as_floats(rows)[source, i, c]


@inlined
def _add_gradient(
    gradient: View, tile: int, product: View, values: View, shared: int, per_token: View, factors: int, paths: int
) -> None:
    """Add `product`, scaled for each token, to B's or C's gradient. Its dot product with them is that of the paths."""
    for v in range(VECTORS):
        total = filled(0.0)
        for n in range(product.shape[1]):
            scaled = product[0, n, v] * per_token[factors, v]
            as_vectors(gradient)[tile, n, v] += scaled
            total += scaled * as_vectors(values)[shared, n, v]
        per_token[paths, v] = total


@ParallelKernel
def backward(
    task: int, x: View, steps: View, D: View, elapsed: View, visible: View, B_rows: View, B_columns: View,
    C_columns: View, scores: View, groups: int, sharers: int, states: View, grad_y: View,
    grad_x: View, grad_steps: View, grad_log_decay: View, grad_D: View, grad_B: View, grad_C: View, grad_scores: View,
    rows: View, columns: View, squares: View, product: View, G: View, per_token: View,
) -> None:  # fmt: skip
    """A task is `sharers` heads of one group, which add to the same gradients of B, C and `scores`, here B C^T."""
    _, length, heads, _size = x.shape
    chunks, S, bounds, numbers = -(-length // CHUNK), as_vectors(states), as_vectors(visible), as_floats(per_token)
    for sequence in range(task * sharers, (task + 1) * sharers):
        b, head = sequence // heads, sequence % heads
        _clear(G, 0)
        for chunk in range(chunks - 1, -1, -1):
            own, shared = sequence * chunks + chunk, sequence // (heads // groups) * chunks + chunk
            place, tile, start = b * chunks + chunk, task * chunks + chunk, chunk * CHUNK
            through = _edges(per_token, elapsed, own, visible, place)
            _load_written(rows, x, steps, b, start, head)
            _load(rows, _INCOMING, grad_y, b, start, head)
            _transpose(columns, 0, rows, _WRITTEN)
            _transpose(columns, 1, rows, _INCOMING)
            multiply(product, 0, as_floats(G), 0, columns, 0, 0)
            _add_gradient(grad_B, tile, product, B_columns, shared, per_token, _TO_END, _LEAVING)
            multiply(product, 0, states, own, columns, 1, 0)
            _add_gradient(grad_C, tile, product, C_columns, shared, per_token, _FROM_START, _ENDING)

            # A token's decay scales every path that crosses it. Its own path crosses none, and would swamp the rest.
            multiply(squares, 1, as_floats(rows), _WRITTEN, columns, 1, 0)
            for j in range(CHUNK):
                beginning = filled(0.0)
                for v in range(VECTORS):
                    difference = as_vectors(elapsed)[own, v] - elapsed[own, j]
                    between = _decay(bounds[place, 1, v], j, bounds[place, 0, v], difference)
                    squares[0, j, v] = mixing = between * as_vectors(scores)[shared, j, v]
                    as_vectors(grad_scores)[tile, j, v] += between * squares[1, j, v]
                    paths = where_negative(j - bounds[place, 1, v], mixing * squares[1, j, v], 0.0)
                    per_token[_ENDING, v] += paths
                    beginning += paths
                numbers[_ENDING, j] -= lane_sum(beginning)
            between_states = filled(0.0)
            for n in range(G.shape[1]):
                for v in range(G.shape[2]):
                    between_states += G[0, n, v] * S[own, n, v]
            crossing = lane_sum(between_states) * through
            for i in range(CHUNK - 1, -1, -1):
                crossing = numbers[_ENDING, i] = crossing + numbers[_ENDING, i]

            multiply(rows, _RESULT, B_rows, shared, G, 0, 0)
            _scale_rows(rows, _RESULT, _RESULT, per_token, _TO_END)
            multiply(rows, _RESULT, as_floats(squares), 0, rows, _INCOMING, 1)
            left, skipped = 0.0, filled(0.0)
            for i in range(min(CHUNK, length - start)):
                t, along_x = start + i, filled(0.0)
                for v in range(rows.shape[2]):
                    values, written, incoming = x[b, t, head, v * LANES :], rows[_RESULT, i, v], rows[_INCOMING, i, v]
                    grad_x[b, t, head, v * LANES :] = written * steps[b, t, head] + incoming * D[head]
                    along_x, skipped = along_x + written * values, skipped + incoming * values
                grad_steps[b, t, head], grad_log_decay[b, t, head] = lane_sum(along_x), numbers[_ENDING, i] + left
                left += numbers[_LEAVING, i]
            grad_D[own] = lane_sum(skipped)

            _scale_rows(rows, _SCALED, _INCOMING, per_token, _FROM_START)
            _scale(G, 0, 0, through)
            multiply(G, 0, C_columns, shared, rows, _SCALED, 1)
