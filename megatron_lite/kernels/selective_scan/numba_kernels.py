"""The selective scan on a CPU.

A task owns a block of channels for a whole sequence, and takes it a chunk of tokens and a vector of channels at a time.
The loop over the chunk's tokens is innermost, so that the recurrence lives in registers.
"""

import torch
from torch import Tensor

from megatron_lite.kernels.simd.functions import LOG2_E, View, exp2, inlined, sigmoid, silu_slope, softplus
from megatron_lite.kernels.simd.launch import ParallelKernel, Scratch
from megatron_lite.kernels.simd.vectors import LANES, filled, lane_sum
from megatron_lite.kernels.simd.views import prefetch
from megatron_lite.kernels.tensors import blocks

CHUNK = 32
CHANNEL_BLOCK = 128


def forward(inputs: tuple[Tensor, ...], y: Tensor, states: Tensor) -> None:
    u, delta, A, B, C, D, z, delta_bias, documents = inputs
    tasks = len(u) * blocks(u.shape[2], CHANNEL_BLOCK)
    scratch = [Scratch(CHUNK)] * 3
    _forward(tasks, u, delta, A, _by_state(B), _by_state(C), D, z, delta_bias, _kept(documents), y, states, *scratch)


def backward(
    inputs: tuple[Tensor, ...],
    states: Tensor,
    grad_y: Tensor,
    y: Tensor,
    grad_u: Tensor,
    grad_delta: Tensor,
    grad_z: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    u, delta, A, B, C, D, z, delta_bias, documents = inputs
    (batch, length, channels), state_size = u.shape, len(A)
    channel_blocks = blocks(channels, CHANNEL_BLOCK)
    grad_A, grad_state = (A.new_zeros(batch, state_size, channels) for _ in range(2))
    grad_D_and_bias = A.new_zeros(batch, 2, channels)
    grad_B_and_C = A.new_empty(channel_blocks, batch, 2, state_size, length)
    _backward(
        batch * channel_blocks,
        *(u, delta, A, _by_state(B), _by_state(C), D, z, delta_bias, _kept(documents), states),
        *(grad_y, y, grad_u, grad_delta, grad_z, grad_A, grad_B_and_C, grad_D_and_bias, grad_state),
        Scratch(CHUNK, _SLOTS),
        Scratch(state_size, CHUNK, 2),
    )
    return grad_A.sum(0), grad_B_and_C.sum(0).permute(1, 0, 3, 2), grad_D_and_bias.sum(0)


def _by_state(projection: Tensor) -> Tensor:
    return projection.mT.float().contiguous()


def _kept(documents: Tensor) -> Tensor:
    """[batch, length]: 0 where a document starts and the state is dropped, else 1."""
    return (documents.diff(prepend=documents[:, :1]) == 0).to(torch.float32)


@inlined
def _next_column(first: int, c: int, block_start: int, block_end: int, chunk_step: int) -> tuple[int, int]:
    """The first token and channel of the piece after this one. Rows lie too far apart for hardware prefetching."""
    return (first, c + LANES) if c + LANES < block_end else (first + chunk_step, block_start)


@ParallelKernel
def _forward(
    task: int,
    u: View, delta: View, A: View, B: View, C: View, D: View, z: View, delta_bias: View, kept: View,
    y: View, states: View,
    steps: View, written: View, read: View,
) -> None:  # fmt: skip
    batch, length, channels = u.shape
    b, block_start = task % batch, task // batch * CHANNEL_BLOCK
    block_end = min(block_start + CHANNEL_BLOCK, channels)
    for first in range(0, length, CHUNK):
        chunk, size = first // CHUNK, min(CHUNK, length - first)
        for c in range(block_start, block_end, LANES):
            next_first, next_c = _next_column(first, c, block_start, block_end, CHUNK)
            for i in range(size):
                x = u[b, first + i, c:]
                step = softplus(delta[b, first + i, c:] + delta_bias[c:])
                steps[i], written[i], read[i] = step, step * x, D[c:] * x
                prefetch(u, (b, next_first + i, next_c))
                prefetch(delta, (b, next_first + i, next_c))
            for n in range(A.shape[0]):
                rate, h = A[n, c:] * LOG2_E, states[b, chunk, n, c:]
                for i in range(size):
                    t = first + i
                    h = exp2(steps[i] * rate) * kept[b, t] * h + written[i] * B[b, n, t]
                    read[i] += h * C[b, n, t]
                states[b, chunk + 1, n, c:] = h
            for i in range(size):
                gate = z[b, first + i, c:]
                y[b, first + i, c:] = read[i] * gate * sigmoid(gate)
                prefetch(z, (b, next_first + i, next_c))
                prefetch(y, (b, next_first + i, next_c))


# What the backward pass keeps for each token of the chunk in hand.
_SLOTS = 8
_STEP, _WRITTEN, _READ, _GRAD_READ, _GRAD_STEP, _GRAD_WRITTEN, _DECAY, _CARRIED = range(_SLOTS)


@ParallelKernel
def _backward(
    task: int,
    u: View, delta: View, A: View, B: View, C: View, D: View, z: View, delta_bias: View, kept: View, states: View,
    grad_y: View, y: View, grad_u: View, grad_delta: View, grad_z: View,
    grad_A: View, grad_B_and_C: View, grad_D_and_bias: View, grad_state: View,
    token: View, sums: View,
) -> None:  # fmt: skip
    batch, length, channels = u.shape
    b, block = task % batch, task // batch
    block_start, block_end = block * CHANNEL_BLOCK, min((block + 1) * CHANNEL_BLOCK, channels)
    zero = filled(0.0)
    for first in range((length - 1) // CHUNK * CHUNK, -1, -CHUNK):
        chunk, size = first // CHUNK, min(CHUNK, length - first)
        for n in range(A.shape[0]):
            for i in range(size):
                sums[n, i, 0] = sums[n, i, 1] = zero

        for c in range(block_start, block_end, LANES):
            next_first, next_c = _next_column(first, c, block_start, block_end, -CHUNK)
            for i in range(size):
                t = first + i
                x, gate = u[b, t, c:], z[b, t, c:]
                step = softplus(delta[b, t, c:] + delta_bias[c:])
                token[i, _STEP], token[i, _WRITTEN], token[i, _READ] = step, step * x, D[c:] * x
                token[i, _GRAD_READ] = grad_y[b, t, c:] * gate * sigmoid(gate)
                token[i, _GRAD_STEP] = token[i, _GRAD_WRITTEN] = zero
                prefetch(u, (b, next_first + i, next_c))
                prefetch(delta, (b, next_first + i, next_c))
                prefetch(z, (b, next_first + i, next_c))
                prefetch(grad_y, (b, next_first + i, next_c))

            for n in range(A.shape[0]):
                a, h = A[n, c:], states[b, chunk, n, c:]
                rate = a * LOG2_E
                for i in range(size):
                    token[i, _DECAY] = exp2(token[i, _STEP] * rate) * kept[b, first + i]
                for i in range(size):
                    token[i, _CARRIED] = token[i, _DECAY] * h
                    h = token[i, _DECAY] * h + token[i, _WRITTEN] * B[b, n, first + i]
                    token[i, _READ] += h * C[b, n, first + i]
                    sums[n, i, 1] += h * token[i, _GRAD_READ]

                grad_h, grad_a = grad_state[b, n, c:], zero
                for i in range(size - 1, -1, -1):
                    grad_h += token[i, _GRAD_READ] * C[b, n, first + i]
                    sums[n, i, 0] += grad_h * token[i, _WRITTEN]
                    token[i, _GRAD_WRITTEN] += grad_h * B[b, n, first + i]
                    grad_exponent = grad_h * token[i, _CARRIED]
                    token[i, _GRAD_STEP] += grad_exponent * a
                    grad_a += grad_exponent * token[i, _STEP]
                    grad_h *= token[i, _DECAY]
                grad_state[b, n, c:] = grad_h
                grad_A[b, n, c:] += grad_a

            grad_D = grad_bias = zero
            for i in range(size):
                t = first + i
                x, gate, read = u[b, t, c:], z[b, t, c:], token[i, _READ]
                opening = sigmoid(gate)
                grad_step = token[i, _GRAD_STEP] + token[i, _GRAD_WRITTEN] * x
                grad_step *= sigmoid(delta[b, t, c:] + delta_bias[c:])
                grad_z[b, t, c:] = grad_y[b, t, c:] * read * silu_slope(gate, opening)
                grad_u[b, t, c:] = token[i, _GRAD_WRITTEN] * token[i, _STEP] + token[i, _GRAD_READ] * D[c:]
                grad_delta[b, t, c:] = grad_step
                y[b, t, c:] = read * gate * opening
                grad_D += token[i, _GRAD_READ] * x
                grad_bias += grad_step
            grad_D_and_bias[b, 0, c:] += grad_D
            grad_D_and_bias[b, 1, c:] += grad_bias

        for n in range(A.shape[0]):
            for i in range(size):
                grad_B_and_C[block, b, 0, n, first + i] = lane_sum(sums[n, i, 0])
                grad_B_and_C[block, b, 1, n, first + i] = lane_sum(sums[n, i, 1])
