"""Grouped matmuls for a CPU.

An expert has only a few hundred rows, so a BLAS call for each waits for its weights to arrive from memory, and
gathering and scattering are passes of their own. Here the next weights are fetched during the arithmetic, and rows are
read and added where they lie. Threads divide the result's channels, so a sum's order never changes, and an uneven load
leaves none idle. As in a BLAS, the right operand is copied into panels, which a tile of registers is multiplied by.
"""

from typing import Any

import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from megatron_lite.kernels.simd.functions import Vector, View, inlined
from megatron_lite.kernels.simd.launch import ParallelKernel, Scratch
from megatron_lite.kernels.simd.vectors import INTEGERS, LANES, filled, lane_sum, vector
from megatron_lite.kernels.simd.views import as_floats, prefetch
from megatron_lite.kernels.tensors import blocks

ROWS, VECTORS = 6, 4
"""A tile of the result. It fills 24 of the 32 registers of AVX-512; each of its columns, 12 of the 16 of AVX2."""
PANEL = VECTORS * LANES
BLOCK, PANELS = 384, 6
"""The rows of an expert, and for its weight gradient the panels, that are kept in the level-2 cache together."""
STRETCH = 32
"""The terms of a sum between two prefetches."""


def dispatch(x: Tensor, weight: Tensor, ends: Tensor, sources: Tensor) -> Tensor:
    return _multiply(x, weight, ends, sources, transposes=True)


def combine(x: Tensor, weight: Tensor, ends: Tensor, sources: Tensor, places: Tensor, scale: Tensor) -> Tensor:
    return _multiply(x, weight, ends, sources, transposes=True, tokens=len(places), scale=scale)


def dispatch_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, ends: Tensor, sources: Tensor, places: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None]:
    grad_x = _multiply(grad_y, weight, ends, sources, transposes=False, tokens=len(x))
    return grad_x, _outer(grad_y, _in_order(sources), x, sources.int(), _ones(sources), ends) if trains else None


def combine_backward(
    grad_y: Tensor, x: Tensor, weight: Tensor, ends: Tensor, sources: Tensor, scale: Tensor, trains: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    grad_x, scale = _multiply(grad_y, weight, ends, sources, transposes=False), scale.contiguous()
    _scale_backward(len(x), x, scale, grad_x, grad_scale := torch.empty_like(scale))
    return grad_x, _outer(grad_y, sources.int(), x, _in_order(sources), scale, ends) if trains else None, grad_scale


def _in_order(sources: Tensor) -> Tensor:
    return torch.arange(len(sources), dtype=torch.int32)


def _ones(sources: Tensor) -> Tensor:
    return torch.ones(len(sources), dtype=torch.float32)


def _multiply(
    x: Tensor,
    weight: Tensor,
    ends: Tensor,
    sources: Tensor,
    transposes: bool,
    tokens: int = 0,
    scale: Tensor | None = None,
) -> Tensor:
    """With `tokens`, the rows' results are added to their tokens'. Else the rows are read from their tokens."""
    width, weight = weight.shape[1 if transposes else 2], weight.contiguous()
    y = x.new_zeros(tokens, width, dtype=torch.float32) if tokens else x.new_empty(len(sources), width)
    reads, writes = (_in_order(sources), sources.int()) if tokens else (sources.int(), _in_order(sources))
    scale = _ones(sources) if scale is None else scale.contiguous()
    tasks = min(torch.get_num_threads(), blocks(width, PANEL))
    panel = Scratch(1, blocks(x.shape[1], LANES) * LANES, VECTORS)
    operands = x, reads, weight.flatten(0, 1), int(transposes), ends, scale, y, writes, int(tokens > 0)
    _multiply_panels(tasks, tasks, *operands, panel, Scratch(2, LANES))
    return y.to(x.dtype)


def _outer(left: Tensor, lefts: Tensor, right: Tensor, rights: Tensor, scale: Tensor, ends: Tensor) -> Tensor:
    """Each expert's sum over its rows r of scale[r] times the outer product of left[lefts[r]] and right[rights[r]]."""
    result = left.new_empty(len(ends), left.shape[1], right.shape[1])
    tasks = min(torch.get_num_threads(), blocks(left.shape[1], LANES))
    columns = blocks(blocks(left.shape[1], LANES), tasks) * LANES
    scratch = Scratch(columns, BLOCK // LANES + 1), Scratch(PANELS, BLOCK, VECTORS), Scratch(2, LANES)
    _outer_panels(tasks, left, lefts, right, rights, scale, ends, result.flatten(0, 1), *scratch)
    return result


@intrinsic
def _interleaved(typing: Any, a: Any, b: Any) -> Any:
    """Two vectors with the lanes of a and b in turn."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = [lane // 2 + lane % 2 * LANES for lane in range(2 * LANES)]
        halves = [builder.shuffle_vector(*arguments, INTEGERS(each)) for each in (lanes[:LANES], lanes[LANES:])]
        return context.make_tuple(builder, signature.return_type, halves)

    return types.UniTuple(vector, 2)(vector, vector), emit


@inlined
def _transpose(square: View) -> None:
    """Of square[0], in place: four perfect shuffles."""
    for turn in range(4):
        for i in range(LANES // 2):
            low, high = _interleaved(square[turn % 2, i], square[turn % 2, i + LANES // 2])
            square[1 - turn % 2, 2 * i], square[1 - turn % 2, 2 * i + 1] = low, high


@inlined
def _add_product(sums: Any, factor: float, b: Any) -> Any:
    return sums[0] + b[0] * factor, sums[1] + b[1] * factor, sums[2] + b[2] * factor, sums[3] + b[3] * factor


@inlined
def _whole_tile(left: View, rows: Any, depth: int, panels: View, p: int, coming: View, runs: Any) -> Any:
    """Six `rows` of `left` times panel p. Meanwhile it prefetches runs of PANEL elements of `coming`.

    `runs` is the first one's element, their stride, and the most to fetch.
    """
    start, stride, count = runs
    zero: Vector = filled(0.0)
    a = b = c = d = e = f = (zero, zero, zero, zero)
    for first in range(0, depth, STRETCH):
        if first // STRETCH < count:
            for v in range(VECTORS):
                prefetch(coming, (0, start + first // STRETCH * stride + v * LANES))
        for k in range(first, min(first + STRETCH, depth)):
            right = panels[p, k, 0], panels[p, k, 1], panels[p, k, 2], panels[p, k, 3]
            a, b = _add_product(a, left[rows[0], k], right), _add_product(b, left[rows[1], k], right)
            c, d = _add_product(c, left[rows[2], k], right), _add_product(d, left[rows[3], k], right)
            e, f = _add_product(e, left[rows[4], k], right), _add_product(f, left[rows[5], k], right)
    return a, b, c, d, e, f


@inlined
def _column(left: View, rows: Any, depth: int, panels: View, p: int, v: int, coming: View, runs: Any) -> Any:
    start, stride, count = runs
    for run in range(min(count, -(-depth // STRETCH))):
        prefetch(coming, (0, start + run * stride + v * LANES))
    a = b = c = d = e = f = filled(0.0)
    for k in range(depth):
        right = panels[p, k, v]
        a, b, c = a + right * left[rows[0], k], b + right * left[rows[1], k], c + right * left[rows[2], k]
        d, e, f = d + right * left[rows[3], k], e + right * left[rows[4], k], f + right * left[rows[5], k]
    return a, b, c, d, e, f


@inlined
def _across(columns: Any, i: int) -> Any:
    return columns[0][i], columns[1][i], columns[2][i], columns[3][i]


@inlined
def _tile_by_columns(left: View, rows: Any, depth: int, panels: View, p: int, coming: View, runs: Any) -> Any:
    """The same sums in the same order, for fewer or narrower registers."""
    c = (
        _column(left, rows, depth, panels, p, 0, coming, runs),
        _column(left, rows, depth, panels, p, 1, coming, runs),
        _column(left, rows, depth, panels, p, 2, coming, runs),
        _column(left, rows, depth, panels, p, 3, coming, runs),
    )
    return _across(c, 0), _across(c, 1), _across(c, 2), _across(c, 3), _across(c, 4), _across(c, 5)


_tile = _whole_tile if torch.backends.cpu.get_cpu_capability() == "AVX512" else _tile_by_columns


@inlined
def _store(y: View, row: int, column: int, sums: Any, factor: float, adds: int) -> None:
    for v in range(VECTORS):
        c, values = column + v * LANES, sums[v] * factor
        if adds:
            values += y[row, c:]
        y[row, c:] = values


@inlined
def _six(first: int, end: int) -> Any:
    """A tile that passes the end repeats the last row."""
    last = min(first + ROWS, end) - 1
    return first, min(first + 1, last), min(first + 2, last), min(first + 3, last), min(first + 4, last), last


@inlined
def _pack(
    weight: View, top: int, transposes: int, column: int, width: int, depth: int, panel: View, square: View
) -> None:
    """Copy PANEL columns of the right operand, which is the matrix that begins at row `top`, or its transpose."""
    for v in range(VECTORS if transposes else 0):
        for k in range(0, depth, LANES):
            for i in range(LANES):
                square[0, i] = weight[top + min(column + v * LANES + i, width - 1), k:]
            _transpose(square)
            for i in range(LANES):
                panel[0, k + i, v] = square[0, i]
    for k in range(0 if transposes else depth):
        for v in range(VECTORS):
            panel[0, k, v] = weight[top + k, column + v * LANES :]


@ParallelKernel
def _multiply_panels(
    task: int, tasks: int, x: View, reads: View, weight: View, transposes: int, ends: View, scale: View,
    y: View, writes: View, adds: int, panel: View, square: View,
) -> None:  # fmt: skip
    """A task owns some panels of y's columns. `weight` has the experts' matrices one below the other."""
    depth, width = x.shape[1], y.shape[1]
    panels, height = -(-width // PANEL), width if transposes else depth
    left_edge, right_edge = task * panels // tasks * PANEL, (task + 1) * panels // tasks * PANEL
    column_step, stride = (depth, PANEL) if transposes else (1, width)
    for expert in range(ends.shape[0]):
        for first in range(ends[expert - 1] if expert else 0, ends[expert], BLOCK):
            end = min(first + BLOCK, ends[expert])
            for column in range(left_edge, right_edge, PANEL):
                _pack(weight, expert * height, transposes, column, width, depth, panel, square)
                # The next panel's weights: to the right, or else back at the left edge.
                coming = expert * depth * width + (column + PANEL) * column_step
                if column + PANEL == right_edge:
                    coming = (expert + (end == ends[expert])) * depth * width + left_edge * column_step
                for r in range(first, end, ROWS):
                    six, count = _six(r, end), min(ROWS, end - r)
                    rows = reads[six[0]], reads[six[1]], reads[six[2]], reads[six[3]], reads[six[4]], reads[six[5]]
                    for i in range(count * VECTORS):
                        prefetch(y, (writes[r + i // VECTORS], column + i % VECTORS * LANES))
                    fetched = (r - first) // ROWS * (depth // STRETCH)
                    sums = _tile(x, rows, depth, panel, 0, weight, (coming + fetched * stride, stride, depth - fetched))
                    for i in range(count):
                        _store(y, writes[r + i], column, sums[i], scale[r + i], adds)


@ParallelKernel
def _outer_panels(
    task: int, left: View, lefts: View, right: View, rights: View, scale: View, ends: View, result: View,
    transposed: View, panels: View, square: View,
) -> None:  # fmt: skip
    """A task owns some rows of each expert's result, which are the columns of `left` that it has `transposed`."""
    outputs, offset = left.shape[1], task * transposed.shape[0]
    own = min(transposed.shape[0], outputs - offset)
    for expert in range(ends.shape[0]):
        start, top = ends[expert - 1] if expert else 0, expert * outputs + offset
        for first in range(start, max(start + 1, ends[expert]), BLOCK):  # an expert without rows gets zeros
            depth = min(BLOCK, ends[expert] - first)
            for r in range(0, depth, LANES):
                for n in range(0, own, LANES):
                    for i in range(LANES):
                        square[0, i] = left[lefts[first + min(r + i, depth - 1)], offset + n :]
                        prefetch(left, (lefts[first + min(r + i + LANES, depth - 1)], offset + n))
                    _transpose(square)
                    for i in range(LANES):
                        transposed[n + i, r // LANES] = square[0, i]
            for edge in range(0, right.shape[1], PANELS * PANEL):
                count = min(PANELS, -(-(right.shape[1] - edge) // PANEL))
                for r in range(depth):
                    source, later = rights[first + r], rights[first + min(r + 4, depth - 1)]
                    for i in range(count * VECTORS):
                        prefetch(right, (later, edge + i * LANES))
                        panels[i // VECTORS, r, i % VECTORS] = right[source, edge + i * LANES :] * scale[first + r]
                for n in range(0, own, ROWS):
                    for p in range(count):
                        column = edge + p * PANEL
                        target = (top + n) * right.shape[1] + column, right.shape[1], ROWS
                        sums = _tile(as_floats(transposed), _six(n, own), depth, panels, p, result, target)
                        for i in range(min(ROWS, own - n)):
                            _store(result, top + n + i, column, sums[i], 1.0, first > start)


@ParallelKernel
def _scale_backward(row: int, x: View, scale: View, gradient: View, grad_scale: View) -> None:
    total = filled(0.0)
    for c in range(0, x.shape[1], LANES):
        total += gradient[row, c:] * x[row, c:]
        gradient[row, c:] = gradient[row, c:] * scale[row]
    grad_scale[row] = lane_sum(total)
