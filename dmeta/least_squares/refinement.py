"""The local search of `Problem(residuals=m)`: descents with finite differences, from several starts.

It never calls the objective. `advance_refinement` requests rows, and the runtime evaluates them as a batch.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import copy, kernel
from dmeta.least_squares.descent import (
    ACCEPT,
    CORRECT,
    Descent,
    correct_step,
    create_descent,
    judge_trial,
    propose_step,
    start_iteration,
)
from dmeta.least_squares.quadratic import StepBox

# What the requested rows are for.
SAMPLE, LINEARISE, EVALUATE_TRIAL, FINISHED = range(4)

INITIAL_DAMPING = 0.003
UNIT_FRACTION = 0.15  # of the start box
# A step covers at most this fraction of the distance to a bound, where many models are degenerate,
# until the distance is below MIN_BOUND_DISTANCE of the start box.
BOUND_FRACTION = 0.4
MIN_BOUND_DISTANCE = 1e-4
MAX_REJECTIONS = 12
MIN_MODEL_REDUCTION = 1e-11
MIN_RELATIVE_REDUCTION = 1e-6
MAX_PROJECTED_ITERATIONS = 15.0
POOR_GAIN_RATIO = 0.15
MAX_CORRECTIONS = 8
# Secant updates replace finite differences until a step fails.
MAX_SECANT_UPDATES = 6
# Random starts are moved toward 0 by a factor of up to exp(exponent). Restarts use these in turn.
SHRINK_EXPONENTS = (1.7, 1.7, 1.7, 16.0)
# Consecutive descents without a significant improvement that end a search: the first of a run, or one whose
# restarts have improved it. The others are shorter, which leaves evaluations to the algorithm.
MAX_FAILURES, MAX_LATER_FAILURES = 8, 2
SIGNIFICANT_REDUCTION = 1e-3
# Relative steps of the finite differences. The best point is polished with each. If a larger one improves
# it, the residuals are rounded or come from an inexact solver, and later descents use that step.
DIFFERENCE_STEPS = (3e-8, 1e-5, 1e-3)
MIN_DIFFERENCE_SCALE = 1e-4  # of the start box


class Refinement(NamedTuple):
    """The state between calls. All points are in search coordinates."""

    descent: Descent
    box: StepBox
    bounds: np.ndarray  # the rows are the lower and upper search bounds, then those of the start box
    free_variables: np.ndarray
    integer_variables: np.ndarray
    point_residuals: np.ndarray
    x: np.ndarray  # the first `row_count` rows are requested


def find_free_variables(space: Any) -> np.ndarray:
    """Return the indices of the variables that are continuous and not fixed."""
    return np.flatnonzero(~space.integer & (space.lower < space.upper))


def create_refinement(space: Any, residual_count: int) -> Refinement:
    n, free_variables = space.size, find_free_variables(space)
    counts = (
        "row_count",
        "failure_count",
        "restart_count",
        "descent_count",
        "secant_count",
        "polish_count",
        "step_index",
    )
    energies = dict.fromkeys(("best_energy", "reference_energy", "polished_energy"), np.inf)
    residuals = np.zeros(residual_count)
    widths = space.start_upper - space.start_lower
    widths = np.where(widths > 0, widths, np.maximum(abs(space.start_lower), 1.0))
    return Refinement(
        descent=create_descent(n, residuals, phase=FINISHED, **dict.fromkeys(counts, 0), **energies),
        box=StepBox(np.zeros(n), np.zeros(n), np.where(space.log, 0.25, UNIT_FRACTION * widths), ~space.log),
        bounds=np.array([space.search_lower, space.search_upper, space.start_lower, space.start_upper]),
        free_variables=free_variables,
        integer_variables=np.flatnonzero(space.integer),
        point_residuals=residuals,
        x=np.zeros((len(free_variables) + 1, n)),
    )


@kernel(fastmath={"reassoc", "contract"})
def _compute_dot_product(left: np.ndarray, right: np.ndarray) -> float:
    total = 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return total


@kernel
def _request_rows(state: Refinement, phase: int, source: np.ndarray, count: int) -> None:
    """Request `count` rows, each initially a copy of `source`."""
    scalars = state.descent.scalars[0]
    scalars.phase, scalars.row_count = phase, count
    for row in range(count):
        copy(source, state.x[row])


@kernel
def _request_differences(state: Refinement) -> None:
    scalars, point = state.descent.scalars[0], state.descent.point
    _request_rows(state, LINEARISE, point, len(state.free_variables))
    relative_step = DIFFERENCE_STEPS[scalars.polish_count - 1 if scalars.polish_count else scalars.step_index]
    for row, j in enumerate(state.free_variables):
        lower, upper, width = state.bounds[0, j], state.bounds[1, j], state.box.units[j] / UNIT_FRACTION
        scale = max(abs(point[j]), MIN_DIFFERENCE_SCALE * width) if state.box.is_relative[j] else 1.0
        step = min(relative_step * scale, 0.01 * (upper - lower))
        state.x[row, j] += step if point[j] + step <= upper else -step


@kernel
def _compute_jacobian(state: Refinement, energies: np.ndarray, outputs: np.ndarray) -> None:
    """A variable whose row failed gets the derivative 0, so the step does not change it."""
    for row, j in enumerate(state.free_variables):
        column, step = state.descent.quadratic.jacobian[j], state.x[row, j] - state.descent.point[j]
        is_valid = energies[row] < np.inf and step != 0.0
        for i in range(len(column)):
            column[i] = (outputs[row, 1 + i] - state.point_residuals[i]) / step if is_valid else 0.0


@kernel
def _update_jacobian(state: Refinement) -> None:
    """Apply Broyden's update for the step from `point` to `trial`, in the metric of the damping."""
    descent, quadratic = state.descent, state.descent.quadratic
    errors, norm = state.point_residuals, 0.0
    for i in range(len(errors)):
        errors[i] = descent.residuals[i] - errors[i]
    for j in state.free_variables:
        step = descent.trial[j] - descent.point[j]
        norm += quadratic.damping_diagonal[j] * step * step
        for i in range(len(errors)):
            errors[i] -= quadratic.jacobian[j, i] * step
    for j in state.free_variables:
        weight = quadratic.damping_diagonal[j] * (descent.trial[j] - descent.point[j]) / norm
        for i in range(len(errors)):
            quadratic.jacobian[j, i] += weight * errors[i]


@kernel
def _update_model(state: Refinement) -> None:
    """Compute the Hessian, the gradient and the bounds of a step at `point`."""
    quadratic, point, box = state.descent.quadratic, state.descent.point, state.box
    copy(point, box.lower)
    copy(point, box.upper)
    for j in state.free_variables:
        quadratic.gradient[j] = _compute_dot_product(quadratic.jacobian[j], state.point_residuals)
        for k in range(j + 1):
            product = _compute_dot_product(quadratic.jacobian[j], quadratic.jacobian[k])
            quadratic.hessian[j, k] = quadratic.hessian[k, j] = product
        lower, upper = state.bounds[0, j], state.bounds[1, j]
        min_distance = MIN_BOUND_DISTANCE * box.units[j] / UNIT_FRACTION
        below, above = point[j] - lower, upper - point[j]
        box.lower[j] = point[j] - BOUND_FRACTION * below if below > min_distance else lower
        box.upper[j] = point[j] + BOUND_FRACTION * above if above > min_distance else upper


@kernel
def _request_step(state: Refinement) -> bool:
    """Request a step, or finite differences if a secant model has none. Return False at convergence."""
    descent, scalars = state.descent, state.descent.scalars[0]
    while scalars.rejection_count < MAX_REJECTIONS:
        propose_step(state.box, descent)
        if scalars.model_reduction > MIN_MODEL_REDUCTION * scalars.energy:
            _request_rows(state, EVALUATE_TRIAL, descent.candidate, 1)
            return True
        if scalars.model_reduction >= 0.0:
            break
        judge_trial(descent, np.inf, 0.0, np.int64(0))  # the damped Hessian is numerically singular
    if scalars.secant_count:
        _request_differences(state)
    return scalars.secant_count > 0


@kernel
def _start_iteration(state: Refinement) -> bool:
    scalars = state.descent.scalars[0]
    copy(state.descent.residuals, state.point_residuals)
    scalars.best_energy = min(scalars.best_energy, scalars.energy)
    limits = (MIN_RELATIVE_REDUCTION, MAX_PROJECTED_ITERATIONS)
    return start_iteration(state.descent, scalars.best_energy, *limits) and scalars.energy > 0.0


@kernel
def _start_descent(state: Refinement, energies: np.ndarray, outputs: np.ndarray) -> bool:
    """Start from the best of the sampled rows. Return False if they all failed."""
    descent, scalars, best_row = state.descent, state.descent.scalars[0], 0
    for row in range(scalars.row_count):
        if energies[row] < energies[best_row]:
            best_row = row
    copy(state.x[best_row], descent.candidate)
    copy(outputs[best_row, 1:], descent.residuals)
    scalars.energy, scalars.iteration, scalars.damping = energies[best_row], 0, INITIAL_DAMPING
    if scalars.energy == np.inf or not _start_iteration(state):
        return False
    _request_differences(state)
    return True


@kernel
def _process_trial(state: Refinement, energy: float, residuals: np.ndarray) -> bool:
    """Correct, accept or shorten the step. Return whether the descent continues."""
    descent, scalars = state.descent, state.descent.scalars[0]
    if scalars.secant_count and energy >= scalars.energy:
        _request_differences(state)
        return True
    if energy < scalars.trial_energy:
        copy(residuals, descent.residuals)
    action = judge_trial(
        descent, energy, POOR_GAIN_RATIO, np.int64(0 if scalars.secant_count else MAX_CORRECTIONS)
    )
    if action == CORRECT:
        for j in range(len(descent.point)):
            gradient = _compute_dot_product(descent.quadratic.jacobian[j], descent.residuals)
            descent.damped_gradient[j] = gradient
        correct_step(state.box, descent)
        if math.isfinite(_compute_dot_product(descent.candidate, descent.candidate)):
            _request_rows(state, EVALUATE_TRIAL, descent.candidate, 1)
            return True
        action = judge_trial(descent, np.inf, 0.0, np.int64(0))
    if action != ACCEPT:
        return _request_step(state)
    _update_jacobian(state)
    if not _start_iteration(state):
        return False
    if scalars.secant_count >= MAX_SECANT_UPDATES:
        _request_differences(state)
        return True
    scalars.secant_count += 1
    _update_model(state)
    return _request_step(state)


@kernel
def _request_sample(state: Refinement, best: np.ndarray, stream: np.ndarray) -> None:
    """Request random starts. Every other row is moved toward 0, since bounds often exceed a fit by far."""
    _request_rows(state, SAMPLE, best, len(state.free_variables) + 1)
    scalars = state.descent.scalars[0]
    exponent = SHRINK_EXPONENTS[scalars.restart_count % len(SHRINK_EXPONENTS)]
    scalars.restart_count += 1
    for row in range(scalars.row_count):
        for j in state.integer_variables:
            if rng.below(stream, len(state.integer_variables) + 1) == 0:
                state.x[row, j] = state.bounds[2, j] + rng.uniform(stream) * (
                    state.bounds[3, j] - state.bounds[2, j]
                )
        for j in state.free_variables:
            low, high = state.bounds[2, j], state.bounds[3, j]
            value = low + rng.uniform(stream) * (high - low)
            if state.box.is_relative[j] and row % 2:
                origin = min(max(0.0, low), high)
                value = origin + (value - origin) * math.exp(-exponent * rng.uniform(stream))
            state.x[row, j] = min(max(value, low), high)


@kernel
def _end_descent(state: Refinement, best: np.ndarray, best_f: float, stream: np.ndarray) -> None:
    """Restart, polish `best` or finish."""
    scalars = state.descent.scalars[0]
    is_significant = scalars.best_energy < (1.0 - SIGNIFICANT_REDUCTION) * scalars.reference_energy
    scalars.reference_energy = scalars.best_energy
    if scalars.polish_count:
        scalars.step_index = scalars.polish_count - 1 if is_significant else scalars.step_index
    else:
        scalars.failure_count = 0 if is_significant and scalars.descent_count else scalars.failure_count + 1
    scalars.descent_count += 1
    is_unpolished = best_f <= scalars.best_energy < (1.0 - MIN_RELATIVE_REDUCTION) * scalars.polished_energy
    if scalars.failure_count < MAX_FAILURES and best_f > 0.0:
        _request_sample(state, best, stream)
    elif is_unpolished and scalars.polish_count < len(DIFFERENCE_STEPS):
        scalars.polish_count += 1
        _request_rows(state, SAMPLE, best, 1)
    else:
        scalars.polished_energy = scalars.best_energy
        _request_rows(state, FINISHED, best, 0)


@kernel
def advance_refinement(
    state: Refinement,
    energies: np.ndarray,
    outputs: np.ndarray,
    x: np.ndarray,
    f: float,
    stream: np.ndarray,
    fresh: bool,
) -> None:
    """Use the outputs of the requested rows, and request the next; none at the end.

    `energies` are their sums of squares, infinite after a failure; `outputs` has the residuals from column 1.
    `x` and `f` are the best point of this search. `fresh` starts a search there, with `x` as the only row.
    """
    scalars = state.descent.scalars[0]
    if fresh:
        scalars.failure_count = MAX_FAILURES - MAX_LATER_FAILURES if scalars.restart_count else 0
        scalars.descent_count = scalars.polish_count = 0
        _request_rows(state, SAMPLE, x, 1)
    if scalars.phase == SAMPLE:
        should_continue = _start_descent(state, energies, outputs)
    elif scalars.phase == LINEARISE:
        scalars.secant_count = scalars.rejection_count = 0
        _compute_jacobian(state, energies, outputs)
        _update_model(state)
        should_continue = _request_step(state)
    else:
        should_continue = _process_trial(state, energies[0], outputs[0, 1:])
    if not should_continue:
        _end_descent(state, x, f, stream)
