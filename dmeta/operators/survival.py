"""The population of the NSGA-II family and its survivor selection."""

from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.operators.pareto import sort_by_rank_and_crowding
from dmeta.solutions import Solutions, copy_row
from dmeta.spaces import Real, Space


class Population(NamedTuple):
    members: Solutions
    rank: np.ndarray  # each member's front, from 0
    crowding: np.ndarray
    origin: np.ndarray  # each member's row among the latest candidates, or -1 if it is older
    member_count: np.ndarray  # one element; migrants may arrive before the initial population
    min_duplicate_count: np.ndarray  # one element; see `sort_by_rank_and_crowding`

    @staticmethod
    def from_members(members: Solutions, space: Space | None = None) -> Population:
        """Return an empty population that uses `members` as its storage.

        On a continuous `space` a few duplicates are unchanged copies, and survival stays as published. Only
        many indicate a discrete front.
        """
        size, is_continuous = len(members.x), isinstance(space, Real) and not space.integer.any()
        columns = (np.zeros(size, np.int64), np.zeros(size), np.full(size, -1), np.zeros(1, np.int64))
        return Population(members, *columns, np.array([size // 2 if is_continuous else 0]))


@kernel
def _copy_to_table(solutions: Solutions, count: int, table: np.ndarray, offset: int) -> None:
    for row in range(count):
        table[0, offset + row] = solutions.violation[row]
        for k in range(solutions.f.shape[1]):
            table[k + 1, offset + row] = solutions.f[row, k]


@kernel(allocates=True)
def build_table(population: Population, candidates: Solutions) -> np.ndarray:
    """Return the table of `dmeta.operators.pareto`, with the members and then `candidates` as columns."""
    old_count = population.member_count[0]
    table = np.empty((1 + candidates.f.shape[1], old_count + len(candidates.x)))
    _copy_to_table(population.members, old_count, table, 0)
    _copy_to_table(candidates, len(candidates.x), table, old_count)
    return table


@kernel(allocates=True)
def select_survivors(population: Population, candidates: Solutions) -> None:
    """Keep the best of the members and `candidates`, by front and then by crowding distance."""
    table = build_table(population, candidates)
    count = table.shape[1]
    order, rank, crowding = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count)
    survivor_count = min(count, len(population.rank))
    sort_by_rank_and_crowding(table, survivor_count, order, rank, crowding, population.min_duplicate_count[0])
    replace_members(population, candidates, order[:survivor_count], rank, crowding)


@kernel
def replace_members(
    population: Population,
    candidates: Solutions,
    survivors: np.ndarray,
    rank: np.ndarray,
    crowding: np.ndarray,
) -> None:
    """Copy surviving candidates to the rows of discarded members. Surviving members keep their rows."""
    old_count = population.member_count[0]
    population.member_count[0] = len(survivors)
    for row in range(len(survivors)):
        population.origin[row] = 0
    for i in range(len(survivors)):
        if survivors[i] < old_count:
            population.origin[survivors[i]] = -1
    free_row = 0
    for i in range(len(survivors)):
        row = point = survivors[i]
        if point >= old_count:
            while population.origin[free_row] < 0:
                free_row += 1
            row, free_row = free_row, free_row + 1
            copy_row(candidates, point - old_count, population.members, row)
            population.origin[row] = point - old_count
        population.rank[row], population.crowding[row] = rank[point], crowding[point]
