"""NSGA-II (Deb et al. 2002)."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.base import Algorithm
from dmeta.errors import InputError, require_count
from dmeta.jit import kernel, record
from dmeta.operators.discrete import DiscreteVariables, sample_discrete, vary_discrete
from dmeta.operators.pareto import compare_dominance
from dmeta.operators.survival import Population, select_survivors
from dmeta.operators.variation import (
    Box,
    cross_bits,
    cross_sbx,
    flip_bits,
    get_operator_settings,
    mutate_polynomial,
    sample_start_box,
)
from dmeta.problem import Problem
from dmeta.solutions import Solutions
from dmeta.spaces import Binary, Categorical, Mixed, Permutation, Real

DEFAULT_POPULATION = 100


class NSGA2State(NamedTuple):
    population: Population
    box: Box | None  # None without real or integer variables
    discrete: DiscreteVariables | None
    queue: np.ndarray  # members in the order in which they enter tournaments
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def select_parent(state: Any) -> int:
    scalars, population, queue = state.scalars[0], state.population, state.queue
    if scalars.queue_length < 2:
        rng.shuffle(state.rng, queue)
        scalars.queue_length = len(queue)
    scalars.queue_length -= 2
    i, j = queue[scalars.queue_length], queue[scalars.queue_length + 1]
    if scalars.by_rank:
        comparison = population.rank[j] - population.rank[i]
    else:
        comparison = compare_dominance(population.members, i, population.members, j)
    # The shuffle makes the tie-break random.
    first_wins = (comparison > 0) | ((comparison == 0) & (population.crowding[i] >= population.crowding[j]))
    return i if first_wins else j


@kernel
def sample_population(stream: np.ndarray, box: Any, discrete: Any, x: np.ndarray) -> None:
    if box is not None:
        sample_start_box(stream, box, x)
    for row in range(len(x)):
        if discrete is not None:
            sample_discrete(stream, discrete, x[row])
        elif box is None:
            for j in range(x.shape[1]):
                x[row, j] = rng.below(stream, 2)


@kernel
def create_children(state: Any, box: Any, discrete: Any, x: np.ndarray) -> None:
    """Fill `x` with children. `box` and `discrete` are arguments so that numba drops unused branches."""
    scalars, parents, size = state.scalars[0], state.population.members.x, len(x)
    if discrete is not None:
        for row in range(size):
            parent_a, parent_b, child = parents[select_parent(state)], parents[select_parent(state)], x[row]
            if box is not None:
                cross_sbx(state.rng, box, parent_a, parent_b, child, child, scalars)
                mutate_polynomial(state.rng, box, child, scalars)
            vary_discrete(state.rng, discrete, parent_a, parent_b, child, scalars)
        return
    for row in range(0, size, 2):
        parent_a, parent_b = parents[select_parent(state)], parents[select_parent(state)]
        child_a, child_b = x[row], x[min(row + 1, size - 1)]
        if box is None:
            cross_bits(state.rng, parent_a, parent_b, child_a, child_b, scalars)
        else:
            cross_sbx(state.rng, box, parent_a, parent_b, child_a, child_b, scalars)
    for row in range(size):
        if box is None:
            flip_bits(state.rng, x[row], scalars)
        else:
            mutate_polynomial(state.rng, box, x[row], scalars)


@kernel
def ask(state: NSGA2State, x: np.ndarray, progress: float) -> int:
    rows = x[: len(state.queue)]
    if state.scalars[0].started:
        create_children(state, state.box, state.discrete, rows)
    else:
        sample_population(state.rng, state.box, state.discrete, rows)
    return len(rows)


@kernel
def tell(state: NSGA2State, children: Solutions, progress: float) -> None:
    select_survivors(state.population, children)
    state.scalars[0].started = True


@kernel
def absorb(state: Any, migrants: Solutions) -> None:
    select_survivors(state.population, migrants)


@dataclasses.dataclass(frozen=True)
class NSGAFamily(Algorithm):
    """What NSGA-II and NSGA-III share. Their `ask` fills any number of rows, and `absorb` is survival."""

    population: int | None = None

    spaces = (Binary, Real, Permutation, Categorical, Mixed)
    multi_objective = True

    def __post_init__(self) -> None:
        if self.population is not None:
            require_count("population", self.population, 2)
        get_operator_settings(self)

    def batch_size(self, problem: Problem) -> int:
        return DEFAULT_POPULATION if self.population is None else int(self.population)

    def ask_solution(self, state: Any, x: np.ndarray, tag: np.ndarray, progress: float) -> int:
        return self.ask(state, x.reshape(1, -1), progress)

    def tell_solution(self, state: Any, scored: Solutions, tag: np.ndarray, progress: float) -> None:
        assert self.absorb is not None
        self.absorb(state, scored)
        state.scalars["started"] = state.population.member_count == len(state.queue)

    def front(self, state: Any) -> Solutions:
        return state.population.members


@dataclasses.dataclass(frozen=True)
class NSGA2(NSGAFamily):
    """NSGA-II: tournaments, crossover and mutation, then survival by front and crowding distance.

    Real variables get simulated binary crossover and polynomial mutation; a larger `crossover_index` or
    `mutation_index` keeps children nearer their parents. Bits and categories get uniform crossover and
    random changes, and permutations order crossover and swaps, insertions or reversals.
    `mutation_probability` is per variable, and None means one over their number. A `population` of None is
    100, or the number of workers in a larger asynchronous search.

    A `tournament` goes to the better `"rank"` of front, as Deb et al. published it, or with `"dominance"`
    to a member that dominates the other, as in jMetal. Crowding distance breaks ties.
    """

    crossover_probability: float = 0.9
    crossover_index: float = 20.0
    mutation_probability: float | None = None
    mutation_index: float = 20.0
    tournament: str = "rank"

    migrations = history.NSGA2
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.tournament not in ("rank", "dominance"):
            raise InputError(f"tournament must be 'rank' or 'dominance', got {self.tournament!r}.")

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> NSGA2State:
        size, space = self.batch_size(problem), problem.space
        scalars = record(
            **get_operator_settings(self, space.size),
            by_rank=self.tournament == "rank",
            queue_length=0,
            started=False,
        )
        box = Box.from_space(space) if isinstance(space, Real | Mixed) else None
        return NSGA2State(
            Population.from_members(Solutions.blank(size, problem), space),
            box,
            DiscreteVariables.from_space(space),
            np.arange(size),
            rng.stream(seed),
            scalars,
        )
