"""Evaluate an objective that requires the interpreter, also from inside a compiled loop."""

import array
import dataclasses
import logging
import signal
import time
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from dmeta.evaluation.base import (
    EvaluationLimits,
    OutputSpec,
    make_objective_error,
    validate_outputs,
    validate_row,
)
from dmeta.jit import kernel

NUMBER_TYPES = frozenset({float, int, np.float64, np.float32, np.int64})

log = logging.getLogger("dmeta")


@dataclasses.dataclass
class KeywordCall:
    """Passes each variable to `function` as a keyword argument, and `generator` if there is one."""

    function: Callable[..., Any]
    to_keywords: Callable[[np.ndarray], dict[str, Any]]

    def __call__(self, x: np.ndarray, generator: np.random.Generator | None = None) -> Any:
        return self.function(**self.to_keywords(x), **({} if generator is None else {"generator": generator}))


@dataclasses.dataclass
class PythonEvaluator:
    """Calls `function` for each row, or once for all rows if `is_batch`."""

    function: Callable[..., Any]
    value_dtype: type
    spec: OutputSpec
    is_batch: bool
    is_noisy: bool
    ranks_errors_last: bool
    _has_logged_failure: bool = False

    def evaluate_batch(
        self, x: np.ndarray, first_row: int, seed: int, limits: EvaluationLimits
    ) -> np.ndarray:
        x = x.astype(self.value_dtype, copy=False)
        function, is_noisy, width = self.function, self.is_noisy, self.spec.return_count
        target, deadline, read_clock = limits.target, limits.deadline, time.perf_counter
        has_target, has_residuals = target > -np.inf, self.spec.residual_count > 0
        sign = self.spec.signs[0] if self.spec.signs else 1.0
        values = array.array("d")
        try:
            if self.is_batch:
                return self.spec.convert_returns(self._call_batch_function(x, first_row, seed, limits))
            for row in x.copy():  # the function may keep or modify its argument
                try:
                    if is_noisy:
                        value = function(row, np.random.default_rng([seed, first_row + len(values) // width]))
                    else:
                        value = function(row)
                except (Exception, SystemExit) as error:
                    _raise_if_interrupted(error, limits)
                    self._handle_failure(error, x[len(values) // width])
                    value = np.nan
                if type(value) in NUMBER_TYPES and width == 1:
                    values.append(value)
                elif (
                    type(value) is tuple and len(value) == width and NUMBER_TYPES.issuperset(map(type, value))
                ):
                    values.extend(value)
                elif isinstance(value, float) and not np.isfinite(value):
                    values.extend([value] * width)
                else:
                    values.frombytes(validate_row(value, width).astype(float).tobytes())
                if read_clock() > deadline or (
                    has_target
                    and (has_residuals or sign * values[-width] <= target)
                    and self.spec.is_at_target(values[-width:], target)
                ):
                    break
        except BaseException as error:
            error.completed_outputs = self._convert_values(values)  # type: ignore[attr-defined]
            raise
        return self._convert_values(values)

    def _convert_values(self, values: Any) -> np.ndarray:
        return self.spec.convert_returns(np.array(values, float).reshape(-1, self.spec.return_count))

    def _call_batch_function(
        self, x: np.ndarray, first_row: int, seed: int, limits: EvaluationLimits
    ) -> np.ndarray:
        generators = [np.random.default_rng([seed, first_row])] if self.is_noisy else []
        try:
            values = self.function(x.copy(), *generators)
        except (Exception, SystemExit) as error:
            _raise_if_interrupted(error, limits)
            values = [np.full((1, self.spec.return_count), np.nan)]
            if len(x) > 1:  # retry each row, to find those that fail
                values = [
                    self._call_batch_function(x[[i]], first_row + i, seed, limits) for i in range(len(x))
                ]
            self._handle_failure(error, x if len(x) > 1 else x[0])
            return np.concatenate(values)
        return validate_outputs(values, len(x), self.spec.return_count)

    def _handle_failure(self, error: BaseException, x: np.ndarray) -> None:
        """Raise ObjectiveError or, with on_error="rank_last", log the first failure."""
        if not self.ranks_errors_last:
            raise make_objective_error(error, x) from error
        if not self._has_logged_failure:
            self._has_logged_failure = True
            log.warning("%s\nIt ranks last. Later failures are only counted.", make_objective_error(error, x))


def _raise_if_interrupted(error: BaseException, limits: EvaluationLimits) -> None:
    """Raise if a signal caused `error`, which is then not a failure of the objective."""
    if limits.is_interrupted():
        raise KeyboardInterrupt from None
    if isinstance(error, SystemExit):
        handlers = {getattr(signal.getsignal(number), "__code__", None) for number in signal.valid_signals()}
        if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
            raise error


@intrinsic
def _call_object(typing_context: Any, address: Any, start: Any, stop: Any, seed: Any) -> Any:
    """Acquire the GIL and call the Python object at `address`. Its exception propagates through kernels."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        python = context.get_python_api(builder)
        gil = python.gil_ensure()
        numbers = [python.long_from_ulonglong(number) for number in arguments[1:]]
        returned = python.call_function_objargs(builder.inttoptr(arguments[0], python.pyobj), numbers)
        for reference in (*numbers, returned):
            python.decref(reference)
        python.gil_release(gil)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, returned)):
            context.call_conv.return_exc(builder)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, types.int64, types.uint64), generate


@kernel
def call_python(address: int, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int) -> None:
    """A batch kernel that calls the object whose `id` is `address`, which has its own views of the batch."""
    _call_object(address, start, stop, seed)
