"""A Numba type for a strided tensor whose last stride is 1. Values are fp32 in a kernel, whatever is stored.

    x[b, t, c]     one number
    x[b, t, c:]    the vector that starts there; lanes past the end of the row read as 0 and are not written
    scratch[i, j]  in a view of "vector" elements, one whole vector

Nothing else is checked: callers make sure of the shapes.
"""

import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
    type_callable,
)

from megatron_lite.kernels.simd.vectors import FLOATS, LANES, lanes_below, vector

_STORED = {
    "float32": ir.FloatType(),
    "float16": ir.HalfType(),
    "bfloat16": ir.IntType(16),
    "int32": ir.IntType(32),
    "vector": FLOATS,
}
_SEEN_AS = {"int32": types.int32, "vector": vector}


class ViewType(types.Type):
    def __init__(self, element: str, ndim: int) -> None:
        self.element, self.ndim = element, ndim
        super().__init__(f"view_{element}_{ndim}d")


@register_model(ViewType)
class _ViewModel(models.StructModel):
    def __init__(self, manager: Any, view: ViewType) -> None:
        per_axis = types.UniTuple(types.int64, view.ndim)
        super().__init__(manager, view, [("address", types.int64), ("shape", per_axis), ("strides", per_axis)])


make_attribute_wrapper(ViewType, "shape", "shape")


def _parts(index_type: Any) -> tuple[Any, ...]:
    return tuple(index_type) if isinstance(index_type, types.BaseTuple) else (index_type,)


def _item_type(view: Any, index: Any) -> Any:
    if not isinstance(view, ViewType) or len(_parts(index)) != view.ndim:
        return None
    return vector if isinstance(_parts(index)[-1], types.SliceType) else _SEEN_AS.get(view.element, types.float32)


type_callable(operator.getitem)(lambda context: _item_type)
type_callable(operator.setitem)(lambda context: lambda view, index, value: _item_type(view, index) and types.none)


def _locate(context: Any, builder: Any, signature: Any, arguments: Any) -> tuple[Any, Any]:
    """A pointer to the item and, if the index ends in a slice, how many elements its row has left."""
    view_type, index_type = signature.args[:2]
    view = cgutils.create_struct_proxy(view_type)(context, builder, arguments[0])
    values = cgutils.unpack_tuple(builder, arguments[1]) if isinstance(index_type, types.BaseTuple) else [arguments[1]]
    offset, remaining = ir.IntType(64)(0), None
    for axis, (value, kind) in enumerate(zip(values, _parts(index_type), strict=True)):
        if isinstance(kind, types.SliceType):
            position = context.make_helper(builder, kind, value).start
            remaining = builder.sub(builder.extract_value(view.shape, axis), position)
        else:
            position = context.cast(builder, value, kind, types.int64)
        if axis < view_type.ndim - 1:
            position = builder.mul(position, builder.extract_value(view.strides, axis))
        offset = builder.add(offset, position)
    return builder.gep(builder.inttoptr(view.address, _STORED[view_type.element].as_pointer()), [offset]), remaining


def _shaped_like(value: Any, scalar_type: Any) -> Any:
    return ir.VectorType(scalar_type, LANES) if isinstance(value.type, ir.VectorType) else scalar_type


def _widen(builder: Any, stored: Any, element: str) -> Any:
    floats, words = _shaped_like(stored, ir.FloatType()), _shaped_like(stored, ir.IntType(32))
    if element == "bfloat16":
        return builder.bitcast(builder.shl(builder.zext(stored, words), words(16)), floats)
    return builder.fpext(stored, floats) if element == "float16" else stored


def _narrow(builder: Any, value: Any, element: str) -> Any:
    stored, words = _shaped_like(value, _STORED[element]), _shaped_like(value, ir.IntType(32))
    if element == "bfloat16":  # round to nearest, ties to even
        bits = builder.bitcast(value, words)
        half = builder.add(builder.and_(builder.lshr(bits, words(16)), words(1)), words(0x7FFF))
        rounded = builder.trunc(builder.lshr(builder.add(bits, half), words(16)), stored)
        return builder.select(builder.fcmp_unordered("uno", value, value), stored(0x7FC0), rounded)
    return builder.fptrunc(value, stored) if element == "float16" else value


def _masked(builder: Any, action: str, pointer: Any, remaining: Any, value: Any) -> Any:
    """Load or store the lanes that lie within the row. A load fills the others from `value`."""
    where = [pointer, ir.IntType(32)(1), lanes_below(builder, remaining)]
    operands, result = ([*where, value], value.type) if action == "load" else ([value, *where], ir.VoidType())
    name = f"llvm.masked.{action}.v{LANES}{value.type.element.intrinsic_name}.p0"
    function_type = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), operands)


def _whole_or_partial(builder: Any, remaining: Any) -> Any:
    return builder.if_else(builder.icmp_signed(">=", remaining, remaining.type(LANES)), likely=True)


@lower_builtin(operator.getitem, ViewType, types.Any)
def _load(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    element = signature.args[0].element
    pointer, remaining = _locate(context, builder, signature, arguments)
    if remaining is None:
        return _widen(builder, builder.load(pointer, align=1), element)
    stored = ir.VectorType(_STORED[element], LANES)
    pointer, result = builder.bitcast(pointer, stored.as_pointer()), cgutils.alloca_once(builder, stored)
    with _whole_or_partial(builder, remaining) as (whole, partial):
        with whole:
            builder.store(builder.load(pointer, align=1), result)
        with partial:
            builder.store(_masked(builder, "load", pointer, remaining, stored(None)), result)
    return _widen(builder, builder.load(result), element)


@lower_builtin(operator.setitem, ViewType, types.Any, types.Any)
def _store(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    pointer, remaining = _locate(context, builder, signature, arguments)
    value = context.cast(builder, arguments[2], signature.args[2], _item_type(*signature.args[:2]))
    value = _narrow(builder, value, signature.args[0].element)
    pointer = builder.bitcast(pointer, value.type.as_pointer())
    if remaining is None:
        builder.store(value, pointer, align=1)
        return context.get_dummy_value()
    with _whole_or_partial(builder, remaining) as (whole, partial):
        with whole:
            builder.store(value, pointer, align=1)
        with partial:
            _masked(builder, "store", pointer, remaining, value)
    return context.get_dummy_value()


@intrinsic
def prefetch(typing: Any, view: Any, index: Any) -> Any:
    """Start to bring an item into the level-2 cache. An index outside the view is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        pointer = builder.bitcast(_locate(context, builder, signature, arguments)[0], cgutils.voidptr_t)
        operands = [pointer, *(ir.IntType(32)(option) for option in (0, 2, 1))]  # read, level 2, data
        function_type = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0"), operands)
        return context.get_dummy_value()

    return types.none(view, index), emit


def _regrouped(view: ViewType, element: str, instruction: str) -> Any:
    """An intrinsic that sees the same memory as other elements, scaling the counts by LANES with `instruction`."""
    result = ViewType(element, view.ndim)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def scaled(counts: Any, axis: int) -> Any:
            count = getattr(builder, instruction)(builder.extract_value(counts, axis), ir.IntType(64)(LANES))
            return builder.insert_value(counts, count, axis)

        fields = cgutils.create_struct_proxy(result)(context, builder, arguments[0])
        fields.shape = scaled(fields.shape, view.ndim - 1)
        for axis in range(view.ndim - 1):
            fields.strides = scaled(fields.strides, axis)
        return fields._getvalue()

    return result(view), emit


@intrinsic
def as_vectors(typing: Any, view: Any) -> Any:
    """An fp32 view whose rows are whole vectors, as a view of vectors: reading those takes no check."""
    return _regrouped(view, "vector", "sdiv") if view.element == "float32" else None


@intrinsic
def as_floats(typing: Any, view: Any) -> Any:
    return _regrouped(view, "float32", "mul") if view.element == "vector" else None
