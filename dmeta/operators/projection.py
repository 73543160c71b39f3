"""Project a point onto a polyhedron, by the dual active-set method of Goldfarb and Idnani (1983)."""

import math
from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.operators.vectors import add_scaled, compute_dot_product

MIN_SQUARED_SINE = 1e-18  # a normal closer than this to the span of the active ones depends on them
RELATIVE_TOLERANCE = 1e-14


class Projection(NamedTuple):
    """Minimise |z - point| subject to normals @ z + offsets <= 0."""

    point: np.ndarray
    normals: np.ndarray
    offsets: np.ndarray
    solution: np.ndarray  # z, then each constraint's multiplier
    # The active normals, orthogonalised. Each is followed by minus its coefficients in all the normals, so
    # that subtracting a row from `solution` keeps z = point - multipliers @ normals.
    basis: np.ndarray
    active: np.ndarray  # the constraint of each row of `basis`


def create_projection(variable_count: int, constraint_count: int) -> Projection:
    return Projection(
        point=np.zeros(variable_count),
        normals=np.zeros((constraint_count, variable_count)),
        offsets=np.zeros(constraint_count),
        solution=np.zeros(variable_count + constraint_count),
        basis=np.zeros((variable_count + 1, variable_count + constraint_count)),
        active=np.zeros(variable_count + 1, np.int64),
    )


@kernel
def _orthogonalise_row(projection: Projection, index: int) -> float:
    """Compute a row of `basis` from its normal and the earlier rows. Return its squared norm, or 0."""
    n, row, normal = (
        len(projection.point),
        projection.basis[index],
        projection.normals[projection.active[index]],
    )
    for k in range(len(row)):
        row[k] = normal[k] if k < n else 0.0
    row[n + projection.active[index]] = -1.0
    for step in range(2 * index):  # the second pass removes rounding errors
        other = projection.basis[step % index]
        factor = compute_dot_product(other[:n], row) / compute_dot_product(other[:n], other)
        add_scaled(row, 0, other, 0, len(row), -factor)
    squared_norm = compute_dot_product(row[:n], row)
    return squared_norm * (
        index < n and squared_norm > MIN_SQUARED_SINE * compute_dot_product(normal, normal)
    )


@kernel
def _compute_violation(projection: Projection, i: int, relaxation: float) -> float:
    offset = projection.offsets[i]
    return compute_dot_product(projection.normals[i], projection.solution) + min(offset, relaxation * offset)


@kernel
def project_onto_polyhedron(projection: Projection, relaxation: float) -> bool:
    """Compute `solution` with positive offsets multiplied by `relaxation`. Return False if there is none."""
    solution, active, n = projection.solution, projection.active, len(projection.point)
    for k in range(len(solution)):
        solution[k] = projection.point[k] if k < n else 0.0
    tolerance = RELATIVE_TOLERANCE * math.sqrt(compute_dot_product(projection.point, projection.point))
    count, entering = 0, -1
    for _ in range(5 * len(solution)):
        if entering < 0:
            max_distance = tolerance
            for i in range(len(projection.offsets)):
                norm = math.sqrt(compute_dot_product(projection.normals[i], projection.normals[i]))
                distance = _compute_violation(projection, i, relaxation) / norm
                if distance > max_distance and solution[n + i] == 0.0:
                    entering, max_distance = i, distance
            if entering < 0:
                return True
        active[count] = entering
        squared_norm, row = _orthogonalise_row(projection, count), projection.basis[count]
        length = (
            _compute_violation(projection, entering, relaxation) / squared_norm if squared_norm else np.inf
        )
        leaving = -1
        for index in range(count):
            k = n + active[index]
            if row[k] > 0.0 and solution[k] < length * row[k]:
                leaving, length = index, solution[k] / row[k]
        if not length < np.inf:
            return False
        add_scaled(solution, 0, row, 0, len(row), -length)
        if leaving < 0:
            count, entering = count + 1, -1
        else:
            solution[n + active[leaving]] = 0.0
            count -= 1
            for index in range(leaving, count):
                active[index] = active[index + 1]
                _orthogonalise_row(projection, index)
    return False
