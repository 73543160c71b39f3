"""The control of a Levenberg-Marquardt descent. The caller supplies the residuals and their derivatives.

Good fits lie in narrow, curved valleys. Before the damping is increased, a poor step therefore gets
corrections that reuse the Jacobian, at one evaluation each. The energy is the sum of squares.
"""

from typing import Any, NamedTuple

import numpy as np

from dmeta.jit import copy, kernel, record
from dmeta.least_squares.quadratic import (
    QuadraticModel,
    StepBox,
    compute_damped_step,
    create_quadratic_model,
    predict_reduction,
)

# The results of `judge_trial`.
CORRECT, ACCEPT, REJECT = range(3)
MIN_DAMPING_FACTOR = 0.2
REJECTION_FACTOR = 4.0
WINDOW_SIZE = 5


class Descent(NamedTuple):
    """`point` is the iterate, and `trial` the best candidate of the current step."""

    scalars: np.ndarray
    point: np.ndarray
    trial: np.ndarray
    candidate: np.ndarray  # the next point to evaluate
    damped_gradient: np.ndarray  # the gradient of the damped model at `trial`
    residuals: np.ndarray  # of `trial`
    recent_energies: np.ndarray  # the energies of the last WINDOW_SIZE iterations
    quadratic: QuadraticModel


def create_descent(n: int, residuals: np.ndarray, **scalars: Any) -> Descent:
    """Allocate a descent in `n` variables. `scalars` are the caller's own fields of `Descent.scalars`."""
    counts = dict.fromkeys(("iteration", "rejection_count", "correction_count"), 0)
    floats = dict.fromkeys(("energy", "trial_energy", "model_reduction", "damping"), 0.0)
    point, trial, candidate, gradient = (np.zeros(n) for _ in range(4))
    arrays = (np.zeros_like(residuals), np.zeros(WINDOW_SIZE), create_quadratic_model(n, residuals))
    return Descent(record(**counts, **floats, **scalars), point, trial, candidate, gradient, *arrays)


@kernel
def propose_step(box: StepBox, descent: Descent) -> None:
    """Write the damped step from `point` to `candidate`."""
    scalars, quadratic = descent.scalars[0], descent.quadratic
    for j in range(len(descent.point)):
        unit = box.units[j] + 0.25 * abs(descent.point[j]) * box.is_relative[j]
        quadratic.damping_diagonal[j] = scalars.damping * scalars.energy / unit**2
    compute_damped_step(box, quadratic, quadratic.gradient, descent.point, descent.candidate)
    scalars.model_reduction = predict_reduction(quadratic, descent.point, descent.candidate)
    scalars.correction_count, scalars.trial_energy = 0, np.inf


@kernel
def judge_trial(descent: Descent, energy: float, poor_gain_ratio: float, max_corrections: int) -> int:
    """Return CORRECT, ACCEPT or REJECT for the `energy` of `candidate`, and adapt the damping.

    A step is corrected while it gives less than `poor_gain_ratio` of the predicted reduction.
    If `energy` is below `trial_energy`, the caller first stores the candidate's residuals in `residuals`.
    After ACCEPT, `candidate` is the accepted point.
    """
    scalars = descent.scalars[0]
    if energy < scalars.trial_energy:
        scalars.trial_energy = energy
        copy(descent.candidate, descent.trial)
        is_poor = scalars.energy - energy < poor_gain_ratio * scalars.model_reduction
        if is_poor and scalars.correction_count < max_corrections:
            return CORRECT
    if scalars.trial_energy < scalars.energy:
        gain_ratio = min(max((scalars.energy - scalars.trial_energy) / scalars.model_reduction, 0.0), 1.0)
        scalars.damping *= max(MIN_DAMPING_FACTOR, 1.0 - (2.0 * gain_ratio - 1.0) ** 3)
        scalars.energy = scalars.trial_energy
        copy(descent.trial, descent.candidate)
        return ACCEPT
    scalars.damping *= REJECTION_FACTOR
    scalars.rejection_count += 1
    return REJECT


@kernel
def correct_step(box: StepBox, descent: Descent) -> None:
    """Write a corrected `candidate`. On entry, `damped_gradient` is the undamped gradient at `trial`."""
    quadratic = descent.quadratic
    for j in range(len(descent.point)):
        descent.damped_gradient[j] += quadratic.damping_diagonal[j] * (descent.trial[j] - descent.point[j])
    compute_damped_step(box, quadratic, descent.damped_gradient, descent.trial, descent.candidate)
    descent.scalars[0].correction_count += 1


@kernel
def start_iteration(
    descent: Descent, best_energy: float, min_reduction: float, max_iterations: float
) -> bool:
    """Move to `candidate`, and return whether the descent continues.

    It ends when its mean reduction over WINDOW_SIZE iterations is below the fraction `min_reduction` of the
    energy, or when it would need more than `max_iterations` to reach `best_energy`.
    """
    scalars = descent.scalars[0]
    copy(descent.candidate, descent.point)
    index, energy = scalars.iteration % WINDOW_SIZE, scalars.energy
    is_window_full = scalars.iteration >= WINDOW_SIZE
    reduction = (descent.recent_energies[index] - energy) / WINDOW_SIZE if is_window_full else np.inf
    descent.recent_energies[index] = energy
    scalars.iteration += 1
    scalars.rejection_count = 0
    return reduction > max(min_reduction * energy, (energy - best_energy) / max_iterations)
