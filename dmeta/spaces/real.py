"""Spaces of real and integer variables."""

import functools
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from dmeta.errors import InputError
from dmeta.spaces.base import Coding, Space

# A wider start box counts as infinite: differences of its points would overflow.
MAX_START_BOUND = 1e300


class Real(Space):
    """Variables between `lower` and `upper`, bounds included.

    `start=(low, high)` is a narrower box for the initial population and step sizes; with it, bounds may be
    infinite. `log` searches variables on a log scale and `integer` restricts them to integers: each is one
    flag for all variables or one for each. A scalar bound applies to all variables.

    Algorithms use `search_lower`, `search_upper`, `start_lower` and `start_upper`, in search coordinates.

    >>> Real([1e-6, 1], [1, 10], names=["rate", "copies"], log=[True, False], integer=[False, True]).size
    2
    """

    dtype = np.float64
    value_dtype: ClassVar[type] = np.float64
    start: tuple[np.ndarray, np.ndarray]

    def __init__(
        self,
        lower: ArrayLike,
        upper: ArrayLike,
        names: Sequence[str] | None = None,
        *,
        start: tuple[ArrayLike, ArrayLike] | None = None,
        log: ArrayLike = False,
        integer: ArrayLike = False,
    ) -> None:
        if start is not None and (not hasattr(start, "__len__") or len(start) != 2):
            raise InputError(f"start must be a pair, start=(low, high), not {start!r}.")
        arguments = (lower, upper, *((lower, upper) if start is None else start), log, integer)
        try:
            columns = np.broadcast_arrays(
                *(np.asarray(column, float) for column in arguments),
                np.zeros(1 if names is None else len(names)),
            )
        except TypeError, ValueError:
            raise InputError("Bounds, names and flags need one entry per variable, or one for all.") from None
        if columns[0].ndim != 1 or not columns[0].size:
            raise InputError(f"Bounds must be a flat list with an entry per variable, not {np.shape(lower)}.")
        super().__init__(columns[0].size, names)
        self.lower, self.upper, low, high = (column.copy() for column in columns[:4])
        if not np.isin(columns[4:6], (0, 1)).all():
            raise InputError("log and integer are True or False, for all variables or for each.")
        self.log, self.integer = (column != 0 for column in columns[4:6])
        self._validate_bounds(low, high)
        self.start = (low, high)
        margin = 0.5 * self.integer  # makes the bounds as likely as the other integers
        self.search_lower, self.start_lower = (
            self._apply_log(self.lower - margin),
            self._apply_log(low - margin),
        )
        self.search_upper, self.start_upper = (
            self._apply_log(self.upper + margin),
            self._apply_log(high + margin),
        )
        if self.log.any() or self.integer.any():
            self.coding = Coding(self.log, self.integer, self.lower, self.upper)

    def _validate_bounds(self, low: np.ndarray, high: np.ndarray) -> None:
        counts = Counter(self.names)
        is_fractional = (self.lower != np.floor(self.lower)) | (self.upper != np.floor(self.upper))
        is_too_large = np.maximum(-low, high) >= 2**52  # float64 then cannot represent halves
        checks = {
            "is named twice": np.array([counts[name] > 1 for name in self.names]),
            "needs lower <= upper": ~(self.lower <= self.upper),
            "has an infinite bound, so it needs a finite start=(low, high)": ~(
                np.maximum(-low, high) < MAX_START_BOUND
            ),
            "has a start box outside its bounds": ~(
                (self.lower <= low) & (low <= high) & (high <= self.upper)
            ),
            "is on a log scale, so its lower bound must be positive": self.log & (self.lower <= 0),
            "is an integer, so its bounds must be integers, and below 2**52": self.integer
            & (is_fractional | is_too_large),
        }
        for message, mask in checks.items():
            if mask.any():
                raise InputError(f"Variable {self.names[mask.argmax()]!r} {message}.")

    def _apply_log(self, values: np.ndarray) -> np.ndarray:
        return np.log(values, out=values.copy(), where=self.log)

    def validate_rows(self, x: ArrayLike) -> np.ndarray:
        rows = super().validate_rows(x)
        if self.integer.any():
            for row, j in np.argwhere(self.integer & (rows != np.floor(rows)))[:1]:
                raise InputError(
                    f"Solution {row} has {self.names[j]} = {rows[row, j]:g}, which is not an integer."
                )
        return rows

    def contains(self, x: np.ndarray) -> bool:
        return bool(((self.search_lower <= x) & (x <= self.search_upper)).all())

    def sample_solution(self, generator: np.random.Generator) -> np.ndarray:
        return self.decode(generator.uniform(self.start_lower, self.start_upper)[np.newaxis])[0]

    def encode(self, x: ArrayLike) -> np.ndarray:
        rows = self.validate_rows(x)
        for row, j in np.argwhere(~((self.lower <= rows) & (rows <= self.upper) & np.isfinite(rows)))[:1]:
            bounds = f"[{self.lower[j]:g}, {self.upper[j]:g}]"
            raise InputError(f"Solution {row} has {self.names[j]} = {rows[row, j]:g}, outside {bounds}.")
        return self._apply_log(rows)

    def count_points(self) -> float:
        with np.errstate(over="ignore"):
            widths = self.upper - self.lower
        if np.isinf(widths).any() or (widths[~self.integer] > 0).any():
            return math.inf
        return math.prod(int(width) + 1 for width in widths)

    def to_named_columns(self, x: ArrayLike) -> dict[str, np.ndarray]:
        columns = super().to_named_columns(x)
        return columns | {name: columns[name].astype(np.int64) for name in self._integer_names}

    def to_named_values(self, x: ArrayLike) -> dict[str, Any]:
        values = super().to_named_values(x)
        return values | {name: int(values[name]) for name in self._integer_names}

    @functools.cached_property
    def _integer_names(self) -> list[str]:
        return list(itertools.compress(self.names, self.integer))

    def describe(self) -> dict[str, Any]:
        columns = ("lower", "upper", "log", "integer")
        return super().describe() | {name: getattr(self, name).tolist() for name in columns}

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        return "Real", self.describe() | {"start": self.start}


class Integer(Real):
    """Integers from `lower` to `upper`, which are int64 in objectives and results.

    To mix them with real variables, use `Real(integer=...)`.
    """

    value_dtype = np.int64

    def __init__(self, lower: ArrayLike, upper: ArrayLike, names: Sequence[str] | None = None) -> None:
        super().__init__(lower, upper, names, integer=True)

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        return "Integer", {"lower": self.lower, "upper": self.upper, "names": self.names}
