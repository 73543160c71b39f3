"""Spaces of permutations."""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dmeta.errors import InputError, require_count
from dmeta.spaces.base import Space


class Permutation(Space):
    """The orderings of the items 0 to `n` - 1. Variable i is the item at position i.

    `heuristic[a, b]` is an optional estimate of how desirable it is that item b directly follows item a, such
    as 1 / distance. It is at least 0 and may be infinite, and its diagonal is ignored. `cyclic` declares that
    the first item follows the last, as in a tour. Both only guide `AntColony`.

    >>> Permutation(4).point_count
    24
    """

    dtype = np.int64
    value_dtype = np.int64

    def __init__(
        self,
        n: int,
        names: Sequence[str] | None = None,
        *,
        heuristic: ArrayLike | None = None,
        cyclic: bool = False,
    ) -> None:
        super().__init__(require_count("The number of items", n), names)
        self.heuristic = None if heuristic is None else self._validate_heuristic(heuristic)
        self.cyclic = bool(cyclic)

    def _validate_heuristic(self, heuristic: ArrayLike) -> np.ndarray:
        try:
            matrix = np.array(heuristic, float)
        except (TypeError, ValueError) as error:
            raise InputError(f"heuristic must be a matrix of numbers: {error}") from None
        if matrix.shape != (self.size, self.size):
            raise InputError(f"heuristic must have shape ({self.size}, {self.size}), not {matrix.shape}.")
        np.fill_diagonal(matrix, 0.0)
        for a, b in np.argwhere(~(matrix >= 0))[:1]:
            raise InputError(f"heuristic must be at least 0, but heuristic[{a}, {b}] is {matrix[a, b]:g}.")
        return matrix

    def validate_rows(self, x: ArrayLike) -> np.ndarray:
        rows = super().validate_rows(x)
        for row in np.flatnonzero(~self._find_permutations(rows))[:1]:
            missing = np.setdiff1d(np.arange(self.size), rows[row])[0]
            raise InputError(
                f"Solution {row} is not a permutation of 0 to {self.size - 1}: item {missing} is missing."
            )
        return rows.astype(self.dtype)

    def _find_permutations(self, rows: np.ndarray) -> np.ndarray:
        return (np.sort(rows, axis=1) == np.arange(self.size)).all(axis=1)

    def contains(self, x: np.ndarray) -> bool:
        return bool(self._find_permutations(x).all())

    def sample_solution(self, generator: np.random.Generator) -> np.ndarray:
        return generator.permutation(self.size)

    def count_points(self) -> int:
        return math.factorial(self.size)

    def describe(self) -> dict[str, Any]:
        digest = None if self.heuristic is None else hashlib.sha256(self.heuristic.tobytes()).hexdigest()
        return super().describe() | {"kind": "permutation", "heuristic": digest, "cyclic": self.cyclic}

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        options = {"heuristic": self.heuristic, "cyclic": self.cyclic}
        return "Permutation", {"n": self.size, "names": self.names, **options}
