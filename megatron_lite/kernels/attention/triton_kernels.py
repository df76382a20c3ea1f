"""Flash attention on a GPU, for what the FlashAttention libraries lack: fp32, and ALiBi.

Query i sees keys `first[i]` to i, which covers documents and windows. Blocks that no query sees are never visited.
Scores are in base 2. Each gradient has one owner, so nothing is summed with atomics.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.tensors import blocks
from megatron_lite.kernels.triton_support import LOG2_E, launch

STAGES = tl.constexpr(2)  # a third would overflow the shared memory of small cards


def forward(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, first: Tensor, scale: float, *results: Tensor) -> None:
    """Fills the output and `logsumexp`, [batch, heads, length]."""
    output, logsumexp = results
    _launch(_forward, q.shape[2], q, k, v, slopes, first, scale, _heads(output), logsumexp)


def backward(q: Tensor, k: Tensor, v: Tensor, slopes: Tensor, first: Tensor, scale: float, *others: Tensor) -> None:
    """Fills the last three."""
    output, logsumexp, grad_output, grad_q, grad_k, grad_v = others
    along_output = torch.empty_like(logsumexp)
    keys = torch.arange(q.shape[1], dtype=first.dtype, device=q.device).repeat(len(q), 1)
    ends = torch.searchsorted(first, keys, right=True, out_int32=True)  # after the last query that sees each key
    shared = (q, k, v, slopes, first, scale, _heads(grad_output), logsumexp, along_output)
    _launch(_query_gradients, q.shape[2], *shared, _heads(output), _heads(grad_q))
    _launch(_key_gradients, k.shape[2], *shared, ends, _heads(grad_k), _heads(grad_v))


def _heads(tensor: Tensor) -> tuple[Tensor, int, int, int]:
    return tensor, tensor.stride(0), tensor.stride(1), tensor.stride(2)


def _launch(kernel: triton.JITFunction, owners: int, q: Tensor, k: Tensor, v: Tensor, *others: object) -> None:
    """A program owns one block of tokens of one of `owners` heads, and meets the others `step` at a time."""
    batch, length, heads, size = q.shape
    width = max(16, triton.next_power_of_2(size))
    if q.dtype == torch.float32:  # the largest blocks whose tiles stay in registers
        block, warps = 32 if width <= 64 else 16, 4
    else:
        block, warps = 64, 4 if width <= 64 else 8
    step = 16 if q.dtype == torch.float32 else 64 if kernel is _forward else 32
    launch(
        kernel,
        batch * owners * blocks(length, block),
        *(_heads(q), _heads(k), _heads(v), *others, length, heads, heads // k.shape[2], size, width, block, step),
        warps=warps,
    )


@triton.jit
def _place(length, heads, BLOCK: tl.constexpr):
    """This program's row of the batch, its head and its first token."""
    program, count = tl.program_id(0), tl.cdiv(length, BLOCK)
    return (program // count // heads).to(tl.int64), (program // count % heads).to(tl.int64), program % count * BLOCK


@triton.jit
def _tile(tensor, b, head, tokens, length, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    """The addresses of [tokens, WIDTH] values, and which of them exist."""
    c = tl.arange(0, WIDTH)[None, :]
    addresses = tensor[0] + b * tensor[1] + head * tensor[3] + tokens.to(tl.int64)[:, None] * tensor[2] + c
    return addresses, (tokens[:, None] < length) & (c < SIZE)


@triton.jit
def _load(tensor, b, head, tokens, length, SIZE: tl.constexpr, WIDTH: tl.constexpr):
    addresses, inside = _tile(tensor, b, head, tokens, length, SIZE, WIDTH)
    return tl.load(addresses, inside, 0.0)


@triton.jit
def _store(tensor, b, head, tokens, length, SIZE: tl.constexpr, WIDTH: tl.constexpr, values):
    addresses, inside = _tile(tensor, b, head, tokens, length, SIZE, WIDTH)
    tl.store(addresses, values, inside)


@triton.jit
def _dot(left, right):
    """In the format of `right`. For fp32, three TF32 matmuls keep nearly all the digits."""
    if right.dtype == tl.float32:
        product = tl.dot(left, right, input_precision="tf32x3")
    else:
        product = tl.dot(left.to(right.dtype), right)
    return product


@triton.jit
def _scores(products, queries, keys, first, scale, slope):
    scores = products * (scale * LOG2_E) - (queries - keys).to(tl.float32) * (slope * LOG2_E)
    return tl.where((first <= keys) & (keys <= queries), scores, float("-inf"))


@triton.jit
def _forward(
    q, k, v, slopes, first, scale, output, logsumexp, length, heads,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    b, head, start = _place(length, heads, BLOCK)
    queries, slope = start + tl.arange(0, BLOCK), tl.load(slopes + head)
    own_q = _load(q, b, head, queries, length, SIZE, WIDTH)
    own_first = tl.load(first + b * length + queries, queries < length, 0)
    peak, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, WIDTH), tl.float32)
    earliest = tl.load(first + b * length + start) // STEP * STEP
    for key_start in tl.range(earliest, start + BLOCK, STEP, num_stages=STAGES):
        keys = key_start + tl.arange(0, STEP)
        products = _dot(own_q, tl.trans(_load(k, b, head // GROUP, keys, length, SIZE, WIDTH)))
        scores = _scores(products, queries[:, None], keys[None, :], own_first[:, None], scale, slope)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, rescale = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * rescale + tl.sum(weights, 1)
        mixed = mixed * rescale[:, None] + _dot(weights, _load(v, b, head // GROUP, keys, length, SIZE, WIDTH))
    _store(output, b, head, queries, length, SIZE, WIDTH, mixed / total[:, None])
    tl.store(logsumexp + (b * heads + head) * length + queries, peak + tl.log2(total), queries < length)


@triton.jit
def _query_gradients(
    q, k, v, slopes, first, scale, grad_output, logsumexp, along_output, output, grad_q, length, heads,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Also leaves in `along_output` each query's output times its gradient."""
    b, head, start = _place(length, heads, BLOCK)
    queries, slope = start + tl.arange(0, BLOCK), tl.load(slopes + head)
    row, inside = (b * heads + head) * length, queries < length
    own_q = _load(q, b, head, queries, length, SIZE, WIDTH)
    incoming = _load(grad_output, b, head, queries, length, SIZE, WIDTH)
    along = tl.sum(incoming.to(tl.float32) * _load(output, b, head, queries, length, SIZE, WIDTH).to(tl.float32), 1)
    tl.store(along_output + row + queries, along, inside)
    own_first = tl.load(first + b * length + queries, inside, 0)
    normalizer = tl.load(logsumexp + row + queries, inside, float("inf"))
    gradient = tl.zeros((BLOCK, WIDTH), tl.float32)
    earliest = tl.load(first + b * length + start) // STEP * STEP
    for key_start in tl.range(earliest, start + BLOCK, STEP, num_stages=STAGES):
        keys = key_start + tl.arange(0, STEP)
        some_k = _load(k, b, head // GROUP, keys, length, SIZE, WIDTH)
        scores = _scores(
            _dot(own_q, tl.trans(some_k)), queries[:, None], keys[None, :], own_first[:, None], scale, slope
        )
        grad_weights = _dot(incoming, tl.trans(_load(v, b, head // GROUP, keys, length, SIZE, WIDTH)))
        gradient += _dot(tl.exp2(scores - normalizer[:, None]) * (grad_weights - along[:, None]), some_k)
    _store(grad_q, b, head, queries, length, SIZE, WIDTH, gradient * scale)


@triton.jit
def _key_gradients(
    q, k, v, slopes, first, scale, grad_output, logsumexp, along_output, ends, grad_k, grad_v, length, heads,
    GROUP: tl.constexpr, SIZE: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """Here the scores are [keys, queries]."""
    b, kv_head, start = _place(length, heads // GROUP, BLOCK)
    keys = start + tl.arange(0, BLOCK)
    own_k, own_v = _load(k, b, kv_head, keys, length, SIZE, WIDTH), _load(v, b, kv_head, keys, length, SIZE, WIDTH)
    k_gradient, v_gradient = tl.zeros((BLOCK, WIDTH), tl.float32), tl.zeros((BLOCK, WIDTH), tl.float32)
    end = tl.load(ends + b * length + tl.minimum(start + BLOCK, length) - 1)
    for member in range(GROUP):
        head = kv_head * GROUP + member
        row, slope = (b * heads + head) * length, tl.load(slopes + head)
        for query_start in tl.range(start, end, STEP, num_stages=STAGES):
            queries = query_start + tl.arange(0, STEP)
            inside = queries < length
            some_q = _load(q, b, head, queries, length, SIZE, WIDTH)
            their_first = tl.load(first + b * length + queries, inside, 0)[None, :]
            scores = _scores(_dot(own_k, tl.trans(some_q)), queries[None, :], keys[:, None], their_first, scale, slope)
            weights = tl.exp2(scores - tl.load(logsumexp + row + queries, inside, float("inf"))[None, :])
            incoming = _load(grad_output, b, head, queries, length, SIZE, WIDTH)
            v_gradient += _dot(weights, incoming)
            along = tl.load(along_output + row + queries, inside, 0.0)[None, :]
            k_gradient += _dot(weights * (_dot(own_v, tl.trans(incoming)) - along), some_q)
    _store(grad_k, b, kv_head, keys, length, SIZE, WIDTH, k_gradient * scale)
    _store(grad_v, b, kv_head, keys, length, SIZE, WIDTH, v_gradient)
