"""Evaluate an objective in a child process, so that it can be timed out and can crash."""

import contextlib
import dataclasses
import logging
import math
import numbers
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator

import cloudpickle
import numpy as np

from dmeta.errors import InputError, ObjectiveError
from dmeta.evaluation.base import EvaluationLimits, format_solution
from dmeta.evaluation.child_process import ChildProcess, RequestCancelled, RunnerExited
from dmeta.evaluation.python import PythonEvaluator

# Without a timeout, fast rows are sent in chunks of about this duration, which hides the round trip.
CHUNK_SECONDS = 0.002
# A job's time limit signals its processes one by one, so the parent's SIGTERM may follow the child's.
SIGNAL_DELAY_SECONDS = 0.5
IDLE_SECONDS = 2.0
SUPPORTS_CHILD_PROCESSES = hasattr(os, "fork")

log = logging.getLogger("dmeta")


def validate_timeout(timeout: float | None) -> float | None:
    if timeout is None:
        return None
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise InputError(f"timeout must be a positive number of seconds or None, not {timeout!r}.")
    if not SUPPORTS_CHILD_PROCESSES:
        raise InputError("timeout requires Linux or macOS. On Windows, use WSL.")
    return float(timeout)


class ProcessEvaluator:
    """Runs `evaluator` in reusable child processes, one for each concurrent caller.

    A call of the objective that exceeds `timeout` seconds, or ends its process, is a failure of its solution.
    """

    def __init__(self, evaluator: PythonEvaluator, timeout: float | None) -> None:
        self._evaluator, self._timeout = evaluator, timeout or math.inf
        self._serialized_evaluator, self._process_state = b"", tuple[object, ...]()
        self._idle_children: list[ChildProcess] = []
        self._lock = threading.Lock()
        self._chunk_size = 1
        self._has_logged_failure = False
        self._close_timer: threading.Timer | None = None
        #: Whether `close` leaves the children to a run that follows at once.
        self.delays_close = False

    def _refresh_objective(self) -> None:
        """End the children if the objective's data, the environment or the directory has changed."""
        try:
            serialized = cloudpickle.dumps(dataclasses.replace(self._evaluator, ranks_errors_last=False))
        except Exception as error:
            raise InputError(
                f"With timeout=, the objective is sent to a child process, but it cannot be pickled: {error}"
            ) from error
        state = (os.getcwd(), dict(os.environ), list(sys.path))  # noqa: PTH109
        if (serialized, state) != (self._serialized_evaluator, self._process_state):
            self._serialized_evaluator, self._process_state = serialized, state
            self._close_children()

    def start_child(self, should_cancel: Callable[[], bool]) -> None:
        """Load the current objective in a child, so that the first evaluation starts at once."""
        self._refresh_objective()
        with contextlib.suppress(RequestCancelled), self._acquire_child(should_cancel):
            pass

    def close(self) -> None:
        """End the idle children. A later evaluation starts another."""
        if self.delays_close:
            self._schedule_close()
        else:
            self._close_children()

    def evaluate_outside_run(
        self, x: np.ndarray, first_row: int, seed: int, limits: EvaluationLimits
    ) -> np.ndarray:
        """Like `evaluate_batch`, with the current objective, and in a child that ends when it stays idle."""
        self._refresh_objective()
        try:
            return self.evaluate_batch(x, first_row, seed, limits)
        finally:
            self._schedule_close()

    def _schedule_close(self) -> None:
        timer = threading.Timer(IDLE_SECONDS, self._close_children)
        timer.daemon = True
        with self._lock:
            if self._close_timer is not None:
                self._close_timer.cancel()
            self._close_timer = timer
        timer.start()

    def _close_children(self) -> None:
        with self._lock:
            children, self._idle_children = self._idle_children, []
        for child in children:
            child.close()

    @contextlib.contextmanager
    def _acquire_child(self, should_cancel: Callable[[], bool]) -> Iterator[ChildProcess]:
        if not self._serialized_evaluator:
            self._refresh_objective()
        with self._lock:
            if self._close_timer is not None:
                self._close_timer.cancel()
            child = self._idle_children.pop() if self._idle_children else None
        if child is None or not child.is_usable:
            child = ChildProcess(self._serialized_evaluator)
        try:
            child.start_runner(should_cancel)
            yield child
        finally:
            with self._lock:
                self._idle_children.append(child)

    def evaluate_batch(
        self, x: np.ndarray, first_row: int, seed: int, limits: EvaluationLimits
    ) -> np.ndarray:
        is_batch, ranks_errors_last = self._evaluator.is_batch, self._evaluator.ranks_errors_last
        outputs = np.full((len(x), self._evaluator.spec.output_count), np.nan)
        row = retry_end = 0  # rows before `retry_end` are sent singly, to find the one that failed
        try:
            while row < len(x):
                rows = x[row : row + (1 if row < retry_end else len(x) if is_batch else self._chunk_size)]
                values, error = self._evaluate_rows(rows, first_row + row, seed, limits)
                outputs[row : row + len(values)] = values
                row += len(values)
                if error is not None:
                    if not isinstance(error, ObjectiveError):
                        raise error
                    is_located = error.status == "failed" and not (is_batch and ranks_errors_last)
                    if len(rows) > 1 and not is_located:
                        retry_end = row + len(rows)
                        continue
                    self._handle_failure(error)
                    limits.report_failure(row, error.status)
                    row += 1
                if not is_batch and self._should_return(outputs[row - 1], limits):
                    break
        except RequestCancelled:
            if limits.is_interrupted():
                raise _attach_outputs(KeyboardInterrupt(), outputs[:row]) from None
        except BaseException as error:
            _attach_outputs(error, outputs[:row])
            raise
        return outputs[:row]

    def _evaluate_rows(
        self, x: np.ndarray, first_row: int, seed: int, limits: EvaluationLimits
    ) -> tuple[np.ndarray, BaseException | None]:
        """Send one request. Return the outputs of the leading rows, and the exception that followed them."""

        def should_cancel() -> bool:
            return limits.is_interrupted() or limits.is_cancelled()

        # Checking the target loads a kernel, which a timeout must not include.
        request = (x, first_row, seed, limits.target if len(x) > 1 else -math.inf, limits.deadline)
        with self._acquire_child(should_cancel) as child:
            start_time = time.perf_counter()
            try:
                reply = child.send_request(request, self._timeout, should_cancel)
            except TimeoutError:
                reply = self._make_error(f"did not return within timeout={self._timeout:g}s", x, "timeout")
            except RunnerExited as exited:
                time.sleep(SIGNAL_DELAY_SECONDS * exited.is_terminated)
                reply = self._make_error(f"ended its process with {exited}", x, "lost")
        if isinstance(reply, BaseException):
            if limits.is_interrupted():
                raise RequestCancelled
            empty = np.empty((0, self._evaluator.spec.output_count))
            return vars(reply).pop("completed_outputs", empty), reply
        if self._timeout == math.inf:
            size = int(CHUNK_SECONDS * len(reply) / (time.perf_counter() - start_time))
            self._chunk_size = min(max(size, 1), 2 * self._chunk_size)
        return reply, None

    def _make_error(self, cause: str, x: np.ndarray, status: str) -> ObjectiveError:
        solution = x[0].astype(self._evaluator.value_dtype)
        return ObjectiveError(f"The objective {cause}\nat x = {format_solution(solution)}", solution, status)

    def _handle_failure(self, error: ObjectiveError) -> None:
        """Raise `error` or, with on_error="rank_last", log the first failure."""
        if not self._evaluator.ranks_errors_last:
            raise error
        if not self._has_logged_failure:
            self._has_logged_failure = True
            log.warning("%s\nIt ranks last. Later failures are only counted.", str(error))

    def _should_return(self, outputs: np.ndarray, limits: EvaluationLimits) -> bool:
        is_at_target = outputs[0] <= limits.target and not self._evaluator.spec.compute_violation(outputs)
        return bool(is_at_target) or time.perf_counter() > limits.deadline


def _attach_outputs(error: BaseException, outputs: np.ndarray) -> BaseException:
    error.completed_outputs = outputs  # type: ignore[attr-defined]
    return error
