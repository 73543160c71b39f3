"""The vectors of the simulator: eight 64-bit words. An array of them has a last axis of length 8."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dmeta.jit import kernel, simd

LANES = 8
WORD_BITS = 64

load = simd.define_load(LANES, types.int64, stride=LANES)
store = simd.define_store(LANES, types.int64, stride=LANES)
zeros = simd.define_zeros(LANES, types.int64)


@intrinsic
def sum_masked(typing: Any, weights: Any, row: Any, bits: Any) -> Any:
    """Return a vector whose lanes add up to the sum of the 64 `weights` in `row` that `bits` selects."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        # Comparing with masks is fast on every processor; a cast to 64 flags is fast only with AVX-512.
        copies = simd.emit_broadcast(builder, values[2], LANES)
        vector, index = copies.type, values[1].type
        data = context.make_array(weights)(context, builder, values[0]).data
        first = builder.mul(values[1], index(WORD_BITS // LANES))
        pointer = builder.gep(builder.bitcast(data, vector.as_pointer()), [first])
        result = vector(None)
        for part in range(WORD_BITS // LANES):
            masks = vector([1 << part * LANES + lane for lane in range(LANES)])
            is_set = builder.icmp_unsigned("!=", builder.and_(copies, masks), vector(None))
            terms = builder.load(builder.gep(pointer, [index(part)]), align=8)
            result = builder.add(result, builder.select(is_set, terms, vector(None)))
        return result

    return simd.Vector(types.int64, LANES)(weights, types.int64, types.uint64), lower


@intrinsic
def find_lowest_bit(typing: Any, word: Any) -> Any:
    """Return the index of the lowest set bit of a nonzero `word`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.trunc(builder.cttz(values[0], cgutils.true_bit), ir.IntType(32))

    return types.uint32(types.uint64), lower


@intrinsic
def load_byte(typing: Any, words: Any, index: Any) -> Any:
    """Return byte number `index` of a contiguous array."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        data = context.make_array(words)(context, builder, values[0]).data
        byte = builder.load(builder.gep(builder.bitcast(data, ir.IntType(8).as_pointer()), [values[1]]))
        return builder.zext(byte, values[1].type)

    return types.int64(words, types.int64), lower


@kernel(allocates=True)
def allocate_vectors(block_count: int, row_count: int) -> np.ndarray:
    """Return (block, row, lane) words aligned to cache lines. To save time, they are not initialised."""
    size = block_count * row_count * LANES
    words = np.empty(size + LANES, np.uint64)
    offset = LANES - np.int64(words.ctypes.data) // 8 % LANES
    return words[offset : offset + size].reshape(block_count, row_count, LANES)


def copy_aligned(array: np.ndarray) -> np.ndarray:
    """Return a copy of an array of 64-bit numbers that starts on a cache line."""
    copy = allocate_vectors.py_func(1, array.size // LANES).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy
