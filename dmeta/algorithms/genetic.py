"""The baseline genetic algorithm of González et al. (2022), with CellNOptR's settings."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.base import Algorithm
from dmeta.errors import InputError, require_between, require_count
from dmeta.jit import kernel, record
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row, is_better
from dmeta.spaces import Binary


class GeneticState(NamedTuple):
    members: Solutions
    order: np.ndarray  # members' rows, best first
    mating_pool: np.ndarray
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def _sort_members(state: GeneticState) -> None:
    order = state.order
    for i in range(1, len(order)):
        row, index = order[i], i
        while index > 0 and is_better(state.members, row, state.members, order[index - 1]):
            order[index] = order[index - 1]
            index -= 1
        order[index] = row


@kernel
def ask(state: GeneticState, x: np.ndarray, progress: float) -> int:
    scalars, size = state.scalars[0], len(state.order)
    scalars.key = rng.bits(state.rng)
    if scalars.generation == 0:
        return size
    # Stochastic universal sampling. The linear weights sum to `size`, so the pointers are 1 apart.
    offset, cumulative_weight, drawn_count = rng.uniform(state.rng), 0.0, 0
    for rank in range(size):
        cumulative_weight += scalars.pressure - 2.0 * (scalars.pressure - 1.0) * rank / (size - 1)
        while drawn_count < size and (drawn_count + offset < cumulative_weight or rank == size - 1):
            state.mating_pool[drawn_count] = state.order[rank]
            drawn_count += 1
    return size - scalars.elite


@kernel
def build(state: GeneticState, x: np.ndarray, start: int, stop: int) -> None:
    scalars, size = state.scalars[0], x.shape[1]
    flip_threshold = np.uint64(min(scalars.mutations / size, 1.0) * 2.0**53)
    for row in range(start, stop):
        row_key, child = rng.mix(scalars.key, row), x[row]
        parent_a = state.members.x[state.mating_pool[rng.mix(row_key, size) % np.uint64(len(state.order))]]
        parent_b = state.members.x[
            state.mating_pool[rng.mix(row_key, size + 1) % np.uint64(len(state.order))]
        ]
        for i in range(size):
            word = rng.mix(row_key, i)
            random_bit = np.uint8(word & np.uint64(1))
            if scalars.generation == 0:
                child[i] = random_bit | (row == 0)
            else:
                child[i] = (parent_a[i] if random_bit else parent_b[i]) ^ (
                    word >> np.uint64(11) < flip_threshold
                )


@kernel
def tell(state: GeneticState, children: Solutions, progress: float) -> None:
    survivor_count = len(state.order) - len(children.x)
    for row in range(len(children.x)):
        copy_row(children, row, state.members, state.order[survivor_count + row])
    _sort_members(state)
    state.scalars[0].generation += 1


@kernel
def absorb(state: GeneticState, migrants: Solutions) -> None:
    for row in range(len(migrants.x)):
        if is_better(migrants, row, state.members, state.order[0]):
            copy_row(migrants, row, state.members, state.order[-1])
            _sort_members(state)


@dataclasses.dataclass(frozen=True)
class Genetic(Algorithm):
    """Genetic algorithm for binary spaces: linear ranking, uniform crossover, bit flips and elitism.

    The best member's selection weight is `pressure` times the mean. A child has `mutations` bits flipped on
    average. The `elite` best survive unchanged. With `local_search` the problem's own local search, if it has
    one, improves each generation's best child.
    """

    population: int = 50
    elite: int = 5
    pressure: float = 1.2
    mutations: float = 0.5
    local_search: bool = True

    spaces = (Binary,)
    migrations = history.GENETIC
    ask = staticmethod(ask)
    build = staticmethod(build)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        if require_count("population", self.population, 2) <= require_count("elite", self.elite, 0):
            raise InputError(f"elite ({self.elite}) must be smaller than population ({self.population}).")
        require_between("pressure", self.pressure, 1, 2)
        require_between("mutations", self.mutations, 0, np.inf)

    def batch_size(self, problem: Problem) -> int:
        return int(self.population)

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> GeneticState:
        size = self.batch_size(problem)
        scalars = record(
            elite=int(self.elite),
            pressure=float(self.pressure),
            mutations=float(self.mutations),
            key=np.uint64(0),
            generation=0,
        )
        return GeneticState(
            Solutions.blank(size, problem), np.arange(size), np.arange(size), rng.stream(seed), scalars
        )
