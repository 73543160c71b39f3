"""The Gauss-Newton model of a sum of squares, and damped steps on it that respect the bounds.

Gradients and Hessians are halved: a step d changes the sum by about 2 gradient d + d hessian d.
"""

import math
from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel


class StepBox(NamedTuple):
    """The bounds of a step, and the scale of each variable."""

    lower: np.ndarray
    upper: np.ndarray
    units: np.ndarray
    is_relative: np.ndarray  # whether the scale grows with the variable's magnitude


class QuadraticModel(NamedTuple):
    """The quadratic approximation of the sum of squares at one point."""

    jacobian: np.ndarray  # one entry per variable, in the layout of the residuals
    hessian: np.ndarray
    gradient: np.ndarray
    damping_diagonal: np.ndarray  # the damping of each variable
    cholesky_factor: np.ndarray  # scratch, as are the next two
    is_at_bound: np.ndarray
    step: np.ndarray


def create_quadratic_model(n: int, residuals: np.ndarray) -> QuadraticModel:
    """Allocate the model for `n` variables and residuals with the shape and type of `residuals`."""
    return QuadraticModel(
        jacobian=np.zeros((n, *residuals.shape), residuals.dtype),
        hessian=np.zeros((n, n)),
        gradient=np.zeros(n),
        damping_diagonal=np.zeros(n),
        cholesky_factor=np.zeros((n, n)),
        is_at_bound=np.zeros(n, bool),
        step=np.zeros(n),
    )


@kernel(fastmath={"reassoc", "contract"})
def _solve_cholesky(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Solve by Cholesky's method, in place, from the lower triangle. A singular matrix gives NaN."""
    for j in range(len(vector)):
        for k in range(j + 1):
            remainder = matrix[j, k]
            for i in range(k):
                remainder -= matrix[j, i] * matrix[k, i]
            matrix[j, k] = math.sqrt(remainder) if k == j else remainder / matrix[k, k]
        for k in range(j):
            vector[j] -= matrix[j, k] * vector[k]
        vector[j] /= matrix[j, j]
    for j in range(len(vector) - 1, -1, -1):
        vector[j] /= matrix[j, j]
        for k in range(j):
            vector[k] -= matrix[j, k] * vector[j]


@kernel
def compute_damped_step(
    box: StepBox, quadratic: QuadraticModel, gradient: np.ndarray, x: np.ndarray, target: np.ndarray
) -> None:
    """Write the step from `x` to `target`. A variable that reaches `box.lower` or `box.upper` stays there."""
    hessian, cholesky_factor, is_at_bound, step = (
        quadratic.hessian,
        quadratic.cholesky_factor,
        quadratic.is_at_bound,
        quadratic.step,
    )
    for j in range(len(x)):
        target[j] = x[j]
        is_at_bound[j] = x[j] <= box.lower[j] if gradient[j] > 0 else x[j] >= box.upper[j]
    has_new_bound = True
    while has_new_bound:
        for j in range(len(x)):
            step[j] = -gradient[j]
            for k in range(len(x)):
                cholesky_factor[j, k] = 0.0 if is_at_bound[j] or is_at_bound[k] else hessian[j, k]
                if is_at_bound[k]:
                    step[j] -= hessian[j, k] * (target[k] - x[k])
            cholesky_factor[j, j] += 1.0 if is_at_bound[j] else quadratic.damping_diagonal[j]
        _solve_cholesky(cholesky_factor, step)
        has_new_bound = False
        for j in range(len(x)):
            if not is_at_bound[j]:
                target[j] = x[j] + step[j]
                if target[j] < box.lower[j] or target[j] > box.upper[j]:
                    target[j] = min(max(target[j], box.lower[j]), box.upper[j])
                    is_at_bound[j] = has_new_bound = True


@kernel
def predict_reduction(quadratic: QuadraticModel, x: np.ndarray, target: np.ndarray) -> float:
    reduction = 0.0
    for j in range(len(x)):
        slope = 2.0 * quadratic.gradient[j]
        for k in range(len(x)):
            slope += quadratic.hessian[j, k] * (target[k] - x[k])
        reduction -= slope * (target[j] - x[j])
    return reduction
