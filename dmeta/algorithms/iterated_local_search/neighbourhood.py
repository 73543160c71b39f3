"""The elementary moves of a discrete space, enumerated cyclically so that a sweep tries each once."""

import math
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import kernel, record
from dmeta.operators.discrete import MOVE_KIND_COUNT, apply_permutation_move, sample_permutation
from dmeta.spaces import Categorical, Permutation, Space

# The least probability of a kind of permutation move, relative to the most successful kind.
MIN_KIND_WEIGHT = 0.03
KIND_MEMORY_SWEEPS = 4


class Neighbourhood(NamedTuple):
    """A move adds an offset to one variable, modulo its value count, or rearranges two positions."""

    value_counts: np.ndarray  # of each variable; empty for permutations
    moves: np.ndarray  # (move, (variable, offset)); empty for permutations
    first_moves: np.ndarray  # of each variable
    cursors: np.ndarray  # the last move of each kind
    trial_counts: np.ndarray  # of each kind, with exponential decay
    success_counts: np.ndarray
    scalars: np.ndarray

    @staticmethod
    def from_space(space: Space, seed: int) -> Neighbourhood:
        size, is_permutation = space.size, isinstance(space, Permutation)
        counts = np.full(0 if is_permutation else size, 2)
        if isinstance(space, Categorical):
            counts = space.category_counts.copy()
        pairs = [(variable, offset) for variable, count in enumerate(counts) for offset in range(1, count)]
        moves, first_moves = np.array(pairs, np.int64).reshape(-1, 2), np.cumsum(counts - 1) - (counts - 1)
        move_count = size * (size // 2) if is_permutation else len(moves)
        stride = int(0.618 * move_count) + 1  # spreads consecutive moves evenly
        while math.gcd(stride, max(move_count, 1)) > 1:
            stride += 1
        scalars = record(
            move_count=move_count,
            stride=stride,
            is_permutation=is_permutation,
            is_binary=bool((counts == 2).all()),
        )
        statistics = (np.ones(MOVE_KIND_COUNT), np.ones(MOVE_KIND_COUNT))
        cursors = np.random.default_rng(seed).integers(0, max(move_count, 1), MOVE_KIND_COUNT)
        return Neighbourhood(counts, moves, first_moves, cursors, *statistics, scalars)


@kernel
def sample_solution(neighbourhood: Neighbourhood, stream: np.ndarray, x: np.ndarray) -> None:
    if neighbourhood.scalars[0].is_permutation:
        sample_permutation(stream, x)
    for variable in range(len(neighbourhood.value_counts)):
        x[variable] = rng.below(stream, neighbourhood.value_counts[variable])


@kernel
def draw_move_kind(neighbourhood: Neighbourhood, stream: np.ndarray) -> int:
    """Draw a kind of permutation move, with a strong preference for those that have succeeded."""
    if not neighbourhood.scalars[0].is_permutation:
        return 0
    successes, trials, max_rate = neighbourhood.success_counts, neighbourhood.trial_counts, 0.0
    for kind in range(MOVE_KIND_COUNT):
        max_rate = max(max_rate, (successes[kind] + 1.0) / (trials[kind] + 1.0))
    while True:
        kind = rng.below(stream, MOVE_KIND_COUNT)
        ratio = (successes[kind] + 1.0) / (trials[kind] + 1.0) / max_rate
        if rng.uniform(stream) < MIN_KIND_WEIGHT + (ratio * ratio) * (ratio * ratio):
            return kind


@kernel
def record_trial(neighbourhood: Neighbourhood, kind: int, is_success: bool) -> None:
    neighbourhood.trial_counts[kind] += 1.0
    neighbourhood.success_counts[kind] += is_success
    if neighbourhood.trial_counts[kind] > KIND_MEMORY_SWEEPS * neighbourhood.scalars[0].move_count:
        for other in range(MOVE_KIND_COUNT):
            neighbourhood.trial_counts[other] *= 0.75
            neighbourhood.success_counts[other] *= 0.75


@kernel
def advance_cursor(neighbourhood: Neighbourhood, kind: int) -> int:
    """Return the next move of this kind."""
    scalars = neighbourhood.scalars[0]
    neighbourhood.cursors[kind] = (neighbourhood.cursors[kind] + scalars.stride) % scalars.move_count
    return neighbourhood.cursors[kind]


@kernel
def apply_move(neighbourhood: Neighbourhood, x: np.ndarray, kind: int, move: int) -> None:
    if neighbourhood.scalars[0].is_permutation:
        position = move % len(x)
        apply_permutation_move(x, kind, position, (position + 1 + move // len(x)) % len(x))
    else:
        variable, offset = neighbourhood.moves[move, 0], neighbourhood.moves[move, 1]
        x[variable] = (x[variable] + offset) % neighbourhood.value_counts[variable]


@kernel
def apply_random_moves(neighbourhood: Neighbourhood, stream: np.ndarray, x: np.ndarray, count: int) -> None:
    """Apply `count` random moves. From one move per variable, sample a new solution."""
    move_count = neighbourhood.scalars[0].move_count
    if count >= min(len(x), move_count):
        sample_solution(neighbourhood, stream, x)
        return
    for _ in range(count):
        apply_move(neighbourhood, x, draw_move_kind(neighbourhood, stream), rng.below(stream, move_count))
