"""The state of the search, and the choice of its next episode: a descent, or a pass of recombination."""

from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms.iterated_local_search.linkage import Linkage, add_to_pool, build_tree
from dmeta.algorithms.iterated_local_search.neighbourhood import Neighbourhood, apply_move, apply_random_moves
from dmeta.jit import copy, kernel
from dmeta.operators.visited import VisitedSet
from dmeta.solutions import Solutions, copy_row, is_better

# Rows of `points`. CURRENT is the best of this episode, INCUMBENT the local optimum that is perturbed, and
# ELITE the best since the last restart. The others hold the bases, from which recent proposals were made.
CURRENT, INCUMBENT, ELITE, FIRST_BASE = range(4)
BASE_COUNT = 16
# Kinds of episode: a descent from a random solution or from the perturbed incumbent, and recombination.
EXPLORATION, PERTURBATION, MIXING = range(3)

# For each kind, the sweeps for which it may continue on a plateau.
PLATEAU_SWEEPS = (2, 4, 1)
# A descent on permutations ends after this many unsuccessful moves for each pair of positions.
PERMUTATION_SWEEPS = 1.5
# The share of the evaluations that exploration and mixing get.
MIN_SHARE, INITIAL_SHARE, MAX_SHARE = 0.15, 0.4, 0.85
MIN_POOL_SIZE = 3
# After this many unsuccessful perturbations, a worse local optimum becomes the incumbent.
MAX_REJECTIONS = 3
MIN_STALL_SWEEPS = 100
# Without and with constraints: how often a perturbation is a single move, and the most candidates for it.
SINGLE_MOVE_PROBABILITY, TOURNAMENT_SIZE = (0.7, 0.95), (16, 4)
# Most neighbours of a constrained local optimum are infeasible, so a failed scan is seldom worth a descent.
CONSTRAINED_DESCENT_PROBABILITY = 0.05


class SearchState(NamedTuple):
    points: Solutions
    merged: np.ndarray  # CURRENT with the other successful moves from its base
    move_costs: (
        np.ndarray
    )  # (CURRENT or INCUMBENT, move): the last observed change of f; infinite if unknown or 0
    tags: np.ndarray  # of the rows of the batch
    neighbourhood: Neighbourhood
    linkage: Linkage
    visited: VisitedSet
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def clear_score(points: Solutions, row: int) -> None:
    points.f[row, 0] = points.violation[row] = np.inf


@kernel
def start_episode(state: SearchState, episode_kind: int, is_scanning: bool) -> None:
    """Start from CURRENT. A scan tries every neighbour before it moves, unless one ties with INCUMBENT."""
    scalars = state.scalars[0]
    scalars.episode += 1
    scalars.episode_kind, scalars.episode_start = episode_kind, scalars.proposal_count
    scalars.is_scanning, scalars.is_base_outdated, scalars.has_merged = is_scanning, True, True
    scalars.moves_since_change = scalars.moves_since_improvement = scalars.linked_move_count = 0
    scalars.sweep_length = state.neighbourhood.scalars[0].move_count
    if episode_kind == MIXING:
        scalars.sweep_length = 2 * len(state.merged)
    elif state.neighbourhood.scalars[0].is_permutation:
        scalars.sweep_length = int(scalars.sweep_length * PERMUTATION_SWEEPS)
    copy(state.points.x[CURRENT], state.merged)


@kernel
def update_elite(state: SearchState, solutions: Solutions, row: int) -> bool:
    """If `row` is better than ELITE, make it ELITE and INCUMBENT. Return whether it is."""
    if not is_better(solutions, row, state.points, ELITE):
        return False
    copy_row(solutions, row, state.points, ELITE)
    copy_row(solutions, row, state.points, INCUMBENT)
    scalars = state.scalars[0]
    scalars.elite_time, scalars.rejection_count = scalars.proposal_count, 0
    return True


@kernel
def _finish_episode(state: SearchState) -> None:
    """Accept or reject the episode's result, and shift effort to the kind of episode that improved ELITE."""
    scalars, points = state.scalars[0], state.points
    is_perturbation, had_elite = scalars.episode_kind == PERTURBATION, points.violation[ELITE] < np.inf
    share, cost = scalars.exploration_share, scalars.proposal_count - scalars.episode_start
    scalars.exploration_credit += cost * share if is_perturbation else cost * (share - 1.0) * had_elite
    is_accepted = update_elite(state, points, np.int64(CURRENT))
    if is_accepted and had_elite:
        scalars.exploration_share = (share + (MIN_SHARE if is_perturbation else MAX_SHARE)) / 2
    if scalars.episode_kind == EXPLORATION:
        add_to_pool(state.linkage, points.x[CURRENT])
    elif not is_accepted:
        scalars.rejection_count += is_perturbation
        is_as_feasible = points.violation[CURRENT] <= points.violation[INCUMBENT]
        is_forced = is_perturbation and is_as_feasible and scalars.rejection_count > MAX_REJECTIONS
        is_accepted = is_forced or not is_better(points, INCUMBENT, points, CURRENT)
    if is_accepted:
        scalars.rejection_count = 0
        copy_row(points, CURRENT, points, INCUMBENT)
        if not is_better(points, ELITE, points, CURRENT):
            copy_row(points, CURRENT, points, ELITE)
        if scalars.episode_kind != MIXING:
            copy(state.move_costs[CURRENT], state.move_costs[INCUMBENT])


@kernel
def _restart_if_stalled(state: SearchState) -> None:
    """Move ELITE to the pool once it has not improved for as long as it took to find."""
    scalars, points = state.scalars[0], state.points
    min_stall = MIN_STALL_SWEEPS * state.neighbourhood.scalars[0].move_count
    stall_limit = max(scalars.elite_time - scalars.restart_time, min_stall)
    if scalars.proposal_count - scalars.elite_time > stall_limit and points.violation[ELITE] < np.inf:
        add_to_pool(state.linkage, points.x[ELITE])
        clear_score(points, ELITE)
        scalars.restart_time = scalars.proposal_count
        scalars.restarts += 1


@kernel
def _perturb_incumbent(state: SearchState) -> None:
    """Apply one of the least costly moves, or a heavy-tailed number of random moves."""
    points, costs, scalars = state.points, state.move_costs[INCUMBENT], state.scalars[0]
    copy(points.x[INCUMBENT], points.x[CURRENT])
    clear_score(points, CURRENT)
    variant = int(scalars.has_constraints)
    is_single_move = len(costs) > 0 and rng.uniform(state.rng) < SINGLE_MOVE_PROBABILITY[variant]
    if is_single_move:
        move = rng.below(state.rng, len(costs))
        for _ in range(rng.below(state.rng, TOURNAMENT_SIZE[variant])):
            other = rng.below(state.rng, len(costs))
            move = other if costs[other] < costs[move] else move
        scalars.perturbation_cost, costs[move] = costs[move], np.inf
        apply_move(state.neighbourhood, points.x[CURRENT], np.int64(0), move)
    else:
        count = int(2.0 / np.sqrt(1.0 - rng.uniform(state.rng)))
        apply_random_moves(state.neighbourhood, state.rng, points.x[CURRENT], count)
    start_episode(state, PERTURBATION, is_single_move)


@kernel
def _advance_episode(state: SearchState) -> bool:
    """Turn a finished scan into a descent. Return whether the episode has ended."""
    scalars, points = state.scalars[0], state.points
    pending_count = scalars.proposal_count - scalars.result_count
    is_exhausted = scalars.moves_since_change >= scalars.sweep_length + pending_count
    if not scalars.is_scanning:
        max_moves = PLATEAU_SWEEPS[scalars.episode_kind] * (scalars.sweep_length + pending_count)
        return is_exhausted or scalars.moves_since_improvement >= max_moves
    if is_better(points, INCUMBENT, points, CURRENT):
        if not is_exhausted:
            return False
        if scalars.has_constraints and rng.uniform(state.rng) > CONSTRAINED_DESCENT_PROBABILITY:
            clear_score(points, CURRENT)
            return True
    scalars.is_scanning, scalars.is_base_outdated = False, True
    scalars.moves_since_change = scalars.moves_since_improvement = 0
    return False


@kernel
def update_episode(state: SearchState) -> None:
    """End the episode if it has reached a local optimum, and start the next."""
    if not _advance_episode(state):
        return
    _finish_episode(state)
    _restart_if_stalled(state)
    scalars, points, linkage = state.scalars[0], state.points, state.linkage
    has_elite, uses_pool = points.violation[ELITE] < np.inf, linkage.pool.shape[1] > 1
    has_new_member = scalars.episode_kind == EXPLORATION and linkage.scalars[0].pool_size >= MIN_POOL_SIZE
    if has_elite and uses_pool and has_new_member:
        copy_row(points, ELITE, points, CURRENT)
        build_tree(linkage, state.rng, points.x[CURRENT])
        start_episode(state, MIXING, False)
    elif not has_elite or (uses_pool and scalars.exploration_credit > 0.0):
        clear_score(points, CURRENT)
        start_episode(state, EXPLORATION, False)
    else:
        _perturb_incumbent(state)
