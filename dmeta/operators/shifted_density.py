"""Selection within a front by shift-based density estimation (Li, Yang and Liu 2014).

The shifted distance from point i to point j is the norm of max(f_j - f_i, 0): how far j is from dominating i.
It is small if i is crowded or poorly converged, and it is the loss of IGD+ at i when j represents it.
A point's density is the sum of its inverse cubed distances, which spaces a front more evenly than the
distance to the nearest point alone. Lower powers would favour the front's boundary.
"""

import math

import numpy as np

from dmeta.jit import kernel

# Objectives are scaled by the previous survivors, which excludes new outliers, but by at least this
# fraction of the whole front's range.
MIN_RELATIVE_SCALE = 1e-3
# The end of the front in one objective minimises that objective plus this multiple of their sum.
SUM_WEIGHT = 1e-3
# Divides the density of an end, which is thus discarded only if it is almost dominated.
END_FACTOR = 1e9
MIN_SQUARED_DISTANCE = 1e-30
# A density is computed again if a subtraction leaves less than this fraction of the subtracted term.
MIN_REMAINDER = 1e-3


@kernel(fastmath={"contract", "reassoc"})
def _compute_density_terms(points: np.ndarray, count: int, i: int, sign: float, terms: np.ndarray) -> float:
    """Write the inverse cubed distances from column `i`, or with `sign` -1 to it. Return their sum."""
    for j in range(count):
        terms[j] = MIN_SQUARED_DISTANCE
    for k in range(len(points)):
        values, value = points[k], points[k, i]
        for j in range(count):
            excess = sign * (values[j] - value)
            excess = excess if excess > 0.0 else 0.0
            terms[j] += excess * excess
    terms[i], total = np.inf, 0.0
    for j in range(count):
        terms[j] = 1.0 / (terms[j] * math.sqrt(terms[j]))
        total += terms[j]
    return total


@kernel
def _find_minimum(values: np.ndarray, count: int) -> int:
    """Return the index of the first minimum of non-negative `values`. As integers, the loops vectorise."""
    minimum = np.float64(values[0]).view(np.int64)
    for j in range(count):
        minimum = min(minimum, np.float64(values[j]).view(np.int64))
    index = count
    for j in range(count):
        index = min(index, j if np.float64(values[j]).view(np.int64) == minimum else count)
    return index


@kernel
def _normalise_front(table: np.ndarray, members: np.ndarray, old_count: int, points: np.ndarray) -> None:
    for k in range(len(points)):
        values, low, high, old_high = table[k + 1], np.inf, -np.inf, -np.inf
        for point in members:
            low, high = min(low, values[point]), max(high, values[point])
            if point < old_count:
                old_high = max(old_high, values[point])
        extent = max(old_high - low, MIN_RELATIVE_SCALE * (high - low))
        for i in range(len(members)):
            points[k, i] = (values[members[i]] - low) / extent if extent > 0.0 else 0.0


@kernel(allocates=True)
def select_by_shifted_distance(
    table: np.ndarray, members: np.ndarray, selected_count: int, old_count: int, crowding: np.ndarray
) -> None:
    """Move the survivors to the start of `members`, by repeatedly discarding the point of highest density.

    Write the inverse of each survivor's density to `crowding`. Columns of `table` below `old_count` are the
    previous survivors.
    """
    count = len(members)
    points, terms, scratch = np.empty((len(table) - 1, count)), np.empty(count), np.empty(count)
    density, factor = np.empty(count), np.empty(count)
    _normalise_front(table, members, old_count, points)
    for i in range(count):
        density[i], factor[i], terms[i] = _compute_density_terms(points, count, i, 1.0, scratch), 1.0, 0.0
        for k in range(len(points)):
            terms[i] += SUM_WEIGHT * points[k, i]
    for k in range(len(points)):
        for i in range(count):
            scratch[i] = points[k, i] + terms[i]
        factor[_find_minimum(scratch, count)] = END_FACTOR
    while count > selected_count:
        for i in range(count):
            scratch[i] = factor[i] / density[i]
        removed = _find_minimum(scratch, count)
        _compute_density_terms(points, count, removed, -1.0, terms)
        count -= 1
        members[removed], members[count] = members[count], members[removed]
        density[removed], factor[removed], terms[removed] = density[count], factor[count], terms[count]
        for k in range(len(points)):
            points[k, removed] = points[k, count]
        for i in range(count):
            density[i] -= terms[i]
            if density[i] < MIN_REMAINDER * terms[i]:
                density[i] = _compute_density_terms(points, count, i, 1.0, scratch)
    for i in range(count):
        crowding[members[i]] = factor[i] / density[i]
