"""Selection within a front by reference directions, as in NSGA-III (Deb and Jain 2014).

Points are the columns of a table of `dmeta.operators.pareto`. Normalisation follows Blank et al. (2019).
"""

from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import copy, kernel
from dmeta.operators.spacing import generate_reference_directions

OFF_AXIS_WEIGHT = 1e6
# When extreme points are chosen, values below this fraction of an objective's scale count as zero.
AXIS_TOLERANCE = 1e-3


class Niches(NamedTuple):
    directions: np.ndarray  # (objective, direction), of unit length
    ideal: np.ndarray  # among the points of violation `min_violation`
    extremes: np.ndarray  # row k: the point nearest to axis k so far
    scale: np.ndarray
    min_violation: np.ndarray

    @staticmethod
    def allocate(count: int, objective_count: int) -> Niches:
        directions = np.empty((0, objective_count))
        if count:
            directions = generate_reference_directions(count, objective_count)
        return Niches(
            (directions / np.linalg.norm(directions, axis=1, keepdims=True)).T.copy(),
            ideal=np.full(objective_count, np.inf),
            extremes=np.full((objective_count, objective_count), np.inf),
            scale=np.ones(objective_count),
            min_violation=np.full(1, np.inf),
        )


@kernel
def _compute_axis_cost(niches: Niches, f: np.ndarray, axis: int) -> float:
    cost = 0.0
    for k in range(len(f)):
        value = (f[k] - niches.ideal[k]) / niches.scale[k]
        if k != axis:
            value *= OFF_AXIS_WEIGHT * (value >= AXIS_TOLERANCE)
        cost = max(cost, value)
    return cost


@kernel(allocates=True)
def update_normalisation(niches: Niches, table: np.ndarray, front: np.ndarray) -> None:
    """Update the ideal point, the extreme points and the scales with the first `front`."""
    size, violation = len(niches.ideal), table[0, front[0]]
    f, extent, system = np.empty(size), np.empty(size), np.empty((size, size + 1))
    is_reset = violation < niches.min_violation[0]
    niches.min_violation[0] = violation
    for k in range(size):
        low, high = np.inf, -np.inf
        for i in range(len(front)):
            low = min(low, table[k + 1, front[i]])
            high = max(high, table[k + 1, front[i]])
        if is_reset or low < niches.ideal[k]:
            niches.ideal[k] = low
        extent[k] = high - niches.ideal[k]
    for axis in range(size):
        min_cost = np.inf
        if not is_reset:
            min_cost = _compute_axis_cost(niches, niches.extremes[axis], axis)
        for i in range(len(front)):
            for k in range(size):
                f[k] = table[k + 1, front[i]]
            cost = _compute_axis_cost(niches, f, axis)
            if cost < min_cost:
                min_cost = cost
                copy(f, niches.extremes[axis])
        for k in range(size):
            system[axis, k] = niches.extremes[axis, k] - niches.ideal[k]
        system[axis, size] = 1.0
    _solve_linear_system(system)
    is_valid = True
    for k in range(size):
        is_valid &= 0.0 < system[k, size] < 1e6 / extent[k]
    for k in range(size):
        scale = min(1.0 / system[k, size], extent[k]) if is_valid else extent[k]
        if scale > 0.0:
            niches.scale[k] = scale


@kernel
def _solve_linear_system(system: np.ndarray) -> None:
    """Gauss-Jordan elimination of an augmented matrix. numba's `solve` raises if it is singular."""
    size = len(system)
    for k in range(size):
        pivot = k
        for i in range(k + 1, size):
            if abs(system[i, k]) > abs(system[pivot, k]):
                pivot = i
        divisor = system[pivot, k]
        for j in range(size + 1):
            system[pivot, j], system[k, j] = system[k, j], system[pivot, j] / divisor
        for i in range(size):
            factor = system[i, k] * (i != k)
            for j in range(size + 1):
                system[i, j] -= factor * system[k, j]


@kernel
def _associate_point(
    niches: Niches, table: np.ndarray, point: int, projections: np.ndarray
) -> tuple[int, float]:
    """Return the direction nearest to `point`, and the squared distance to it."""
    squared_norm, nearest = 0.0, 0
    for i in range(len(projections)):
        projections[i] = 0.0
    for k in range(len(niches.ideal)):
        value, directions = (table[k + 1, point] - niches.ideal[k]) / niches.scale[k], niches.directions[k]
        squared_norm += value * value
        for i in range(len(projections)):
            projections[i] += value * directions[i]
    for i in range(len(projections)):
        if projections[i] > projections[nearest]:
            nearest = i
    return nearest, squared_norm - projections[nearest] ** 2


@kernel(allocates=True)
def select_by_niche(
    niches: Niches, table: np.ndarray, order: np.ndarray, start: int, selected_count: int, stream: np.ndarray
) -> None:
    """Extend the first `start` points of `order` to `selected_count`, always in a least populated niche."""
    niche_count = niches.directions.shape[1]
    projections, distances = np.empty(niche_count), np.empty(table.shape[1])
    populations, niche_order = np.empty(niche_count, np.int64), np.empty(niche_count, np.int64)
    # The candidates of each niche form a linked list in random order, which ends with -1.
    heads, successors = np.empty(niche_count, np.int64), np.empty(table.shape[1], np.int64)
    for niche in range(niche_count):
        populations[niche], niche_order[niche], heads[niche] = 0, niche, -1
    rng.shuffle(stream, order[start:])
    for i in range(len(order)):
        point = order[i]
        niche, distances[point] = _associate_point(niches, table, point, projections)
        head = heads[niche]
        if i < start:
            populations[niche] += 1
        elif head >= 0 and populations[niche] == 0 and distances[head] <= distances[point]:
            successors[point], successors[head] = successors[head], point  # an empty niche takes its nearest
        else:
            successors[point], heads[niche] = head, point
    level = 0
    while start < len(order):
        if start < selected_count:
            rng.shuffle(stream, niche_order)
        for niche in niche_order:  # type: ignore[assignment]
            if populations[niche] == level and heads[niche] >= 0:
                order[start], heads[niche] = heads[niche], successors[heads[niche]]
                populations[niche] += 1
                start += 1
        level += 1
