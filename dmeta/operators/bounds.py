"""A real space as one array for kernels, and a smooth map from unbounded coordinates into its bounds."""

import math
from typing import Any

import numpy as np

from dmeta.jit import kernel

#: The rows of `tabulate_bounds`.
LOWER, UPPER, START_LOWER, WIDTH, IS_INTEGER, IS_LOG = range(6)
MAX_COORDINATE = 1e305  # replaces an infinite bound, so that sums of coordinates stay finite
MARGIN_FRACTION = 0.05  # of the start box


def tabulate_bounds(space: Any) -> np.ndarray:
    """Return the bounds, the start box and the flags of a `Real` space, in search coordinates."""
    return np.array(
        [
            np.maximum(space.search_lower, -MAX_COORDINATE),
            np.minimum(space.search_upper, MAX_COORDINATE),
            space.start_lower,
            space.start_upper - space.start_lower,
            space.integer,
            space.log,
        ]
    )


@kernel
def clip_variable(bounds: np.ndarray, j: int, value: float) -> float:
    return min(max(value, bounds[LOWER, j]), bounds[UPPER, j])


@kernel
def compute_integer_spacing(bounds: np.ndarray, j: int, value: float) -> float:
    """Return the distance between the integers near `value` in search coordinates, or 0 if `j` is real."""
    return bounds[IS_INTEGER, j] and math.exp(-max(value, 0.0) * bounds[IS_LOG, j])


@kernel
def reflect_variable(bounds: np.ndarray, j: int, value: float) -> float:
    """Reflect `value` at the bounds, widened by their margin."""
    margin = MARGIN_FRACTION * bounds[WIDTH, j]
    low, high = bounds[LOWER, j] - margin, bounds[UPPER, j] + margin
    value = max(value, 2.0 * low - value)
    return max(min(value, 2.0 * high - value), low)


@kernel
def map_into_bounds(bounds: np.ndarray, j: int, value: float) -> float:
    """Map any number into the bounds: the identity, with a parabola within the margin of each bound.

    An optimum on a bound thus becomes a smooth minimum.
    """
    lower, upper, margin = bounds[LOWER, j], bounds[UPPER, j], MARGIN_FRACTION * bounds[WIDTH, j]
    if lower + margin <= value <= upper - margin:
        return value
    value = reflect_variable(bounds, j, value)
    distance = min(value - lower, upper - value) + margin
    if distance >= 2.0 * margin:
        return value
    offset = distance * (0.25 * distance / margin)
    return lower + offset if value - lower < upper - value else upper - offset


@kernel
def map_from_bounds(bounds: np.ndarray, j: int, value: float) -> float:
    """Invert `map_into_bounds`."""
    lower, upper, margin = bounds[LOWER, j], bounds[UPPER, j], MARGIN_FRACTION * bounds[WIDTH, j]
    offset = max(min(value - lower, upper - value), 0.0)
    if offset >= margin:
        return value
    distance = margin * (2.0 * math.sqrt(offset / margin) - 1.0)
    return lower + distance if value - lower < upper - value else upper - distance
