"""The SIMD type against NumPy."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from dmeta.jit import simd

WIDTH = 8
load, store = simd.define_load(WIDTH), simd.define_store(WIDTH)
load_signed = simd.define_load(WIDTH, numba.int32, stride=WIDTH)
store_signed = simd.define_store(WIDTH, numba.int32, stride=WIDTH)
signed_zeros = simd.define_zeros(WIDTH, numba.int32)


@numba.njit
def apply_float_operations(x, count, out, doubles):
    a, b = load(x, (0, 0)), load(x, WIDTH)
    total = a
    total += b
    results = (
        total,
        2 - a,
        a * 0.1,
        a / (simd.absolute(b) + 1),
        simd.sqrt(simd.absolute(a)),
        simd.clamp(a, 3),
        simd.heaviside(a),
        simd.keep_first_lanes(a, count),
        simd.shift_lanes_up(a, 7),
        simd.shift_lanes_down(a, simd.load_scalar(x, (1, 2))),
        simd.zeros_like(a),
        simd.multiply_add(-2, a, b),
    )
    for row in range(len(results)):
        simd.prevent_unrolling()
        store(out, (row, 0), results[row])
    store(out, (len(results), 0), 1.5)
    store(doubles, 0, simd.to_float64(a) * 0.1)
    return simd.sum_lanes(simd.to_float64(a))


@given(arrays(np.float32, (2, WIDTH), elements=st.floats(-100, 100, width=32)), st.integers(-1, WIDTH + 1))
def test_float_operations_match_numpy(x, count):
    out, doubles = np.empty((13, WIDTH), np.float32), np.empty(WIDTH)
    total = apply_float_operations(x, count, out, doubles)
    a, b = x
    expected = [a + b, 2 - a, a * 0.1, a / (abs(b) + 1), np.sqrt(abs(a)), a.clip(-3, 3), a >= 0]
    expected += [
        a * (np.arange(WIDTH) < count),
        [7, *a[:-1]],
        [*a[1:], b[2]],
        0 * a,
        b - 2 * a,
        np.full(WIDTH, 1.5),
    ]
    np.testing.assert_array_equal(out, expected)
    np.testing.assert_array_equal(doubles, a.astype(float) * 0.1)
    assert total == pytest.approx(a.sum(dtype=float))


@numba.njit
def apply_integer_operations(x, out):
    rows = simd.load_rows(x, 0, WIDTH, 2, WIDTH)
    a, b = rows
    results = (a & ~b, a | b, a + b, a - b, a * 3323815723)
    simd.store_rows(out, 0, WIDTH, results)
    simd.store_rows(out, (5, 0), WIDTH, (simd.rotate_left(a, 6), simd.count_bits(a), simd.mask_nonzero(a)))
    simd.store_rows(out, (8, 0), 2 * WIDTH, rows ^ simd.load_rows_like(x, WIDTH, -WIDTH, rows))
    simd.store_rows(out, (9, 0), 2 * WIDTH, a & rows)
    store_signed(out, 12, signed_zeros() - load_signed(x, 1))
    return simd.any_nonzero(a), simd.sum_lanes(load_signed(x, 1))


@given(arrays(np.uint32, (2, WIDTH), fill=st.just(0)))
def test_integer_operations_match_numpy(x):
    out = np.empty((13, WIDTH), np.uint32)
    has_nonzero, total = apply_integer_operations(x, out)
    a, b = x
    expected = [a & ~b, a | b, a + b, a - b, a * 3323815723, a << 6 | a >> 26, np.bitwise_count(a)]
    expected += [(a != 0) * (2**32 - 1), a ^ b, a, a ^ b, a & b, -b]
    np.testing.assert_array_equal(out, expected)
    assert (has_nonzero, total) == (a.any(), b.view(np.int32).sum(dtype=np.int32))


def test_operands_of_different_precision_are_rejected():
    add = numba.njit(lambda x, y: simd.sum_lanes(load(x, 0) + load(y, 0)))
    with pytest.raises(numba.TypingError, match=r"Vector\(float32, 8\), Vector\(float64, 8\)"):
        add(np.zeros(WIDTH, np.float32), np.zeros(WIDTH))


def test_aligned_arrays_are_zero_and_start_on_a_cache_line():
    for size in range(1, 20):
        array = simd.allocate_aligned(size, np.dtype(np.uint32))
        assert (array.ctypes.data % 64, array.tolist()) == (0, [0] * size)
