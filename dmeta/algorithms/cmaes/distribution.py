"""Sample and update the search distribution, mean + sigma * scale * N(0, C).

Equation numbers are those of Hansen, "The CMA evolution strategy: a tutorial" (2016). The Cholesky factor of
C replaces its eigendecomposition, as in Krause, Arbonès and Igel (2016).
"""

import math
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import copy, kernel
from dmeta.operators.bounds import compute_integer_spacing, map_from_bounds, map_into_bounds, reflect_variable
from dmeta.operators.vectors import add_scaled, compute_dot_product
from dmeta.solutions import Solutions

MEAN, SCALE, SIGMA_PATH, COVARIANCE_PATH, MEAN_STEP, WHITENED = range(6)
VIOLATION, OBJECTIVE, SQUARED_NORM = range(3)


class CMAESState(NamedTuple):
    vectors: np.ndarray  # (MEAN to WHITENED, variable)
    covariance: np.ndarray  # element [i, k] is C[i, i + k]; the diagonal form has one column
    factor: np.ndarray  # the upper triangular U with C = U'U, in the same layout
    samples: np.ndarray  # the rows being evaluated, before `map_into_bounds`
    steps: np.ndarray  # (member, variable): y of this generation's `scalars.member_count` evaluated rows
    keys: np.ndarray  # (member, VIOLATION to SQUARED_NORM)
    order: np.ndarray  # the members, best first
    parameters: np.ndarray  # a record for each level
    weights: np.ndarray
    bounds: np.ndarray
    best: Solutions  # of all runs, migrants included
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def factorize_covariance(covariance: np.ndarray, factor: np.ndarray) -> bool:
    """Compute the Cholesky factor. Return False if `covariance` is numerically singular."""
    n, band = factor.shape
    for i in range(n):
        row, count = factor[i], min(band, n - i)
        copy(covariance[i], row)
        for k in range(1, min(band, i + 1)):
            add_scaled(row, 0, factor[i - k], k, count, -factor[i - k, k])
        if not row[0] > 1e-15 * covariance[i, 0]:
            return False
        scale = 1.0 / math.sqrt(row[0])
        for k in range(count):
            row[k] *= scale
    return True


@kernel
def _whiten_step(factor: np.ndarray, y: np.ndarray, z: np.ndarray) -> float:
    """Solve U'z = y, and return the squared norm of z."""
    n, band = factor.shape
    copy(y, z)
    for i in range(n):
        z[i] /= factor[i, 0]
        add_scaled(z, i + 1, factor[i], 1, min(band, n - i) - 1, -z[i])
    return compute_dot_product(z, z)


@kernel
def sample_row(state: CMAESState, index: int, x: np.ndarray) -> None:
    """Draw `samples[index]`, and write its image within the bounds to `x`."""
    vectors, sample, sigma = state.vectors, state.samples[index], state.scalars[0].sigma
    n, band = state.factor.shape
    for j in range(n):
        sample[j] = 0.0
    for j in range(n):
        add_scaled(sample, j, state.factor[j], 0, min(band, n - j), rng.normal(state.rng))  # (38), (39)
        sample[j] = vectors[MEAN, j] + sigma * vectors[SCALE, j] * sample[j]  # (40)
        x[j] = map_into_bounds(state.bounds, j, sample[j])


@kernel
def add_member(state: CMAESState, index: int, x: np.ndarray, f: float, violation: float) -> None:
    """Add `samples[index]` to this generation, or else `x` where that is not the sample's image."""
    scalars, vectors, keys, order = state.scalars[0], state.vectors, state.keys, state.order
    member = rank = scalars.member_count
    y = state.steps[member]
    for j in range(len(x)):
        value = state.samples[index, j]
        if map_into_bounds(state.bounds, j, value) != x[j]:
            value = map_from_bounds(state.bounds, j, x[j])
        y[j] = (value - vectors[MEAN, j]) / (scalars.sigma * vectors[SCALE, j])
    keys[member, SQUARED_NORM] = _whiten_step(state.factor, y, vectors[WHITENED])
    keys[member, OBJECTIVE] = f
    keys[member, VIOLATION] = violation = max(violation, scalars.slack)
    while rank > 0:
        other = order[rank - 1]
        if (
            keys[other, OBJECTIVE] <= f
            if keys[other, VIOLATION] == violation
            else keys[other, VIOLATION] < violation
        ):
            break
        order[rank] = other
        rank -= 1
    order[rank] = member
    scalars.member_count += 1


@kernel
def update_distribution(state: CMAESState) -> None:
    """Update the mean, the evolution paths, sigma and the covariance from a complete generation."""
    scalars, vectors, covariance = state.scalars[0], state.vectors, state.covariance
    parameters, mean_step, path = (
        state.parameters[scalars.level],
        vectors[MEAN_STEP],
        vectors[COVARIANCE_PATH],
    )
    n, band = covariance.shape
    for j in range(n):
        mean_step[j] = 0.0
        for k in range(band):
            covariance[j, k] *= parameters.covariance_decay  # (47)
    for rank in range(scalars.member_count):
        member, weight = state.order[rank], state.weights[parameters.first_weight + rank]
        y, squared_norm = state.steps[member], state.keys[member, SQUARED_NORM] + 1e-300
        if weight > 0.0:
            # A row from elsewhere may be far outside the distribution, so it is shortened (Hansen 2011).
            shrinkage = min(1.0, (parameters.expected_norm + 3.0) / math.sqrt(squared_norm))
            add_scaled(mean_step, 0, y, 0, n, weight * shrinkage)  # (41)
            weight *= shrinkage * shrinkage
        else:
            weight *= n / squared_norm  # (46)
        _add_outer_product(covariance, y, parameters.c_mu * weight)  # (47)
    _whiten_step(state.factor, mean_step, vectors[WHITENED])
    decay, sigma_path = 1.0 - parameters.c_sigma, vectors[SIGMA_PATH]
    for j in range(n):
        sigma_path[j] = decay * sigma_path[j] + parameters.sigma_path_gain * vectors[WHITENED, j]  # (43)
    scalars.path_variance = 1.0 + decay * decay * (scalars.path_variance - 1.0)
    norm_ratio = math.sqrt(compute_dot_product(sigma_path, sigma_path)) / parameters.expected_norm
    h_sigma = norm_ratio < (1.4 + 2.0 / (n + 1)) * math.sqrt(scalars.path_variance)
    sigma = scalars.sigma * math.exp(min(parameters.step_size_rate * (norm_ratio - 1.0), 1.0))  # (44)
    for j in range(n):
        path[j] += h_sigma * parameters.covariance_path_gain * mean_step[j] - parameters.c_c * path[j]  # (45)
        scale = vectors[SCALE, j]
        mean = vectors[MEAN, j] + scalars.sigma * scale * mean_step[j]  # (42)
        vectors[MEAN, j] = reflect_variable(state.bounds, j, mean)
        # A lower limit on the deviation of an integer variable keeps its neighbours within reach.
        min_deviation = parameters.min_integer_deviation * compute_integer_spacing(state.bounds, j, mean)
        scale *= max(1.0, min_deviation / (sigma * abs(scale) * math.sqrt(abs(covariance[j, 0]))))
        vectors[SCALE, j] = scale if vectors[MEAN, j] == mean else -scale  # reflects the whole distribution
    _add_outer_product(covariance, path, parameters.c_1)  # (47)
    scalars.sigma = sigma


@kernel
def _add_outer_product(covariance: np.ndarray, y: np.ndarray, weight: float) -> None:
    n, band = covariance.shape
    for i in range(n):
        add_scaled(covariance[i], 0, y, i, min(band, n - i), weight * y[i])
