"""Evaluated solutions, and the order in which dmeta ranks them."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from dmeta.jit import copy, kernel


class Solutions(NamedTuple):
    """Rows of `x` (solution, variable) with `f` (solution, objective) and `violation` (solution).

    A violation of 0 is feasible. A failed evaluation has infinite `f` and `violation`.
    """

    x: np.ndarray
    f: np.ndarray
    violation: np.ndarray

    @staticmethod
    def blank(count: int, problem: Any) -> Solutions:
        """Allocate `count` solutions of `problem`. Until written they rank last."""
        x = np.zeros((count, problem.space.size), problem.space.dtype)
        return Solutions(x, np.full((count, problem.objectives), np.inf), np.full(count, np.inf))

    @staticmethod
    def join(parts: Iterable[Solutions]) -> Solutions:
        """Concatenate several sets of solutions."""
        return Solutions(*map(np.concatenate, zip(*parts)))

    def take(self, rows: Any) -> Solutions:
        """Copy the rows given by indices or a mask."""
        return Solutions(self.x[rows], self.f[rows], self.violation[rows])

    def ranked(self) -> Solutions:
        """Drop failed and duplicate rows, and sort the rest by violation, then by objectives."""
        order = np.lexsort((*self.f.T[::-1], self.violation))
        first_rows: dict[bytes, int] = {}
        for row in order[self.violation[order] < np.inf].tolist():
            first_rows.setdefault(self.x[row].tobytes(), row)
        return self.take(list(first_rows.values()))

    def non_dominated(self) -> Solutions:
        """Keep, in ranked order, the rows of minimum violation that no other such row dominates."""
        ranked = self.ranked()
        if not len(ranked.x):
            return ranked
        import moocore

        candidates = ranked.take(ranked.violation == ranked.violation[0])
        return candidates.take(moocore.is_nondominated(candidates.f, keep_weakly=True))


@kernel
def is_better(a: Solutions, i: int, b: Solutions, j: int) -> bool:
    """Return whether row i of `a` is strictly better than row j of `b`, for a single objective."""
    if a.violation[i] != b.violation[j]:
        return a.violation[i] < b.violation[j]
    return a.f[i, 0] < b.f[j, 0]


@kernel
def find_best_row(solutions: Solutions) -> int:
    """Return the index of the first best row, for a single objective."""
    best = 0
    for row in range(1, len(solutions.x)):
        if is_better(solutions, row, solutions, best):
            best = row
    return best


@kernel
def copy_row(source: Solutions, i: int, target: Solutions, j: int) -> None:
    """Copy row i of `source` to row j of `target`."""
    copy(source.x[i], target.x[j])
    copy(source.f[i], target.f[j])
    target.violation[j] = source.violation[i]
