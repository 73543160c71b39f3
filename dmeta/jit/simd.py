"""A SIMD type for kernels: `Vector(dtype, width)` is an LLVM vector, which compiles for any processor.

Operators act on each lane. A scalar operand is cast to the vector's dtype and broadcast, and (except for
`+`) a vector is broadcast over a tuple of vectors, as a NumPy row is over a matrix. Integers wrap around, and
floating-point products and sums may be fused. Loads and stores do not check bounds or wrap negative indices.
"""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from dmeta.jit import kernel

CACHE_LINE_BYTES = 64
_INT32 = ir.IntType(32)


class Vector(types.Type):
    """The numba type of `width` lanes of the numba scalar type `dtype`."""

    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Vector({dtype}, {width})")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        lane_type = manager.lookup(vector.dtype).get_value_type()
        super().__init__(manager, vector, ir.VectorType(lane_type, vector.width))


def emit_broadcast(builder: Any, scalar: Any, width: int) -> Any:
    """Emit a vector with the LLVM value `scalar` in each of `width` lanes."""
    vector = builder.insert_element(ir.VectorType(scalar.type, width)(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, width)(None))


def _emit_cast(context: Any, builder: Any, value: Any, value_type: Any, vector_type: Vector) -> Any:
    if isinstance(value_type, Vector):
        return value
    lane = context.cast(builder, value, value_type, vector_type.dtype)
    return emit_broadcast(builder, lane, vector_type.width)


def _emit_call(builder: Any, name: str, *operands: Any, result: Any = None, flags: Any = ()) -> Any:
    """Call the LLVM intrinsic `name`, whose last operand is a vector. `result` defaults to its type."""
    vector = operands[-1].type
    signature = ir.FunctionType(result or vector, [operand.type for operand in operands])
    full_name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    function = cgutils.get_or_insert_function(builder.module, signature, full_name)
    return builder.call(function, operands, fastmath=flags)


def _get_element_type(operand_type: Any) -> Any:
    return operand_type.dtype if isinstance(operand_type, types.UniTuple) else operand_type


def _define_operator(name: str, integer_instruction: str | None, float_instruction: str | None) -> None:
    """Define `operator.<name>` and its in-place form."""
    supports_tuples = name != "add"  # numba defines + on tuples as concatenation

    def infer_type(left: Any, right: Any) -> Any:
        elements = {_get_element_type(left), _get_element_type(right)}
        vectors = [element for element in elements if not isinstance(element, types.Number)]
        if len(vectors) != 1 or not isinstance(vectors[0], Vector):
            return None
        if not (float_instruction if vectors[0].dtype in types.real_domain else integer_instruction):
            return None
        tuples = {operand for operand in (left, right) if isinstance(operand, types.UniTuple)}
        if not tuples:
            return vectors[0]
        return tuples.pop() if len(tuples) == len(elements) == 1 and supports_tuples else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        result_type = signature.return_type
        vector_type = _get_element_type(result_type)

        def emit(left: Any, right: Any) -> Any:
            if vector_type.dtype in types.real_domain:
                return getattr(builder, str(float_instruction))(left, right, flags=("contract",))
            return getattr(builder, str(integer_instruction))(left, right)

        operands = list(zip(values, signature.args))
        if isinstance(result_type, Vector):
            return emit(*(_emit_cast(context, builder, *operand, vector_type) for operand in operands))
        left, right = (
            [value] * len(result_type) if value_type == vector_type else cgutils.unpack_tuple(builder, value)
            for value, value_type in operands
        )
        return context.make_tuple(builder, result_type, list(map(emit, left, right, strict=True)))

    for function in (getattr(operator, name), getattr(operator, "i" + name.rstrip("_"))):
        type_callable(function)(lambda context: infer_type)
        lower_builtin(function, Vector, Vector)(lower)
        for other in (types.Number, types.UniTuple):
            lower_builtin(function, Vector, other)(lower)
            lower_builtin(function, other, Vector)(lower)
        if supports_tuples:
            lower_builtin(function, types.UniTuple, types.UniTuple)(lower)


_define_operator("add", "add", "fadd")
_define_operator("sub", "sub", "fsub")
_define_operator("mul", "mul", "fmul")
_define_operator("truediv", None, "fdiv")
_define_operator("and_", "and_", None)
_define_operator("or_", "or_", None)
_define_operator("xor", "xor", None)

type_callable(operator.invert)(lambda context: lambda vector: vector if isinstance(vector, Vector) else None)
lower_builtin(operator.invert, Vector)(lambda context, builder, signature, values: builder.not_(values[0]))


def _define_unary(emit: Callable[[Any, Any], Any]) -> Any:
    """Return an intrinsic of one vector, for which `emit(builder, value)` emits a vector of the same type."""

    @intrinsic
    def apply_unary(typing: Any, vector: Any) -> Any:
        return vector(vector), lambda context, builder, signature, values: emit(builder, values[0])

    return apply_unary


def _emit_heaviside(builder: Any, value: Any) -> Any:
    zeros, ones = value.type(None), value.type([1.0] * value.type.count)
    return builder.select(builder.fcmp_ordered(">=", value, zeros), ones, zeros)


def _emit_nonzero(builder: Any, value: Any) -> Any:
    return builder.icmp_unsigned("!=", value, value.type(None))


zeros_like = _define_unary(lambda builder, value: value.type(None))
sqrt = _define_unary(lambda builder, value: _emit_call(builder, "sqrt", value))
absolute = _define_unary(lambda builder, value: _emit_call(builder, "fabs", value))
#: 1 in the lanes that are at least 0, and 0 in the others.
heaviside = _define_unary(_emit_heaviside)
#: The number of set bits in each lane.
count_bits = _define_unary(lambda builder, value: _emit_call(builder, "ctpop", value))
#: All bits set in the lanes that are not 0.
mask_nonzero = _define_unary(lambda builder, value: builder.sext(_emit_nonzero(builder, value), value.type))


def define_zeros(width: int, dtype: Any) -> Any:
    """Return the intrinsic `zeros()`, which gives a `Vector(dtype, width)` of zeros."""

    @intrinsic
    def zeros(typing: Any) -> Any:
        vector = Vector(dtype, width)
        return vector(), lambda context, builder, signature, values: context.get_value_type(vector)(None)

    return zeros


@intrinsic
def any_nonzero(typing: Any, vector: Any) -> Any:
    """Return whether any lane of an integer vector is not 0."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        flags = builder.bitcast(_emit_nonzero(builder, values[0]), ir.IntType(vector.width))
        return _emit_nonzero(builder, flags)

    return types.boolean(vector), lower


@intrinsic
def sum_lanes(typing: Any, vector: Any) -> Any:
    """Return the sum of the lanes, in the vector's dtype and in any order."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        lane = values[0].type.element
        if vector.dtype in types.real_domain:
            return _emit_call(builder, "vector.reduce.fadd", lane(0), *values, result=lane, flags=["reassoc"])
        return _emit_call(builder, "vector.reduce.add", *values, result=lane)

    return vector.dtype(vector), lower


@intrinsic
def rotate_left(typing: Any, vector: Any, bit_count: Any) -> Any:
    """Rotate the bits of each lane left by `bit_count`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counts = emit_broadcast(builder, values[1], vector.width)
        return _emit_call(builder, "fshl", values[0], values[0], counts)

    return vector(vector, vector.dtype), lower


@intrinsic
def clamp(typing: Any, vector: Any, limit: Any) -> Any:
    """Clamp each lane of a floating-point vector to [-limit, limit]."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        upper = emit_broadcast(builder, values[1], vector.width)
        capped = _emit_call(builder, "minnum", values[0], upper)
        return _emit_call(builder, "maxnum", capped, builder.fneg(upper))

    return vector(vector, vector.dtype), lower


@intrinsic
def multiply_add(typing: Any, factor: Any, vector: Any, addend: Any) -> Any:
    """Return `factor * vector + addend`, with this product fused, whichever others LLVM could choose."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_call(
            builder, "fmuladd", _emit_cast(context, builder, values[0], factor, vector), *values[1:]
        )

    return vector(factor, vector, vector), lower


@intrinsic
def keep_first_lanes(typing: Any, vector: Any, count: Any) -> Any:
    """Keep the first `count` lanes, and set the others to 0."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        counts = emit_broadcast(builder, values[1], vector.width)
        mask = builder.icmp_signed("<", counts.type(list(range(vector.width))), counts)
        return builder.select(mask, values[0], values[0].type(None))

    return vector(vector, types.int32), lower


def _define_shift(offset: int) -> Any:
    @intrinsic
    def shift_lanes(typing: Any, vector: Any, fill_value: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            width = vector.width
            sources = [lane - offset if 0 <= lane - offset < width else width for lane in range(width)]
            fill = emit_broadcast(builder, values[1], width)
            return builder.shuffle_vector(values[0], fill, ir.VectorType(_INT32, width)(sources))

        return vector(vector, vector.dtype), lower

    return shift_lanes


#: `shift_lanes_up(vector, fill_value)` moves lane i to i + 1, and `shift_lanes_down` moves it to i - 1.
shift_lanes_up, shift_lanes_down = _define_shift(1), _define_shift(-1)


@intrinsic
def to_float64(typing: Any, vector: Any) -> Any:
    """Convert a floating-point vector to double precision."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.fpext(values[0], context.get_value_type(signature.return_type))

    return Vector(types.float64, vector.width)(vector), lower


def _emit_address(context: Any, builder: Any, signature: Any, values: Any, stride: int = 1) -> Any:
    """Emit the address for the first two arguments: an array, and a tuple of indices or a flat index."""
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, values[0])
    if isinstance(index_type, types.BaseTuple):
        indices = [
            context.cast(builder, value, value_type, types.intp)
            for value, value_type in zip(cgutils.unpack_tuple(builder, values[1]), index_type)
        ]
        return cgutils.get_item_pointer(context, builder, array_type, array, indices)
    index = context.cast(builder, values[1], index_type, types.intp)
    return builder.gep(array.data, [builder.mul(index, index.type(stride))])


def _emit_load(context: Any, builder: Any, address: Any, vector: Vector) -> Any:
    pointer = builder.bitcast(address, context.get_value_type(vector).as_pointer())
    return builder.load(pointer, align=vector.dtype.bitwidth // 8)


def _emit_store(builder: Any, address: Any, value: Any, vector: Vector) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=vector.dtype.bitwidth // 8)


@intrinsic
def load_scalar(typing: Any, array: Any, index: Any) -> Any:
    """Return `array[index]` without the test for negative indices."""
    return array.dtype(array, index), lambda context, builder, *call: builder.load(
        _emit_address(context, builder, *call)
    )


def define_load(width: int, dtype: Any = None, stride: int = 1) -> Any:
    """Return the intrinsic `load(array, index)`, which reads `width` elements of a contiguous array.

    A tuple `index` selects `array[index]` as the first, and an integer selects `array.flat[index * stride]`.
    The elements are reinterpreted as `dtype`, by default that of the array.
    """

    @intrinsic
    def load(typing: Any, array: Any, index: Any) -> Any:
        vector = Vector(dtype or array.dtype, width)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return _emit_load(
                context, builder, _emit_address(context, builder, signature, values, stride), vector
            )

        return vector(array, index), lower

    return load


def define_store(width: int, dtype: Any = None, stride: int = 1) -> Any:
    """Return the intrinsic `store(array, index, value)`, the inverse of `load`. A scalar is broadcast."""

    @intrinsic
    def store(typing: Any, array: Any, index: Any, value: Any) -> Any:
        vector = Vector(dtype or array.dtype, width)

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            address = _emit_address(context, builder, signature, values, stride)
            _emit_store(builder, address, _emit_cast(context, builder, values[2], value, vector), vector)

        is_valid = value == vector or isinstance(value, types.Number)
        return (types.void(array, index, value), lower) if is_valid else None

    return store


def _emit_row_addresses(context: Any, builder: Any, signature: Any, values: Any, count: int) -> list[Any]:
    first = _emit_address(context, builder, signature, values)
    stride = context.cast(builder, values[2], signature.args[2], types.intp)
    return [builder.gep(first, [builder.mul(stride, stride.type(row))]) for row in range(count)]


def _lower_load_rows(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    rows = signature.return_type
    addresses = _emit_row_addresses(context, builder, signature, values, len(rows))
    vectors = [_emit_load(context, builder, address, rows.dtype) for address in addresses]
    return context.make_tuple(builder, rows, vectors)


@intrinsic(prefer_literal=True)
def load_rows(typing: Any, array: Any, index: Any, stride: Any, count: Any, width: Any) -> Any:
    """Read a tuple of `count` vectors, `stride` elements apart. `count` and `width` must be constants."""
    rows = types.UniTuple(Vector(array.dtype, width.literal_value), count.literal_value)
    return rows(array, index, stride, count, width), _lower_load_rows


@intrinsic
def load_rows_like(typing: Any, array: Any, index: Any, stride: Any, rows: Any) -> Any:
    """Call `load_rows` with the count and width of the tuple `rows`."""
    return rows(array, index, stride, rows), _lower_load_rows


@intrinsic
def store_rows(typing: Any, array: Any, index: Any, stride: Any, rows: Any) -> Any:
    """Write a tuple of vectors at the addresses that `load_rows` reads."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        addresses = _emit_row_addresses(context, builder, signature, values, len(rows))
        for address, value in zip(addresses, cgutils.unpack_tuple(builder, values[3])):
            _emit_store(builder, address, value, rows.dtype)

    return types.void(array, index, stride, rows), lower


@intrinsic
def prevent_unrolling(typing: Any) -> Any:
    """Stop LLVM from unrolling the enclosing loop. This emits no instruction."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.asm(ir.FunctionType(ir.VoidType(), []), "", "", [], side_effect=True)

    return types.void(), lower


@kernel(allocates=True)
def allocate_aligned(size: int, dtype: Any) -> np.ndarray:
    """Return `size` zeros that start on a cache line, because vectors that span two lines load slowly."""
    padded = np.empty(size + CACHE_LINE_BYTES, dtype)
    for i in range(len(padded)):
        padded[i] = 0
    offset = -np.int64(padded.ctypes.data) % CACHE_LINE_BYTES // padded.itemsize
    return padded[offset : offset + size]
