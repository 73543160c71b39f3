"""Kernels behave as `numba.njit` functions do, although callees get no machine code of their own."""

import cloudpickle
import numba
import numpy as np
import pytest

from dmeta.jit import function_type, kernel


@kernel
def validate_value(x):
    if x < 0:
        raise ValueError("negative")
    return x


@kernel
def print_value(x):
    print("value", x)


@kernel
def compute_factorial(n):
    return 1 if n < 2 else n * compute_factorial(n - 1)


@kernel
def get_item(items, index):
    return items[index]


def test_an_exception_passes_through_callers():
    caller = kernel(lambda x: validate_value(x) + 1)
    assert caller(1) == 2
    with pytest.raises(ValueError, match="negative"):
        caller(-1)


def test_a_callee_can_print(capsys):
    kernel(lambda x: print_value(x))(3)
    assert capsys.readouterr().out == "value 3\n"


def test_a_kernel_can_recurse():
    assert compute_factorial(5) == kernel(lambda n: compute_factorial(n))(5) == 120


def test_a_constant_argument_can_index_a_heterogeneous_tuple():
    assert kernel(lambda items: get_item(items, 1))((1, 2.5)) == 2.5


def test_a_plain_numba_function_can_call_a_kernel_by_name_or_by_address():
    assert numba.njit(lambda x: validate_value(x) * 2)(4) == 8
    apply = numba.njit((function_type(validate_value, numba.int64), numba.int64))(lambda f, x: f(x))
    assert numba.njit(lambda x: apply(validate_value, x))(4) == 4


def test_a_parallel_kernel_allocates_and_calls_others():
    @kernel(allocates=True, parallel=True)
    def compute_factorials(count):
        values = np.empty(count, np.int64)
        for i in numba.prange(count):
            values[i] = compute_factorial(np.int64(i))
        return values

    assert compute_factorials(5).tolist() == [1, 1, 2, 6, 24]


def test_fastmath_does_not_reach_a_strict_callee():
    @kernel
    def compute_rounding_error(a, b):
        return (a + b) - a - b

    assert kernel(lambda a, b: compute_rounding_error(a, b), fastmath=True)(1e16, 1.0) == -1.0


def test_a_kernel_survives_pickling():
    function = kernel(lambda x: validate_value(x) + 3)
    assert cloudpickle.loads(cloudpickle.dumps(function))(1) == 4


def test_a_loop_in_an_allocating_kernel_is_vectorised(tmp_path, monkeypatch):
    @kernel(allocates=True)
    def select_values(x, y):
        selected = np.empty(len(x))
        for i in range(len(x)):
            selected[i] = x[i] if x[i] > 0.5 else y[i]
        return selected

    monkeypatch.setattr("dmeta.jit.cache.CACHE_DIRECTORY", tmp_path)  # cached code has no IR
    assert select_values(np.array([0.0, 1.0]), np.full(2, 7.0)).tolist() == [7, 1]
    assert "vector.body" in select_values.inspect_llvm(select_values.signatures[0])
