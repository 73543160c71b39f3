"""Spaces of bits."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from dmeta.errors import InputError, require_count
from dmeta.spaces.base import SOLUTION_DIMENSIONS, Space


class Binary(Space):
    """`n` variables that are 0 or 1.

    >>> Binary(2, names=["left", "right"]).names
    ('left', 'right')
    """

    dtype = np.uint8
    value_dtype = np.int64

    def __init__(self, n: int, names: Sequence[str] | None = None) -> None:
        super().__init__(require_count("The number of variables", n), names)

    def validate_rows(self, x: ArrayLike) -> np.ndarray:
        rows = super().validate_rows(x)
        if ((rows != 0) & (rows != 1)).any():
            raise InputError("A solution of a binary space holds only 0 and 1.")
        return rows.astype(np.uint8)

    def contains(self, x: np.ndarray) -> bool:
        return bool((x <= 1).all())

    def sample_solution(self, generator: np.random.Generator) -> np.ndarray:
        return generator.integers(0, 2, self.size)

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        return "Binary", {"n": self.size, "names": self.names}

    def count_points(self) -> int:
        return 2**self.size

    def build_result_variables(self, x: np.ndarray) -> dict[str, Any]:
        return {"x": (SOLUTION_DIMENSIONS, x.astype(np.int8))}  # signed, so that subtraction cannot wrap
