"""Selection of well-separated points."""

import itertools
import math

import numpy as np

from dmeta.jit import kernel

# Farthest-point sampling takes quadratic time.
MAX_FARTHEST_POINT_COUNT = 2000


@kernel(fastmath={"reassoc", "contract"})
def compute_squared_distance(a: np.ndarray, b: np.ndarray, scale: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        difference = (a[j] - b[j]) * scale[j]
        total += difference * difference
    return total


@kernel(allocates=True)
def select_farthest_points(
    points: np.ndarray, scale: np.ndarray, order: np.ndarray, selected_count: int, required_count: int
) -> None:
    """Extend the first `selected_count` rows of `order` to `required_count` by farthest-point sampling."""
    nearest = np.empty(len(order))
    for i in range(len(order)):
        nearest[i] = np.inf
    for latest in range(required_count - 1):
        farthest = index = max(selected_count, latest + 1)
        for i in range(index, len(order)):
            nearest[i] = min(
                nearest[i], compute_squared_distance(points[order[i]], points[order[latest]], scale)
            )
            if nearest[i] > nearest[farthest]:
                farthest = i
        if index == latest + 1:
            order[index], order[farthest] = order[farthest], order[index]
            nearest[farthest] = nearest[index]


def generate_simplex_points(count: int, size: int) -> np.ndarray:
    """Return `count` well-separated vectors of `size` weights that sum to 1, including the corners.

    They are the simplex lattice if one has `count` points, and otherwise a subset of the next larger lattice.
    """
    divisions = next(h for h in itertools.count(1) if math.comb(h + size - 1, size - 1) >= count)
    cuts = np.array(list(itertools.combinations_with_replacement(range(divisions + 1), size - 1)))
    lattice = np.diff(cuts, prepend=0, append=divisions) / divisions
    if len(lattice) == count:
        return lattice
    corners_first = np.argsort(-lattice.max(axis=1), kind="stable")
    if count > MAX_FARTHEST_POINT_COUNT:
        return np.delete(lattice, _select_evenly(np.sort(corners_first[size:]), len(lattice) - count), axis=0)
    select_farthest_points(lattice, np.ones(size), corners_first, size, count)
    return lattice[np.sort(corners_first[:count])]


def _select_evenly(items: np.ndarray, count: int) -> np.ndarray:
    return items[(2 * np.arange(count) + 1) * len(items) // (2 * count)]


def generate_reference_directions(count: int, size: int) -> np.ndarray:
    """Return simplex points, in two layers if one lattice would have none inside (Deb and Jain 2014)."""
    sizes = [math.comb(divisions + size - 1, size - 1) for divisions in range(1, size + 1)]
    outer_count = max((value for value in sizes if value <= count), default=count)
    if outer_count == sizes[-1] or count - outer_count < size:
        return generate_simplex_points(count, size)
    inner = generate_simplex_points(count - outer_count, size)
    return np.vstack([generate_simplex_points(outer_count, size), (inner + 1 / size) / 2])
