"""The steps of `AntColony` on permutations: the MAX-MIN ant system of Stützle and Hoos (2000)."""

from typing import Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms.evaporation import compute_evaporation
from dmeta.jit import kernel, record
from dmeta.operators.discrete import MOVE_KIND_COUNT, apply_permutation_move
from dmeta.operators.visited import VisitedSet, mark_visited
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row, find_best_row, is_better

ITERATION_BEST, RESTART_BEST, GLOBAL_BEST = range(3)
# With a heuristic, an item has trails to its most desirable successors, and spare ones for any others.
NEAREST_COUNT, SPARE_COUNT = 12, 4
MIN_HEURISTIC = 1e-15
MAX_MUTATIONS = 2**20


class PermutationColonyState(NamedTuple):
    """A row of the first three arrays is a position or, with `by_successor`, the preceding item."""

    candidates: np.ndarray
    trails: np.ndarray  # as a fraction of the upper limit
    weights: np.ndarray  # trail * heuristic^2
    heuristic: np.ndarray  # (item, successor), at most 1; empty if there is none
    best: Solutions
    unused_items: np.ndarray  # scratch: the first entries are the items that an ant has not chosen
    item_indices: np.ndarray  # scratch: the inverse of `unused_items`
    visited: VisitedSet
    rng: np.ndarray
    scalars: np.ndarray


def _normalise_heuristic(heuristic: np.ndarray) -> np.ndarray:
    scale = heuristic.max(axis=1, keepdims=True, where=np.isfinite(heuristic), initial=np.finfo(float).tiny)
    return np.clip(heuristic / scale / 10, MIN_HEURISTIC, 1).astype(np.float32)


def create_state(problem: Problem, seed: int, **settings: Any) -> PermutationColonyState:
    space: Any = problem.space
    size, has_heuristic = space.size, space.heuristic is not None
    heuristic = _normalise_heuristic(space.heuristic) if has_heuristic else np.empty((0, 0), np.float32)
    candidates = np.tile(np.arange(size), (size, 1))
    if has_heuristic:
        candidates = np.argsort(-heuristic, kind="stable")[:, : NEAREST_COUNT + SPARE_COUNT].copy()
    scalars = record(
        **settings,
        **dict.fromkeys(("iteration", "ant_count", "stall_count", "restarts"), 0),
        by_successor=has_heuristic or space.cyclic,
        is_cyclic=space.cyclic,
        is_symmetric=space.cyclic and np.array_equal(space.heuristic, np.transpose(space.heuristic)),
        needs_reset=True,
        # Local search repairs an ant's deviations from the best solution, so it can afford more of them.
        min_trail=0.5 / size / (1 if settings["has_local_search"] else candidates.shape[1]),
    )
    trails, best, items = np.ones(candidates.shape), Solutions.blank(3, problem), np.arange(size)
    visited = VisitedSet.allocate(space, seed)
    return PermutationColonyState(
        candidates,
        trails,
        trails.copy(),
        heuristic,
        best,
        items,
        items.copy(),
        visited,
        rng.stream(seed),
        scalars,
    )


@kernel
def _choose_item(state: PermutationColonyState, row: int, unused_count: int) -> int:
    """Draw an unused candidate in proportion to its weight, or else take the most desirable unused item."""
    candidates, weights, indices, total = state.candidates, state.weights, state.item_indices, 0.0
    for slot in range(candidates.shape[1]):
        total += weights[row, slot] * (indices[candidates[row, slot]] < unused_count)
    if total > 0.0:
        threshold, cumulative = rng.uniform(state.rng) * total, 0.0
        for slot in range(candidates.shape[1]):
            cumulative += weights[row, slot] * (indices[candidates[row, slot]] < unused_count)
            if cumulative > threshold:
                return candidates[row, slot]
    item = state.unused_items[0]
    for index in range(1, unused_count if len(state.heuristic) else 0):
        if state.heuristic[row, state.unused_items[index]] > state.heuristic[row, item]:
            item = state.unused_items[index]
    return item


@kernel
def _evaporate_trails(state: PermutationColonyState, rho: float) -> None:
    """Evaporate down to the lower limit, or reset the trails if that is due, and update the weights."""
    scalars = state.scalars[0]
    min_trail = 1.0 if scalars.needs_reset else scalars.min_trail
    scalars.needs_reset = False
    for row in range(len(state.trails)):
        for slot in range(state.trails.shape[1]):
            state.trails[row, slot] = max((1.0 - rho) * state.trails[row, slot], min_trail)
            _update_weight(state, row, slot)


@kernel(forceinline=True)
def _update_weight(state: PermutationColonyState, row: int, slot: int) -> None:
    desirability = float(state.heuristic[row, state.candidates[row, slot]]) if len(state.heuristic) else 1.0
    state.weights[row, slot] = state.trails[row, slot] * desirability * desirability


@kernel
def _deposit_on_trail(state: PermutationColonyState, row: int, item: int, rho: float) -> None:
    """An item that is no candidate replaces the spare candidate with the weakest trail."""
    trails, slot = state.trails, state.trails.shape[1] - 1
    for other in range(trails.shape[1]):
        if state.candidates[row, other] == item:
            slot = other
            break
        if other >= NEAREST_COUNT and trails[row, other] < trails[row, slot]:
            slot = other
    state.candidates[row, slot] = item
    trails[row, slot] = min(trails[row, slot] + rho, 1.0)
    _update_weight(state, row, slot)


@kernel
def construct_ant(state: PermutationColonyState, x: np.ndarray) -> None:
    """Write a permutation to `x`. One that has been proposed before is mutated until it is new."""
    scalars, unused, indices, size = state.scalars[0], state.unused_items, state.item_indices, len(x)
    if scalars.needs_reset:
        _evaporate_trails(state, 0.0)
    start = item = rng.below(state.rng, size)
    if (
        not scalars.is_cyclic
        and state.best.violation[RESTART_BEST] < np.inf
        and rng.uniform(state.rng) < 0.75
    ):
        item = state.best.x[RESTART_BEST, 0]  # no trail leads to the first item
    for step in range(size):
        position = step if scalars.by_successor else (start + step) % size
        if step or not scalars.by_successor:
            item = _choose_item(state, item if scalars.by_successor else position, size - step)
        x[position], index, last = item, indices[item], size - step - 1
        unused[index], unused[last] = unused[last], item
        indices[unused[index]], indices[item] = index, last
    for _ in range(MAX_MUTATIONS):
        if mark_visited(state.visited, x):
            return
        kind = rng.below(state.rng, MOVE_KIND_COUNT)
        apply_permutation_move(x, kind, rng.below(state.rng, size), rng.below(state.rng, size))


@kernel
def _update_best(state: PermutationColonyState, ants: Solutions, row: int) -> None:
    if is_better(ants, row, state.best, RESTART_BEST):
        copy_row(ants, row, state.best, RESTART_BEST)
        state.scalars[0].stall_count = 0
    if is_better(ants, row, state.best, GLOBAL_BEST):
        copy_row(ants, row, state.best, GLOBAL_BEST)


@kernel
def _finish_iteration(state: PermutationColonyState) -> None:
    scalars, best = state.scalars[0], state.best
    scalars.iteration += 1
    scalars.stall_count += 1
    _update_best(state, best, np.int64(ITERATION_BEST))
    stall_count, restart = scalars.stall_count, scalars.restart
    interval = 5 if 4 * stall_count < restart else 3 if 2 * stall_count < restart else 2
    depositor = ITERATION_BEST if scalars.iteration % interval else RESTART_BEST
    if 2 * stall_count > restart and depositor == RESTART_BEST:
        depositor = GLOBAL_BEST
    if best.violation[depositor] < np.inf:
        rho, x = compute_evaporation(scalars), best.x[depositor]
        _evaporate_trails(state, rho)
        for position in range(scalars.by_successor and not scalars.is_cyclic, len(x)):
            _deposit_on_trail(state, x[position - 1] if scalars.by_successor else position, x[position], rho)
            if scalars.is_symmetric:
                _deposit_on_trail(state, x[position], x[position - 1], rho)
    best.f[ITERATION_BEST, 0] = best.violation[ITERATION_BEST] = np.inf
    if stall_count > restart:
        best.f[RESTART_BEST, 0] = best.violation[RESTART_BEST] = np.inf
        scalars.needs_reset, scalars.stall_count = True, 0
        scalars.restarts += 1


@kernel
def ask(state: PermutationColonyState, x: np.ndarray, progress: float) -> int:
    """Local search improves one row of a batch, so with it each ant after the first iteration is a batch."""
    scalars = state.scalars[0]
    count = 1 if scalars.has_local_search and scalars.iteration else len(x)
    for row in range(count):
        construct_ant(state, x[row])
    return count


@kernel
def tell(state: PermutationColonyState, ants: Solutions, progress: float) -> None:
    scalars, row = state.scalars[0], find_best_row(ants)
    if is_better(ants, row, state.best, ITERATION_BEST):
        copy_row(ants, row, state.best, ITERATION_BEST)
    scalars.ant_count += len(ants.x)
    if scalars.ant_count >= scalars.ants:
        scalars.ant_count = 0
        _finish_iteration(state)


@kernel
def absorb(state: PermutationColonyState, migrants: Solutions) -> None:
    row = find_best_row(migrants)
    if is_better(migrants, row, state.best, GLOBAL_BEST):
        _update_best(state, migrants, row)
