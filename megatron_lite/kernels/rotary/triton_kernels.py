"""Rotary position embedding on a GPU. A program owns some heads of one token."""

import triton
import triton.language as tl
from torch import Tensor

from megatron_lite.kernels.tensors import blocks
from megatron_lite.kernels.triton_support import launch, load, rows, store

HEAD_BLOCK = 8


def rotate(x: Tensor, cos: Tensor, sin: Tensor, adjacent: bool, y: Tensor) -> None:
    batch, length, heads, head_size = x.shape
    launch(
        _rotate,
        batch * length * blocks(heads, HEAD_BLOCK),
        *(rows(x), x.stride(2), cos, sin, rows(y), length, heads),
        *(head_size, cos.shape[1], adjacent, HEAD_BLOCK, triton.next_power_of_2(head_size)),
    )


@triton.jit
def _rotate(
    x, head_stride, cos, sin, y, length, heads,
    HEAD_SIZE: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, HEADS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    program, head_blocks = tl.program_id(0).to(tl.int64), tl.cdiv(heads, HEADS)
    b, t = program // head_blocks // length, program // head_blocks % length
    head, c = (program % head_blocks * HEADS + tl.arange(0, HEADS))[:, None], tl.arange(0, COLUMNS)[None, :]
    if ADJACENT:
        pair, leads, distance = c // 2, c % 2 == 0, 1
    else:
        pair, leads, distance = tl.where(c < PAIRS, c, c - PAIRS), c < PAIRS, PAIRS
    inside, turns = (head < heads) & (c < HEAD_SIZE), c < 2 * PAIRS
    own = load(x, b, t, head * head_stride + c, inside)
    partner = load(x, b, t, head * head_stride + tl.where(leads, c + distance, c - distance), inside & turns)
    cosine, sine = tl.load(cos + t * PAIRS + pair, turns, 1.0), tl.load(sin + t * PAIRS + pair, turns, 0.0)
    store(y, b, t, head * HEAD_SIZE + c, inside, own * cosine + partner * tl.where(leads, -sine, sine))
