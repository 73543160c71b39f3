"""Detect progress anywhere on a front, for the stall rule.

For each of a fixed set of weight vectors it keeps the evaluated point of minimum Tchebycheff cost. These
costs only decrease, whereas the front of a converged population keeps changing.
"""

from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.problem import Problem

WEIGHT_COUNT = 64
# The smallest significant gain, as a fraction of the distance between WEIGHT_COUNT evenly spaced points.
SPACING_FRACTION = 0.05
# Beyond this count the tolerance grows with the evaluations, so that undeclared noise cannot prevent a stall.
FIXED_TOLERANCE_EVALUATIONS = 250_000
# A front that shrinks to a point is measured against this fraction of each objective's total decrease.
MIN_RELATIVE_SCALE = 1e-3


class FrontProgress(NamedTuple):
    weights: np.ndarray  # (objective, weight vector)
    incumbents: np.ndarray  # (objective, weight vector): the objectives of the point of minimum cost
    costs: np.ndarray  # of the incumbents; infinite before the first point
    baseline_costs: np.ndarray  # `costs` at the last significant gain
    candidate_costs: np.ndarray  # scratch
    origin: np.ndarray
    scale: np.ndarray

    @staticmethod
    def allocate(problem: Problem) -> FrontProgress:
        """Use no weight vectors for one objective, or for noisy ones, whose minimum costs never converge."""
        size = problem.objectives
        count = WEIGHT_COUNT if size > 1 and not problem.noisy else 0
        weights = np.random.default_rng(0).random((size, count))
        return FrontProgress(
            weights=weights / weights.max(axis=0),
            incumbents=np.zeros((size, count)),
            costs=np.full(count, np.inf),
            baseline_costs=np.full(count, np.inf),
            candidate_costs=np.full(count, np.inf),
            origin=np.zeros(size),
            scale=np.ones(size),
        )


@kernel
def reset_front_progress(progress: FrontProgress, f: np.ndarray) -> None:
    """Make the point `f` the incumbent of every weight vector."""
    for i in range(len(progress.costs)):
        progress.costs[i] = progress.baseline_costs[i] = 0.0
        for k in range(len(f)):
            progress.origin[k] = progress.incumbents[k, i] = f[k]


@kernel
def update_front_progress(
    progress: FrontProgress, f: np.ndarray, ideal: np.ndarray, first_f: np.ndarray, evaluations: int
) -> bool:
    """Record the point `f`, which `ideal` already includes. Return whether the front gained significantly."""
    is_improved, is_extreme = _update_incumbents(progress, f), False
    for k in range(len(f)):
        is_extreme |= f[k] == ideal[k]
    is_significant = is_improved and _consume_gain(progress, evaluations)
    if is_improved or is_extreme:
        _rescale_costs(progress, f, ideal, first_f)
    return is_significant


@kernel
def _update_incumbents(progress: FrontProgress, f: np.ndarray) -> bool:
    """Return whether the point `f` replaced an incumbent."""
    costs, candidate_costs = progress.costs, progress.candidate_costs
    for i in range(len(costs)):
        candidate_costs[i] = -np.inf
    for k in range(len(f)):
        weights, value = progress.weights[k], (f[k] - progress.origin[k]) / progress.scale[k]
        for i in range(len(costs)):
            cost = weights[i] * value
            candidate_costs[i] = cost if cost > candidate_costs[i] else candidate_costs[i]
    improved_count = 0
    for i in range(len(costs)):
        improved_count += candidate_costs[i] < costs[i]
    if not improved_count:
        return False
    for i in range(len(costs)):
        if candidate_costs[i] < costs[i]:
            costs[i] = candidate_costs[i]
            for k in range(len(f)):
                progress.incumbents[k, i] = f[k]
    return True


@kernel
def _consume_gain(progress: FrontProgress, evaluations: int) -> bool:
    """Return whether the root mean square gain is significant, and if so move the baseline."""
    count, squared_gain = len(progress.costs), 0.0
    for i in range(count):
        squared_gain += (progress.baseline_costs[i] - progress.costs[i]) ** 2
    spacing = count ** (-1.0 / (len(progress.scale) - 1))
    tolerance = SPACING_FRACTION * spacing * max(1.0, evaluations / FIXED_TOLERANCE_EVALUATIONS)
    if squared_gain <= count * tolerance**2:
        return False
    for i in range(count):
        progress.baseline_costs[i] = progress.costs[i]
    return True


@kernel
def _rescale_costs(progress: FrontProgress, f: np.ndarray, ideal: np.ndarray, first_f: np.ndarray) -> None:
    """Map the incumbents' range to about [0, 1]. Small changes are ignored, so that the costs converge."""
    is_changed = False
    for k in range(len(f)):
        extent = 0.0
        for i in range(len(progress.costs)):
            extent = max(extent, progress.incumbents[k, i] - ideal[k])
        if extent == 0:
            extent = f[k] - ideal[k]
        if first_f[k] < np.inf:  # a migrant may precede the first successful evaluation
            extent = max(extent, MIN_RELATIVE_SCALE * (first_f[k] - ideal[k]))
        is_current = 0.5 < extent / progress.scale[k] < 2.0 and progress.origin[k] - ideal[k] < 0.1 * extent
        if extent > 0 and not is_current:
            progress.origin[k], progress.scale[k], is_changed = ideal[k], extent, True
    if not is_changed:
        return
    for i in range(len(progress.costs)):
        cost = -np.inf
        for k in range(len(f)):
            value = (progress.incumbents[k, i] - progress.origin[k]) / progress.scale[k]
            cost = max(cost, progress.weights[k, i] * value)
        progress.costs[i] = progress.baseline_costs[i] = cost
    _update_incumbents(progress, f)
