"""What a run reports about itself while it searches."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dmeta.errors import InputError
from dmeta.runtime.island import Island
from dmeta.solutions import Solutions

# While no evaluation completes, the callback is called this often.
IDLE_CALLBACK_SECONDS = 1.0


@dataclasses.dataclass(frozen=True)
class RunStatus:
    """The argument of the `callback` of `minimize`.

    `x` (solution, variable), `f` (solution, objective) and `violation` (solution) are the best solutions so
    far, as in a result: none until an evaluation has succeeded. `pending` counts the solutions that await
    evaluation. `utilisation` is the fraction of worker time in use since this call of `minimize` began.
    `stop_reason` is None, except in a last call once the run has stopped for another reason.
    """

    evaluations: int
    failures: int
    seconds: float
    x: np.ndarray
    f: np.ndarray
    violation: np.ndarray
    pending: int
    workers: int
    utilisation: float
    stop_reason: str | None


type Callback = Callable[[RunStatus], Any]


class UsageMeter:
    """Compares the time spent searching with the time that the workers were present."""

    def __init__(self, islands: Sequence[Island], elapsed: float) -> None:
        self._islands, self._elapsed = islands, elapsed
        self._earlier_seconds = self._sum_search_seconds()
        self._available_seconds = self._running_seconds = 0.0
        self._worker_count = 0

    def _sum_search_seconds(self) -> float:
        return sum(float(island.counters["search_seconds"]) for island in self._islands)

    def update(self, elapsed: float, worker_count: int, slot_count: int, running_seconds: float) -> None:
        """`running_seconds` is the total age of the unfinished tasks on `slot_count` slots."""
        self._available_seconds += (elapsed - self._elapsed) * slot_count
        self._elapsed, self._worker_count, self._running_seconds = elapsed, worker_count, running_seconds

    def describe(self) -> dict[str, Any]:
        busy_seconds = self._sum_search_seconds() - self._earlier_seconds + self._running_seconds
        return {
            "workers": self._worker_count,
            "utilisation": min(busy_seconds / self._available_seconds, 1.0)
            if self._available_seconds
            else 0.0,
            "pending": sum(row.outputs is None for island in self._islands for row in island.pending),
            "failures": sum(island.count_failures() for island in self._islands),
        }


class CallbackCaller:
    """Calls the user's callback after new evaluations, and otherwise every `IDLE_CALLBACK_SECONDS`."""

    def __init__(self, callback: Callback | None, islands: Sequence[Island], usage: UsageMeter) -> None:
        self._callback, self._islands, self._usage = callback, islands, usage
        self._evaluations, self._call_time = self._count_evaluations(), time.monotonic()

    def _count_evaluations(self) -> int:
        return sum(island.count_completed() for island in self._islands)

    def call_if_due(self, elapsed: float, stop_reason: str | None = None) -> bool:
        """Return whether the callback asks to stop."""
        if self._callback is None:
            return False
        evaluations, is_idle = (
            self._count_evaluations(),
            time.monotonic() - self._call_time < IDLE_CALLBACK_SECONDS,
        )
        if evaluations == self._evaluations and is_idle and stop_reason is None:
            return False
        best = select_best_solutions(self._islands)
        x: np.ndarray = best.x.astype(self._islands[0].problem.space.value_dtype)
        status = RunStatus(
            evaluations, seconds=elapsed, x=x, f=best.f * self._islands[0].problem.signs,
            violation=best.violation, stop_reason=stop_reason, **self._usage.describe(),
        )  # fmt: skip
        should_stop = bool(self._callback(status))
        self._evaluations, self._call_time = evaluations, time.monotonic()
        return should_stop


def select_best_solutions(islands: Sequence[Island]) -> Solutions:
    problem = islands[0].problem
    solutions = Solutions.join(island.collect_solutions() for island in islands)
    # Points that round to the same integers are one solution.
    solutions = solutions._replace(x=problem.space.decode(solutions.x))
    return solutions.ranked() if problem.objectives == 1 else solutions.non_dominated()


def validate_callback(callback: Any) -> None:
    if callback is not None and not callable(callback):
        raise InputError(f"callback must be a function of one RunStatus, not {callback!r}.")
