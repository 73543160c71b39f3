"""NSGA-III (Deb and Jain 2014), by default with a selection and variation that converge faster."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms.nsga2 import NSGAFamily, create_children, sample_population, select_parent
from dmeta.errors import require_count, require_flag
from dmeta.jit import kernel, record
from dmeta.operators.discrete import DiscreteVariables
from dmeta.operators.niching import Niches, select_by_niche, update_normalisation
from dmeta.operators.pareto import label_distinct_points, select_every_label, sort_by_rank_and_crowding
from dmeta.operators.shifted_density import select_by_shifted_distance
from dmeta.operators.survival import Population, build_table, replace_members
from dmeta.operators.variation import (
    Box,
    apply_differential_step,
    draw_index_excluding,
    get_operator_settings,
)
from dmeta.problem import Problem
from dmeta.solutions import Solutions
from dmeta.spaces import Mixed, Real

# The differential step replaces crossover and mutation for this fraction of the children.
DIFFERENTIAL_SHARE = 0.5
DIFFERENTIAL_WEIGHT = 0.5
# Dense steps move every variable, for variables that interact, and stop halfway to a bound that they would
# cross. The others move each variable with probability SPARSE_RATE, and are clipped.
DENSE_SHARE = 0.5
SPARSE_RATE = 0.15


class NSGA3State(NamedTuple):
    population: Population
    box: Box | None  # None without real or integer variables
    discrete: DiscreteVariables | None
    queue: np.ndarray  # members in the order in which they enter tournaments
    niches: Niches  # without directions unless `published`
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def _create_differential_children(state: NSGA3State, box: Any, x: np.ndarray) -> int:
    """Fill a random number of leading rows of `x`, and return that number. Only real spaces have a `box`."""
    stream, parents, count = state.rng, state.population.members.x, 0
    if box is not None:
        for _ in range(len(x)):
            if rng.uniform(stream) < DIFFERENTIAL_SHARE:
                target, a = parents[select_parent(state)], rng.below(stream, len(parents))
                rows = (target, target, parents[a], parents[draw_index_excluding(stream, len(parents), a)])
                rate, repair = (1.0, 0.5) if rng.uniform(stream) < DENSE_SHARE else (SPARSE_RATE, 0.0)
                apply_differential_step(stream, box, rows, x[count], rate, DIFFERENTIAL_WEIGHT, repair)
                count += 1
    return count


@kernel
def ask(state: NSGA3State, x: np.ndarray, progress: float) -> int:
    scalars, rows = state.scalars[0], x[: len(state.queue)]
    if scalars.started:
        is_differential = not scalars.published and state.discrete is None
        count = _create_differential_children(state, state.box, rows) if is_differential else 0
        create_children(state, state.box, state.discrete, rows[count:])
    else:
        sample_population(state.rng, state.box, state.discrete, rows)
    return len(rows)


@kernel(allocates=True)
def absorb(state: NSGA3State, candidates: Solutions) -> None:
    """Keep the best of the members and `candidates`: whole fronts, and a selection from the next."""
    population, table = state.population, build_table(state.population, candidates)
    count = table.shape[1]
    order, rank, crowding = np.empty(count, np.int64), np.empty(count, np.int64), np.empty(count)
    survivor_count = min(count, len(population.rank))
    sort_by_rank_and_crowding(table, 0, order, rank, crowding, 0)
    first_count = start = stop = 0
    for point in range(count):
        crowding[point] = 0.0
        first_count += rank[point] == 0
        start += rank[point] < rank[order[survivor_count - 1]]
        stop += rank[point] <= rank[order[survivor_count - 1]]
    if state.scalars[0].published and table[0, order[0]] < np.inf:
        update_normalisation(state.niches, table, order[:first_count])
    if stop > survivor_count and table[0, order[start]] < np.inf:
        last_front, labels = order[start:stop], np.empty(count, np.int64)
        is_fitting = start == 0 and label_distinct_points(table, last_front, labels) <= survivor_count
        if state.scalars[0].published:
            select_by_niche(state.niches, table, order[:stop], start, survivor_count, state.rng)
        else:
            old_count = population.member_count[0]
            select_by_shifted_distance(table, last_front, survivor_count - start, old_count, crowding)
        if is_fitting:
            select_every_label(labels, last_front, survivor_count)
    if state.scalars[0].published:  # only the violation decides a tournament (Jain and Deb 2014)
        for point in range(count):
            rank[point] *= table[0, point] > 0
    replace_members(population, candidates, order[:survivor_count], rank, crowding)


@kernel
def tell(state: NSGA3State, children: Solutions, progress: float) -> None:
    absorb(state, children)
    state.scalars[0].started = True


@dataclasses.dataclass(frozen=True)
class NSGA3(NSGAFamily):
    """NSGA-III, for three or more objectives: survival by front, then by spacing in normalised objectives.

    With `published=True` it is the algorithm of Deb and Jain: random parents, crossover and mutation, and a
    niche for each of `population` reference directions.

    By default it needs no directions, so it suits fronts of any shape. It discards the points that others
    come nearest to dominating, parents win tournaments by front and then by that measure, and on a real
    space half of the children come from a differential step. The other settings are those of `NSGA2`.
    """

    crossover_probability: float = 1.0
    crossover_index: float = 30.0
    mutation_probability: float | None = None
    mutation_index: float = 20.0
    published: bool = False

    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        super().__post_init__()
        require_flag("published", self.published)

    def check(self, problem: Problem) -> None:
        super().check(problem)
        if self.published:
            name = f"With {problem.objectives} objectives, population"
            require_count(name, self.batch_size(problem), problem.objectives)

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> NSGA3State:
        size, space = self.batch_size(problem), problem.space
        scalars = record(
            **get_operator_settings(self, space.size),
            published=bool(self.published),
            by_rank=True,
            queue_length=0,
            started=False,
        )
        return NSGA3State(
            Population.from_members(Solutions.blank(size, problem)),
            Box.from_space(space) if isinstance(space, Real | Mixed) else None,
            DiscreteVariables.from_space(space),
            np.arange(size),
            Niches.allocate(size if self.published else 0, problem.objectives),
            rng.stream(seed),
            scalars,
        )
