"""Variation operators for permutations and categorical variables."""

import math
from typing import Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import copy, kernel
from dmeta.spaces import Categorical, Coding, Mixed, Permutation, Space

SWAP, REVERSE, INSERT_FORWARD, INSERT_BACKWARD = range(4)
MOVE_KIND_COUNT = 4


class MixedVariables(NamedTuple):
    """The integer and categorical variables of a `Mixed` space."""

    category_counts: np.ndarray  # 0 for a numeric variable
    discrete_indices: np.ndarray
    coding: Coding

    @staticmethod
    def from_space(space: Any) -> MixedVariables:
        coding = Coding(*(array.copy() for array in space.coding))
        return MixedVariables(space.category_counts.copy(), np.flatnonzero(coding.integer).copy(), coding)


@kernel
def draw_other_category(stream: np.ndarray, category: float, count: int) -> int:
    return (int(category + 0.5) + 1 + rng.below(stream, count - 1)) % count


@kernel
def mutate_variable(stream: np.ndarray, variables: MixedVariables, x: np.ndarray, j: int) -> None:
    """Give variable j another category, or move its integer by a heavy-tailed step that is usually 1."""
    coding = variables.coding
    if variables.category_counts[j]:
        x[j] = draw_other_category(stream, x[j], variables.category_counts[j])
        return
    value = np.floor((math.exp(x[j]) if coding.log[j] else x[j]) + 0.5)
    step = np.floor(1.0 / math.sqrt(1.0 - rng.uniform(stream)))
    value = min(max(value + (step if rng.below(stream, 2) else -step), coding.lower[j]), coding.upper[j])
    x[j] = math.log(value) if coding.log[j] else value


@kernel
def sample_permutation(stream: np.ndarray, x: np.ndarray) -> None:
    """Fill `x` with a uniformly random permutation."""
    for position in range(len(x)):
        x[position] = position
    rng.shuffle(stream, x)


@kernel
def apply_permutation_move(x: np.ndarray, kind: int, i: int, j: int) -> None:
    """Swap positions i and j, reverse the segment between them, or move the item at one to the other."""
    low, high = min(i, j), max(i, j)
    if kind == SWAP:
        x[low], x[high] = x[high], x[low]
    elif kind == REVERSE:
        for offset in range((high - low + 1) // 2):
            x[low + offset], x[high - offset] = x[high - offset], x[low + offset]
    else:
        source, target, step = (low, high, 1) if kind == INSERT_FORWARD else (high, low, -1)
        item = x[source]
        for position in range(source, target, step):
            x[position] = x[position + step]
        x[target] = item


class DiscreteVariables(NamedTuple):
    """What crossover and mutation need to know about permutations or categorical variables."""

    category_counts: np.ndarray  # 0 for a numeric variable; empty for permutations
    is_used: np.ndarray  # scratch, for each item of a permutation

    @staticmethod
    def from_space(space: Space) -> DiscreteVariables | None:
        """Return None if the space has neither."""
        if isinstance(space, Categorical | Mixed):
            return DiscreteVariables(space.category_counts.copy(), np.zeros(0, bool))
        if isinstance(space, Permutation):
            return DiscreteVariables(np.zeros(0, np.int64), np.zeros(space.size, bool))
        return None


@kernel
def sample_discrete(stream: np.ndarray, variables: DiscreteVariables, x: np.ndarray) -> None:
    """Draw a permutation, or the categorical variables of `x`."""
    if len(variables.is_used):
        sample_permutation(stream, x)
    for j in range(len(variables.category_counts)):
        if variables.category_counts[j]:
            x[j] = rng.below(stream, variables.category_counts[j])


@kernel
def _cross_order(
    stream: np.ndarray, is_used: np.ndarray, parent_a: np.ndarray, parent_b: np.ndarray, child: np.ndarray
) -> None:
    """Linear order crossover: a segment of `parent_a` keeps its positions, the rest `parent_b`'s order."""
    i, j = rng.below(stream, len(child)), rng.below(stream, len(child))
    start, stop = min(i, j), max(i, j) + 1
    for position in range(len(child)):
        is_used[int(parent_a[position])] = start <= position < stop
    position = 0
    for item in parent_b:
        if not is_used[int(item)]:
            position = stop if position == start else position
            child[position] = item
            position += 1


@kernel
def vary_discrete(
    stream: np.ndarray,
    variables: DiscreteVariables,
    parent_a: np.ndarray,
    parent_b: np.ndarray,
    child: np.ndarray,
    settings: Any,
) -> None:
    """Cross and mutate a permutation, or the categorical variables, whatever `child` holds for them."""
    is_crossing = rng.uniform(stream) < settings.crossover_probability
    if len(variables.is_used):
        copy(parent_a, child)
        if is_crossing:
            _cross_order(stream, variables.is_used, parent_a, parent_b, child)
        for i in range(len(child)):
            if rng.uniform(stream) < settings.mutation_probability:
                kind = rng.below(stream, MOVE_KIND_COUNT)
                apply_permutation_move(child, kind, i, rng.below(stream, len(child)))
    for j in range(len(variables.category_counts)):
        if variables.category_counts[j]:
            child[j] = parent_b[j] if is_crossing and rng.below(stream, 2) else parent_a[j]
            if rng.uniform(stream) < settings.mutation_probability:
                child[j] = draw_other_category(stream, child[j], variables.category_counts[j])
