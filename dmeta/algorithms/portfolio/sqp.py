"""The search direction and the merit function of sequential quadratic programming.

The inverse Hessian is T'T, so that in the coordinates z of a step T'z the subproblem is a projection on a
polyhedron. Derivatives and steps are in units of the start box.
"""

import math
from typing import NamedTuple

import numpy as np

from dmeta.jit import copy, kernel, record
from dmeta.operators.bounds import LOWER, UPPER, WIDTH
from dmeta.operators.projection import Projection, create_projection, project_onto_polyhedron
from dmeta.operators.vectors import add_scaled, compute_dot_product
from dmeta.problem import Problem

GRADIENT_CHANGE, WHITENED_STEP, WHITENED_CHANGE = range(3)
MAX_VARIABLES, MAX_CONSTRAINTS = 100, 500
# Steps aim this far inside each constraint, in units of the start box, so that the limit point is feasible.
MARGIN = 1e-10
PENALTY_FACTOR = 1.5  # times the multiplier
MIN_CURVATURE = 0.2  # Powell's damping
# If the linearised constraints conflict, a step removes only a part of their violation.
RELAXATIONS = (1.0, 0.5, 0.1, 0.01, 0.0)


class SQPState(NamedTuple):
    outputs: np.ndarray  # the runtime writes each batch's objective and constraints here
    values: np.ndarray  # the outputs at the current point
    jacobian: np.ndarray  # (output, variable)
    constraints: np.ndarray  # records: sign * output + shift <= 0; an equality has two
    factor: np.ndarray  # T
    vectors: np.ndarray
    projection: Projection  # its rows are `constraints`, then each variable's upper and lower bound


def create_state(problem: Problem, batch_size: int) -> SQPState | None:
    """Return None if there are no constraints, or the subproblem would be too large."""
    n, output_count, count = (
        problem.space.size,
        problem.output_count,
        problem.inequalities + 2 * problem.equalities,
    )
    if n > MAX_VARIABLES or not 0 < count <= MAX_CONSTRAINTS:
        return None
    constraints = np.repeat(
        record(output=0, sign=1.0, tolerance=0.0, max_margin=np.inf, shift=0.0, penalty=0.0), count
    )
    inequalities, equalities = np.split(constraints, [problem.inequalities])
    inequalities["output"] = 1 + np.arange(problem.inequalities)
    equalities["output"] = 1 + problem.inequalities + np.arange(len(equalities)) // 2
    equalities["sign"][1::2] = -1.0
    equalities["tolerance"], equalities["max_margin"] = problem.tolerance, problem.tolerance / 2
    return SQPState(
        outputs=np.zeros((batch_size, output_count)),
        values=np.zeros(output_count),
        jacobian=np.zeros((output_count, n)),
        constraints=constraints,
        factor=np.zeros((n, n)),
        vectors=np.zeros((3, n)),
        projection=create_projection(n, count + 2 * n),
    )


@kernel
def compute_merit(constraints: np.ndarray, values: np.ndarray) -> float:
    """Return the objective plus the penalised violations."""
    merit = values[0]
    for i in range(len(constraints)):
        constraint = constraints[i]
        merit += constraint.penalty * max(0.0, constraint.sign * values[constraint.output] + constraint.shift)
    return merit


@kernel
def add_differences(state: SQPState, row: int, j: int, scale: float) -> None:
    """Add `scale` times the change of each output in a row of the batch to column `j` of the Jacobian."""
    for i in range(len(state.jacobian)):
        slope = scale * (state.outputs[row, i] - state.values[i])
        state.jacobian[i, j] += slope if abs(slope) < np.inf else 0.0


@kernel
def _add_lagrangian_gradient(state: SQPState, target: np.ndarray, sign: float) -> None:
    n = len(target)
    add_scaled(target, 0, state.jacobian[0], 0, n, sign)
    for i in range(len(state.constraints)):
        constraint, multiplier = state.constraints[i], state.projection.solution[n + i]
        add_scaled(target, 0, state.jacobian[constraint.output], 0, n, sign * constraint.sign * multiplier)


@kernel
def update_factor(state: SQPState, direction: np.ndarray, length: float) -> None:
    """Apply the damped BFGS update in product form (Brodlie et al. 1973) for a step along `direction`."""
    change, z, y = (
        state.vectors[GRADIENT_CHANGE],
        state.vectors[WHITENED_STEP],
        state.vectors[WHITENED_CHANGE],
    )
    _add_lagrangian_gradient(state, change, 1.0)
    for k in range(len(y)):
        y[k] = compute_dot_product(state.factor[k], change) / length
    squared_norm, curvature = compute_dot_product(z, z), compute_dot_product(z, y)
    weight = 1.0
    if curvature < MIN_CURVATURE * squared_norm:
        weight = (1.0 - MIN_CURVATURE) * squared_norm / (squared_norm - curvature)
        curvature = MIN_CURVATURE * squared_norm
    for k in range(len(y)):
        scale = z[k] / math.sqrt(squared_norm * curvature) - (z[k] + weight * (y[k] - z[k])) / curvature
        add_scaled(state.factor[k], 0, direction, 0, len(y), scale)


@kernel
def reset_factor(state: SQPState, variables: np.ndarray, step: float) -> None:
    """Make the unconstrained step a steepest descent that moves each of `variables` by about `step`."""
    slope = math.sqrt(compute_dot_product(state.jacobian[0], state.jacobian[0]) / len(variables))
    for j in variables:
        for k in range(len(state.factor)):
            state.factor[j, k] = (j == k) * math.sqrt(step / (slope or 1.0))
    for i in range(len(state.constraints)):
        state.constraints[i].penalty = 0.0


@kernel
def _build_subproblem(state: SQPState, bounds: np.ndarray, point: np.ndarray) -> None:
    projection, factor, n, count = state.projection, state.factor, len(point), len(state.constraints)
    for i in range(count):
        constraint = state.constraints[i]
        gradient = state.jacobian[constraint.output]
        margin = min(MARGIN * math.sqrt(compute_dot_product(gradient, gradient)), constraint.max_margin)
        constraint.shift = margin - constraint.tolerance
        projection.offsets[i] = constraint.sign * state.values[constraint.output] + constraint.shift
        for k in range(n):
            projection.normals[i, k] = constraint.sign * compute_dot_product(factor[k], gradient)
    for j in range(n):
        i, width = count + 2 * j, bounds[WIDTH, j] or 1.0
        projection.offsets[i] = (point[j] - bounds[UPPER, j]) / width
        projection.offsets[i + 1] = (bounds[LOWER, j] - point[j]) / width
        projection.point[j] = -compute_dot_product(factor[j], state.jacobian[0])
        for k in range(n):
            projection.normals[i, k], projection.normals[i + 1, k] = factor[k, j], -factor[k, j]


@kernel
def compute_direction(state: SQPState, bounds: np.ndarray, point: np.ndarray, direction: np.ndarray) -> float:
    """Solve the subproblem, update the penalties, and return the merit function's slope along `direction`."""
    projection, change, n = state.projection, state.vectors[GRADIENT_CHANGE], len(point)
    _build_subproblem(state, bounds, point)
    relaxation = 0.0
    for relaxation in RELAXATIONS:
        if project_onto_polyhedron(projection, relaxation):
            break
    copy(projection.solution[:n], state.vectors[WHITENED_STEP])
    for j in range(n):
        direction[j] = change[j] = 0.0
    for k in range(n):
        add_scaled(direction, 0, state.factor[k], 0, n, projection.solution[k])
    _add_lagrangian_gradient(state, change, -1.0)
    slope = compute_dot_product(state.jacobian[0], direction)
    for i in range(len(state.constraints)):
        constraint, min_penalty = state.constraints[i], PENALTY_FACTOR * projection.solution[n + i]
        constraint.penalty = max(min_penalty, 0.5 * (constraint.penalty + min_penalty))
        slope -= relaxation * constraint.penalty * max(0.0, projection.offsets[i])
    return slope


@kernel
def clear_jacobian(state: SQPState) -> None:
    for i in range(len(state.jacobian)):
        for j in range(state.jacobian.shape[1]):
            state.jacobian[i, j] = 0.0
