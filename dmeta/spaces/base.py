"""The interface of a search space."""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from dmeta.errors import InputError
from dmeta.jit import kernel

SOLUTION_DIMENSIONS = ("solution", "variable")


class Coding(NamedTuple):
    """The mapping from search coordinates to a problem's values. For the identity, the arrays are empty."""

    log: np.ndarray
    integer: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


@kernel
def decode_rows(coding: Coding, x: np.ndarray, values: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        for j in range(len(coding.log)):
            value = math.exp(x[row, j]) if coding.log[j] else float(x[row, j])
            if coding.integer[j]:
                value = np.floor(value + 0.5)
            values[row, j] = min(max(value, coding.lower[j]), coding.upper[j])


class Space:
    """Variables with names. Algorithms hold them in search coordinates, as rows of type `dtype`."""

    dtype: ClassVar[type]
    # The type that objectives receive. Bits are int64, since arithmetic on uint8 overflows silently.
    value_dtype: ClassVar[type]
    coding = Coding(np.empty(0, bool), np.empty(0, bool), np.empty(0), np.empty(0))
    #: The box (low, high) of the initial population, if the space has real or integer variables.
    start: tuple[np.ndarray, np.ndarray] | None = None

    def __init__(self, size: int, names: Sequence[str] | None) -> None:
        if isinstance(names, str):
            raise InputError(f"names must be a list with one name per variable, such as [{names!r}].")
        self.size = size
        self.names = tuple(f"x{i}" for i in range(size)) if names is None else tuple(map(str, names))
        if len(self.names) != size:
            raise InputError(f"There are {size} variables but {len(self.names)} names.")

    def __len__(self) -> int:
        return self.size

    def __repr__(self) -> str:
        return f"<{type(self).__name__} space of {self.size} variables>"

    @functools.cached_property
    def point_count(self) -> float:
        """The number of distinct solutions: an exact integer, or infinity."""
        return self.count_points()

    @property
    def is_discrete(self) -> bool:
        """Whether the number of distinct solutions is finite."""
        return self.point_count < math.inf

    def count_points(self) -> float:
        """Compute `point_count`."""
        return math.inf

    def validate_rows(self, x: Any) -> np.ndarray:
        """Validate one solution or several, and return them as a matrix of type `dtype`.

        A dict or a table that names all the variables may have them in any order.
        """
        try:
            if hasattr(x, "keys") and sorted(set(map(str, x.keys()))) == sorted(self.names):
                x = np.transpose([x[name] for name in self.names])
            rows = np.atleast_2d(np.asarray(x, dtype=float))
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"Solutions must be rows of {self.size} numbers: {error}") from None
        if rows.ndim != 2 or rows.shape[1] != self.size:
            raise InputError(f"Solutions must have shape (k, {self.size}), not {np.shape(x)}.")
        return np.ascontiguousarray(rows)

    def contains(self, x: np.ndarray) -> bool:
        """Return whether rows in search coordinates are all within the space."""
        raise NotImplementedError

    def sample_solution(self, generator: np.random.Generator) -> np.ndarray:
        """Return one random solution from the region of the initial population."""
        raise NotImplementedError

    def encode(self, x: ArrayLike) -> np.ndarray:
        """Convert solutions to search coordinates. Raise InputError for one outside the space."""
        return self.validate_rows(x)

    def decode(self, x: np.ndarray) -> np.ndarray:
        """Convert search coordinates to solutions."""
        values = x.copy()
        if len(self.coding.log):
            decode_rows(self.coding, x, values, 0, len(x))
        return values

    def to_named_columns(self, x: ArrayLike) -> dict[str, np.ndarray]:
        """Return each variable's values in the solutions `x`, by name: floats, integers or labels."""
        return dict(zip(self.names, np.array(np.transpose(x), self.value_dtype, order="C")))

    def to_named_values(self, x: ArrayLike) -> dict[str, Any]:
        """Return the variables of one solution by name, each a float, an int or a label."""
        return dict(zip(self.names, np.asarray(x, self.value_dtype).tolist(), strict=True))

    def build_result_variables(self, x: np.ndarray) -> dict[str, Any]:
        """Return the variables of a result that hold the solutions `x`, as (dimensions, array)."""
        return {"x": (SOLUTION_DIMENSIONS, x.astype(self.value_dtype))}

    def read_result(self, result: Any) -> np.ndarray:
        """Return the solutions of a result Dataset, with their variables in the order of this space."""
        return self._align_result(result)["x"].values

    def _align_result(self, result: Any) -> Any:
        names = tuple(result["variable"].values)
        if sorted(names) != sorted(self.names):
            raise InputError("The initial result has different variables from this problem.")
        return result if names == self.names else result.sel(variable=list(self.names))

    def describe(self) -> dict[str, Any]:
        """Return the plain data that enters `Problem.fingerprint`. Stored fingerprints depend on it."""
        return {"names": list(self.names)}

    def get_constructor(self) -> tuple[str, dict[str, Any]]:
        """Return the public class name and the arguments that recreate this space."""
        raise NotImplementedError
