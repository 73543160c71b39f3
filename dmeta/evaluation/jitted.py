"""Wrap a user's `@numba.njit` objective in a batch kernel."""

from typing import Any

import numba
import numpy as np
from numba import literal_unroll, types
from numba.core.errors import TypingError
from numba.extending import overload

from dmeta.errors import InputError
from dmeta.evaluation.base import OutputSpec, make_output_error
from dmeta.evaluation.compiled import CompiledEvaluator, get_kernel_signature
from dmeta.jit import copy, kernel, specialise
from dmeta.spaces import Space


def build_jitted_evaluator(
    function: Any, space: Space, spec: OutputSpec, ranks_errors_last: bool
) -> CompiledEvaluator:
    """Compile `function`. It is passed by address, so no cached kernel can contain a stale version of it."""
    has_own_threads = bool(function.targetoptions.get("parallel"))
    if function.py_func.__defaults__:  # a call by address cannot supply default arguments
        function = _bind_defaults(function)
    prototype: np.ndarray = np.empty(0, space.value_dtype)
    solution_type = numba.typeof(prototype)
    signature = _compile_objective(function, solution_type, spec.return_count)
    options = (prototype, ranks_errors_last, np.array(spec.signs, float), spec.residual_count > 0)
    data_type = types.Tuple((*map(numba.typeof, options), types.FunctionType(signature)))
    batch_kernel = specialise(_evaluate_each_row, get_kernel_signature(data_type, space))
    return CompiledEvaluator(
        batch_kernel,
        (*options, function),
        data_type,
        space,
        spec.output_count,
        allows_threads=not has_own_threads,
    )


def _bind_defaults(function: Any) -> Any:
    return numba.njit(lambda x: function(x))


def _compile_objective(function: Any, solution_type: Any, output_count: int) -> Any:
    """Return the signature of `function` for one solution. Raise InputError if its types are wrong."""
    try:
        signature = numba.typeof(function).get_call_type(function.typingctx, (solution_type,), {})
    except (TypingError, TypeError) as error:
        raise InputError(f"numba cannot compile the objective for one {solution_type}:\n{error}") from None
    if signature is None:
        raise InputError(f"The objective's numba signature must accept one {solution_type}.")
    return_type = signature.return_type
    parts = return_type if isinstance(return_type, types.BaseTuple) else [return_type]
    counts = [*map(_count_numbers, parts)]
    if -1 in counts or (None not in counts and sum(filter(None, counts)) != output_count):
        raise make_output_error(output_count, return_type)
    return signature


def _count_numbers(part_type: Any) -> int | None:
    """Return how many numbers a value of this type holds: None for a vector, and -1 for an invalid type."""
    if isinstance(part_type, types.Array | types.List):
        return None if getattr(part_type, "ndim", 1) == 1 else -1
    items = part_type if isinstance(part_type, types.BaseTuple) else [part_type]
    number_type = types.Integer | types.Float | types.Boolean
    return len(items) if all(isinstance(item, number_type) for item in items) else -1


def _store_numbers(value: Any, row: np.ndarray, column: Any) -> int:
    """Write `value` to `row` from `column` on, as far as it fits. Return the column after it."""
    raise NotImplementedError("_store_numbers is only callable from kernels")


@overload(_store_numbers)
def _overload_store_numbers(value, row, column):  # type: ignore[no-untyped-def]
    def store_number(value, row, column):  # type: ignore[no-untyped-def]
        if column < len(row):
            row[column] = value
        return column + 1

    def store_tuple(value, row, column):  # type: ignore[no-untyped-def]
        for part in literal_unroll(value):
            column = _store_numbers(part, row, column)
        return column

    def store_vector(value, row, column):  # type: ignore[no-untyped-def]
        for i in range(min(len(value), len(row) - column)):
            row[column + i] = value[i]
        return column + len(value)

    if isinstance(value, types.BaseTuple):
        return store_tuple
    return store_number if isinstance(value, types.Number | types.Boolean) else store_vector


@kernel(allocates=True)
def _evaluate_each_row(data: Any, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int) -> None:
    prototype, ranks_errors_last, signs, has_residuals, function = data
    solution, first_column = np.empty(x.shape[1], prototype.dtype), np.int64(has_residuals)
    for row in range(start, stop):
        copy(x[row], solution)
        outputs = out[row]
        if ranks_errors_last:
            try:
                count = _store_numbers(function(solution), outputs, first_column)
            except Exception:
                count = -1
        else:
            count = _store_numbers(function(solution), outputs, first_column)
        if count != len(outputs):
            if not ranks_errors_last:
                raise ValueError("it must return one number per objective and constraint, or per residual")
            outputs[0] = np.nan
        elif has_residuals:
            total = 0.0
            for column in range(1, len(outputs)):
                total += outputs[column] * outputs[column]
            outputs[0] = total
        for column in range(len(signs)):
            outputs[column] *= signs[column]
