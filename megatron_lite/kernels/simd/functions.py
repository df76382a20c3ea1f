"""Elementary functions of vectors, good to a few units in the last place. A call to libm would go lane by lane."""

import math
from typing import Any, TypeAlias

import numba

from megatron_lite.kernels.simd.vectors import at_least, at_most, low_bits_as_exponent

# For readers: Numba infers a kernel's types itself.
Vector: TypeAlias = Any
View: TypeAlias = Any

LOG2_E = math.log2(math.e)

inlined = numba.njit(forceinline=True, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
"""Decorates a function that only kernels call."""


@inlined
def exp2(x: Vector) -> Vector:
    """2^x, with x held within +-64: smaller results would breed denormals, which some processors are very slow at."""
    x = at_most(at_least(x, -64.0), 64.0)
    # At this magnitude fp32 has no fraction bits, so the sum is rounded and its low bits are round(x) + 127.
    shift = 1.5 * 2.0**23 + 127.0
    shifted = x + shift
    f = x - (shifted - shift)
    # The minimax polynomial for 2^f on [-0.5, 0.5] that is exact at 0.
    tail = 0.05550733746 + f * (0.009671512967 + f * 0.001326472737)
    return (1.0 + f * (0.6931469776 + f * (0.2402224208 + f * tail))) * low_bits_as_exponent(shifted)


@inlined
def sigmoid(x: Vector) -> Vector:
    return 1.0 / (1.0 + exp2(x * -LOG2_E))


@inlined
def silu_slope(x: Vector, sigmoid_of_x: Vector) -> Vector:
    return sigmoid_of_x * (1.0 + x * (1.0 - sigmoid_of_x))


@inlined
def softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e) with e = exp(-|x|), and log(1 + e) = 2 atanh(e / (2 + e)) by its series."""
    e = exp2(at_least(x, 0.0 - x) * -LOG2_E)
    s = e / (2.0 + e)
    q = s * s
    series = 2.0 + q * (2 / 3 + q * (2 / 5 + q * (2 / 7 + q * (2 / 9 + q * (2 / 11 + q * (2 / 13))))))
    return at_least(x, 0.0) + s * series
