"""The Gauss-Newton model of a circuit's energy; see `dmeta.least_squares.quadratic`.

The Jacobian is indexed by [variable, observation, gene, nucleus].
"""

import math

import numpy as np

from dmeta.jit import kernel, simd
from dmeta.least_squares.quadratic import QuadraticModel
from dmeta_circuit.energy import FitData, compute_penalty_exponent
from dmeta_circuit.equations import load, store
from dmeta_circuit.model import LANES


@kernel
def _compute_dot_product(left: np.ndarray, right: np.ndarray) -> float:
    """Accumulate in double precision: the normal equations square the Jacobian's condition number."""
    sums = simd.zeros_like(simd.to_float64(load(left, (0, 0, 0))))
    # The arrays are contiguous, so the last index can serve as a flat index.
    for i in range(0, left.size, LANES):
        sums += simd.to_float64(load(left, (0, 0, i))) * simd.to_float64(load(right, (0, 0, i)))
    return simd.sum_lanes(sums)


@kernel
def _compute_penalty_slope(data: FitData, x: np.ndarray) -> float:
    exponent = compute_penalty_exponent(data, x)
    return math.exp(exponent) if exponent > 1.0 else 0.0


@kernel
def compute_gradient(
    data: FitData, jacobian: np.ndarray, x: np.ndarray, residuals: np.ndarray, gradient: np.ndarray
) -> None:
    slope = _compute_penalty_slope(data, x)
    for j in range(len(x)):
        gradient[j] = _compute_dot_product(jacobian[j], residuals) + slope * data.curvature[j] * x[j]


@kernel
def update_quadratic_model(
    data: FitData, quadratic: QuadraticModel, x: np.ndarray, residuals: np.ndarray
) -> None:
    """Compute the Hessian and gradient. On entry, `jacobian` holds the unweighted sensitivities."""
    jacobian, hessian, weights = quadratic.jacobian, quadratic.hessian, data.model.weights
    slope = _compute_penalty_slope(data, x)
    for j in range(len(x)):
        column = jacobian[j]
        for i in range(0, column.size, LANES):
            store(column, (0, 0, i), load(column, (0, 0, i)) * load(weights, (0, 0, i)))
        for k in range(j + 1):
            penalty_term = 2.0 * slope * data.curvature[j] * x[j] * data.curvature[k] * x[k]
            hessian[j, k] = hessian[k, j] = _compute_dot_product(column, jacobian[k]) + penalty_term
        hessian[j, j] += slope * data.curvature[j]
    compute_gradient(data, jacobian, x, residuals, quadratic.gradient)
