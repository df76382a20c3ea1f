"""A Numba type for LANES fp32 values. LLVM maps it to the host's registers: AVX-512, AVX2 or NEON."""

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16
"""One cache line."""

FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)


class VectorType(types.Type):
    pass


vector = VectorType("vector")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: VectorType) -> None:
        super().__init__(manager, numba_type, FLOATS)


def _in_every_lane(builder: Any, scalar: Any) -> Any:
    empty = ir.VectorType(scalar.type, LANES)(ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, ir.IntType(32)(0)), empty, INTEGERS(None))


def lanes_below(builder: Any, count: Any) -> Any:
    """IR for a mask that is true in the first `count` lanes."""
    return builder.icmp_signed(
        "<", INTEGERS(list(range(LANES))), _in_every_lane(builder, builder.trunc(count, INTEGERS.element))
    )


def _as_vectors(context: Any, builder: Any, values: Any, numba_types: Any) -> list[Any]:
    return [
        value if kind == vector else _in_every_lane(builder, context.cast(builder, value, kind, types.float32))
        for value, kind in zip(values, numba_types, strict=True)
    ]


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    def lower(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # "contract" allows fused multiply-adds and no other liberty: NaNs and the order of sums are kept.
        operands = _as_vectors(context, builder, arguments, signature.args)
        return getattr(builder, instruction)(*operands, flags=["contract"])

    type_callable(function)(lambda context: lambda left, right: vector if vector in (left, right) else None)
    for operand_types in ((VectorType, VectorType), (VectorType, types.Number), (types.Number, VectorType)):
        lower_builtin(function, *operand_types)(lower)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define_operator(getattr(operator, _name), _instruction)
    _define_operator(getattr(operator, f"i{_name}"), _instruction)


def _lanewise(emit: Callable[..., Any], *operand_types: Any) -> Any:
    """The signature and code of an intrinsic whose operands are vectors, or scalars to be repeated."""
    return vector(*operand_types), lambda context, builder, signature, arguments: emit(
        builder, *_as_vectors(context, builder, arguments, signature.args)
    )


@intrinsic
def filled(typing: Any, value: Any) -> Any:
    return _lanewise(lambda builder, lanes: lanes, value)


@intrinsic
def at_least(typing: Any, x: Any, bound: Any) -> Any:
    """The larger of the two. A NaN in x stays a NaN, so that overflows are not hidden."""
    return _lanewise(lambda builder, x, bound: builder.select(builder.fcmp_ordered("<", x, bound), bound, x), x, bound)


@intrinsic
def at_most(typing: Any, x: Any, bound: Any) -> Any:
    return _lanewise(lambda builder, x, bound: builder.select(builder.fcmp_ordered(">", x, bound), bound, x), x, bound)


@intrinsic
def low_bits_as_exponent(typing: Any, x: Any) -> Any:
    """The fp32 numbers whose exponent field is the lowest byte of x's."""
    return _lanewise(
        lambda builder, x: builder.bitcast(builder.shl(builder.bitcast(x, INTEGERS), INTEGERS(23)), FLOATS), x
    )


@intrinsic
def first_lanes(typing: Any, x: Any, count: Any, otherwise: Any) -> Any:
    """x in the first `count` lanes, and `otherwise` in the rest."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(lanes_below(builder, arguments[1]), arguments[0], _in_every_lane(builder, arguments[2]))

    return vector(vector, types.int64, types.float32), emit


def _across_lanes(name: str, *start: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        operands = [*start, *arguments]
        function_type = ir.FunctionType(FLOATS.element, [operand.type for operand in operands])
        function = cgutils.get_or_insert_function(
            builder.module, function_type, f"llvm.vector.reduce.{name}.v{LANES}f32"
        )
        return builder.call(function, operands, fastmath=["reassoc"])

    return types.float32(vector), emit


@intrinsic
def lane_sum(typing: Any, x: Any) -> Any:
    return _across_lanes("fadd", FLOATS.element(-0.0))


@intrinsic
def lane_max(typing: Any, x: Any) -> Any:
    return _across_lanes("fmax")


@intrinsic
def where_negative(typing: Any, test: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(builder: Any, test: Any, chosen: Any, otherwise: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", test, FLOATS(0.0)), chosen, otherwise)

    return _lanewise(emit, test, chosen, otherwise)
