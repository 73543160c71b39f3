"""An external population: the best of all evaluated points, for algorithms whose own selection loses some."""

from copy import deepcopy
from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.operators.survival import Population, select_survivors
from dmeta.solutions import Solutions, copy_row
from dmeta.spaces import Space


class ExternalPopulation(NamedTuple):
    """Points are buffered and sorted in bulk, so the cost of each barely depends on the capacity."""

    population: Population
    pending: Solutions
    pending_count: np.ndarray

    @staticmethod
    def allocate(capacity: int, space: Space, objective_count: int) -> ExternalPopulation:
        """With a `capacity` of 0 it stores nothing."""
        members = Solutions(
            np.zeros((capacity, space.size)),
            np.full((capacity, objective_count), np.inf),
            np.full(capacity, np.inf),
        )
        return ExternalPopulation(Population.from_members(members), deepcopy(members), np.zeros(1, np.int64))

    def select_front(self) -> Solutions:
        """Return the best points by front and crowding distance, including the pending ones."""
        population = deepcopy(self.population)
        if self.pending_count[0]:
            select_survivors(population, self.pending.take(slice(self.pending_count[0])))
        return population.members

    def complete_front(self, front: Solutions) -> Solutions:
        """Return all known non-dominated points if the distinct ones fit the capacity, otherwise `front`."""
        capacity, pending = len(self.pending.x), self.pending.take(slice(self.pending_count[0]))
        if not capacity:
            return front
        union = Solutions.join([front, self.population.members, pending]).non_dominated()
        is_duplicate = np.zeros(len(union.x), bool)
        is_duplicate[1:] = (union.f[1:] == union.f[:-1]).all(axis=1)
        if (~is_duplicate).sum() > capacity:
            return front
        return union.take(np.argsort(is_duplicate, kind="stable")[:capacity])


@kernel
def append_point(external: ExternalPopulation, points: Solutions, row: int) -> None:
    """Buffer row `row` of `points`, and run the selection once the buffer is full."""
    capacity = len(external.pending.x)
    if capacity:
        copy_row(points, row, external.pending, external.pending_count[0])
        external.pending_count[0] += 1
        if external.pending_count[0] == capacity:
            select_survivors(external.population, external.pending)
            external.pending_count[0] = 0
