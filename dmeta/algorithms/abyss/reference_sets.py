"""AbYSS's two reference sets: the fittest points, and those farthest from them."""

from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.operators.pareto import compare_dominance
from dmeta.operators.sorting import sort_indices
from dmeta.operators.spacing import compute_squared_distance, select_farthest_points
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row


class ReferenceSet(NamedTuple):
    members: Solutions
    is_new: np.ndarray  # whether each member is yet to be recombined
    size: np.ndarray

    @staticmethod
    def allocate(capacity: int, problem: Problem) -> ReferenceSet:
        return ReferenceSet(
            Solutions.blank(capacity, problem), np.zeros(capacity, bool), np.zeros(1, np.int64)
        )


class References(NamedTuple):
    fittest: ReferenceSet
    diverse: ReferenceSet
    last_distance: np.ndarray  # squared distance from the last diverse member to the others, at insertion
    scale: np.ndarray  # maps the start box to a unit cube, so that distances do not depend on units


@kernel
def _append_member(reference_set: ReferenceSet, points: Solutions, row: int) -> None:
    copy_row(points, row, reference_set.members, reference_set.size[0])
    reference_set.is_new[reference_set.size[0]] = True
    reference_set.size[0] += 1


@kernel
def _compute_min_distance(references: References, x: np.ndarray) -> float:
    nearest = np.inf
    for reference_set in (references.fittest, references.diverse):
        for i in range(reference_set.size[0]):
            nearest = min(nearest, compute_squared_distance(x, reference_set.members.x[i], references.scale))
    return nearest


@kernel
def compute_spea2_fitness(pool: Solutions, strength: np.ndarray, fitness: np.ndarray) -> None:
    """Compute the summed strength of each point's dominators, plus a density term below 1."""
    for i in range(len(fitness)):
        strength[i], nearest = 0, np.inf
        for j in range(len(fitness)):
            strength[i] += compare_dominance(pool, i, pool, j) > 0
            distance = 0.0
            for k in range(pool.f.shape[1]):
                distance += (pool.f[i, k] - pool.f[j, k]) ** 2
            if j != i and distance < nearest:
                nearest = distance
        fitness[i] = 1.0 / (2.0 + np.sqrt(nearest))
    for i in range(len(fitness)):
        for j in range(len(fitness)):
            fitness[i] += strength[j] * (compare_dominance(pool, j, pool, i) > 0)


@kernel(allocates=True)
def rebuild_sets(references: References, pool: Solutions, count: int) -> None:
    """Select both sets from the first `count` rows of `pool`."""
    fitness, order = np.empty(count), np.empty(count, np.int64)
    compute_spea2_fitness(pool, order, fitness)
    for i in range(count):
        order[i] = i
    sort_indices(fitness, order)
    fittest, diverse = references.fittest, references.diverse
    required_count = len(fittest.is_new) + len(diverse.is_new)
    select_farthest_points(pool.x, references.scale, order, len(fittest.is_new), required_count)
    fittest.size[0] = diverse.size[0] = 0
    for i in range(required_count):
        if i == required_count - 1:
            references.last_distance[0] = _compute_min_distance(references, pool.x[order[i]])
        _append_member(fittest if i < len(fittest.is_new) else diverse, pool, order[i])


@kernel
def update_sets(references: References, children: Solutions, row: int) -> bool:
    """Insert a child if it qualifies. Return True if it qualifies for the fittest set but that is full."""
    fittest = references.fittest
    members, kept_count, is_dominated, is_duplicate = fittest.members, 0, False, False
    for i in range(fittest.size[0]):
        comparison = compare_dominance(children, row, members, i)
        if comparison > 0:
            continue
        is_dominated |= comparison < 0
        is_equal = comparison == 0
        for k in range(members.f.shape[1]):
            is_equal &= members.f[i, k] == children.f[row, k]
        is_duplicate |= is_equal
        if kept_count < i:
            copy_row(members, i, members, kept_count)
            fittest.is_new[kept_count] = fittest.is_new[i]
        kept_count += 1
    fittest.size[0] = kept_count
    if is_duplicate:
        return False
    if is_dominated:
        _update_diverse_set(references, children, row)
    elif kept_count == len(fittest.is_new):
        return True
    else:
        _append_member(fittest, children, row)
    return False


@kernel
def _update_diverse_set(references: References, children: Solutions, row: int) -> None:
    """Apply jMetal's rule: a child that is nearer to both sets replaces the last member.

    The reverse rule lengthens recombination between restarts, which measurably slows convergence.
    """
    distance = _compute_min_distance(references, children.x[row])
    if distance < references.last_distance[0]:
        references.last_distance[0] = distance
        references.diverse.size[0] -= 1
        _append_member(references.diverse, children, row)
