"""MOEA/D with differential evolution and Tchebycheff costs."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.base import Algorithm
from dmeta.errors import require_between, require_count, require_flag
from dmeta.jit import kernel, record
from dmeta.operators.external import ExternalPopulation, append_point
from dmeta.operators.spacing import generate_simplex_points
from dmeta.operators.variation import (
    Box,
    apply_differential_step,
    cross_sbx,
    draw_index_excluding,
    get_operator_settings,
    mutate_polynomial,
    sample_start_box,
)
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row
from dmeta.spaces import Real

MIN_WEIGHT = 1e-4
# Outside its neighbourhood, a child is compared with a random sample of at most this many members.
MAX_POOL_SIZE = 1000
# An objective's scale is at least this fraction of its range among a generation's children. Otherwise a
# population that has collapsed in one objective would reject every child that extends it.
MIN_RELATIVE_SCALE = 1e-3
# The simulated binary crossover of infeasible members.
SBX_SETTINGS = {"crossover_probability": 1.0, "crossover_index": 20.0}
SBX_SHARE = 0.5


class MOEADState(NamedTuple):
    members: Solutions  # one for each row of `weights`
    weights: np.ndarray
    neighbourhoods: np.ndarray
    ideal: np.ndarray  # the minimum of each objective, among points of minimum violation
    order: np.ndarray  # this generation's order of subproblems
    uses_neighbourhood: np.ndarray  # for each entry of `order`; otherwise its pool is the population
    replaceable: np.ndarray  # scratch
    box: Box
    rng: np.ndarray
    scalars: np.ndarray
    inverse_scale: np.ndarray  # of each objective
    child_maximum: np.ndarray  # of each objective, in this generation
    external: ExternalPopulation
    variant: np.ndarray  # a record of the settings that differ from the published algorithm


@kernel(inline="always")
def _get_mating_pool(state: MOEADState, cursor: int) -> np.ndarray:
    return state.neighbourhoods[state.order[cursor]] if state.uses_neighbourhood[cursor] else state.order


@kernel
def _update_scales(state: MOEADState) -> None:
    """Set each objective's scale to its range among the members of minimum violation."""
    members, min_violation = state.members, state.scalars[0].min_violation
    for k in range(len(state.ideal)):
        extent = MIN_RELATIVE_SCALE * (state.child_maximum[k] - state.ideal[k])
        for row in range(len(members.x)):
            if members.violation[row] == min_violation:
                extent = max(extent, members.f[row, k] - state.ideal[k])
        if 0.0 < 1.0 / extent < np.inf:
            state.inverse_scale[k] = 1.0 / extent
        state.child_maximum[k] = -np.inf


@kernel
def ask(state: MOEADState, x: np.ndarray, progress: float) -> int:
    scalars, variant, stream, parents = state.scalars[0], state.variant[0], state.rng, state.members.x
    if not scalars.started:
        sample_start_box(stream, state.box, x[: len(parents)])
        return len(parents)
    if scalars.cursor == 0:
        rng.shuffle(stream, state.order)
        if not variant.published:
            _update_scales(state)
    for row in range(scalars.batch_size):
        state.uses_neighbourhood[scalars.cursor + row] = rng.uniform(stream) < scalars.neighbour_probability
        pool = _get_mating_pool(state, scalars.cursor + row)
        member = state.order[scalars.cursor + row]
        target = parents[member]
        a = rng.below(stream, len(pool))
        b = draw_index_excluding(stream, len(pool), a)
        # Selection by violation alone soon removes the differences that the differential step needs.
        is_infeasible = not variant.published and state.members.violation[member] > 0
        if is_infeasible and rng.uniform(stream) < SBX_SHARE:
            cross_sbx(stream, state.box, target, parents[pool[a]], x[row], x[row], variant)
        else:
            rows = (target, target, parents[pool[a]], parents[pool[b]])
            apply_differential_step(
                stream, state.box, rows, x[row], scalars.de_crossover, scalars.de_weight, 0.0
            )
        mutate_polynomial(stream, state.box, x[row], scalars)
    return scalars.batch_size


@kernel
def _record_point(state: MOEADState, points: Solutions, row: int) -> None:
    """Update the ideal point, the children's maxima and the external population."""
    scalars, f, violation = state.scalars[0], points.f[row], points.violation[row]
    append_point(state.external, points, row)
    if violation < np.inf:
        for k in range(len(f)):
            state.child_maximum[k] = max(state.child_maximum[k], f[k])
    if violation <= scalars.min_violation:
        for k in range(len(f)):
            state.ideal[k] = f[k] if violation < scalars.min_violation else min(state.ideal[k], f[k])
        scalars.min_violation = violation


@kernel(forceinline=True)
def _improves_subproblem(state: MOEADState, f: np.ndarray, violation: float, member: np.uint64) -> bool:
    if violation != state.members.violation[member]:
        return violation < state.members.violation[member]
    cost = member_cost = 0.0
    for k in range(len(f)):
        weight, ideal = state.weights[member, k] * state.inverse_scale[k], state.ideal[k]
        cost = max(cost, weight * abs(f[k] - ideal))
        member_cost = max(member_cost, weight * abs(state.members.f[member, k] - ideal))
    return cost < member_cost


@kernel
def _replace_members(state: MOEADState, candidates: Solutions, row: int, pool: np.ndarray) -> None:
    """Replace members of `pool` whose subproblems the candidate in `row` improves.

    Sampling among all such members is equivalent to visiting the pool in random order, and much faster.
    """
    f, violation, replaceable = candidates.f[row], candidates.violation[row], state.replaceable
    _record_point(state, candidates, row)
    if len(pool) > MAX_POOL_SIZE and len(pool) == len(state.order) and not state.variant[0].published:
        first = rng.below(state.rng, len(pool) - MAX_POOL_SIZE + 1)
        pool = state.order[first : first + MAX_POOL_SIZE]  # `order` is shuffled in each generation
    count = 0
    for i in range(len(pool)):
        replaceable[np.uint64(count)] = pool[i]
        count += _improves_subproblem(state, f, violation, np.uint64(pool[i]))
    for _ in range(min(count, state.scalars[0].replacements)):
        drawn = rng.below(state.rng, count)
        copy_row(candidates, row, state.members, replaceable[drawn])
        count -= 1
        replaceable[drawn] = replaceable[count]


@kernel
def tell(state: MOEADState, children: Solutions, progress: float) -> None:
    scalars = state.scalars[0]
    if scalars.started:
        for row in range(len(children.x)):
            _replace_members(state, children, row, _get_mating_pool(state, scalars.cursor + row))
        scalars.cursor = (scalars.cursor + len(children.x)) % len(state.order)
        return
    scalars.started = True
    for row in range(len(children.x)):
        _record_point(state, children, row)
    for row in range(len(children.x)):
        # A migrant may already occupy the row.
        is_empty = state.members.violation[row] == np.inf
        if is_empty or _improves_subproblem(state, children.f[row], children.violation[row], np.uint64(row)):
            copy_row(children, row, state.members, row)


@kernel
def absorb(state: MOEADState, migrants: Solutions) -> None:
    for row in range(len(migrants.x)):
        _replace_members(state, migrants, row, state.order)


@dataclasses.dataclass(frozen=True)
class MOEAD(Algorithm):
    """MOEA/D-DE: each member minimises its own weighted Tchebycheff distance from the ideal point.

    A child is a differential step (see `NSGA2r`) and a mutation away from its member. With
    `neighbour_probability` its pool is the `neighbours` members of nearest weights, and otherwise all; of
    these it replaces up to `replacements`.

    Objectives are normalised by their range in the population. Infeasible members also use simulated binary
    crossover, a pool has at most 1,000 members, and a front that fits in the population is returned whole.
    `published=True` disables all four. None means False, except that a stored run keeps its own value.

    As published, each child is scored before the next is made. With `batched` a whole generation is made
    first: a different algorithm, which can use threads and SIMD. A good child then spreads only once a
    generation, so `replacements=None`, which otherwise means 2, means 10.
    """

    population: int = 300
    neighbours: int = 20
    neighbour_probability: float = 0.9
    replacements: int | None = None
    de_crossover: float = 1.0
    de_weight: float = 0.5
    mutation_probability: float | None = None
    mutation_index: float = 20.0
    batched: bool = False
    published: bool | None = None

    spaces = (Real,)
    multi_objective = True
    migrations = history.MOEAD
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        require_count("population", self.population, 2)
        require_count("neighbours", self.neighbours, 2)
        require_count("replacements", self._max_replacements)
        require_between("neighbour_probability", self.neighbour_probability, 0, 1)
        require_flag("published", self.published)
        get_operator_settings(self)

    @property
    def _max_replacements(self) -> int:
        if self.replacements is None:
            return 10 if self.batched else 2
        return self.replacements

    def weights(self, objectives: int) -> np.ndarray:
        """Return the weights of each member: a simplex lattice, or a subset of `population` of its points."""
        return generate_simplex_points(int(self.population), require_count("objectives", objectives, 2))

    def check(self, problem: Problem) -> None:
        super().check(problem)
        require_count(
            f"With {problem.objectives} objectives, population", self.population, problem.objectives
        )

    def batch_size(self, problem: Problem) -> int:
        return int(self.population)

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> MOEADState:
        from scipy.spatial import KDTree

        size, weights = self.batch_size(problem), self.weights(problem.objectives)
        scalars = record(
            **get_operator_settings(self, problem.space.size),
            neighbour_probability=float(self.neighbour_probability),
            replacements=int(self._max_replacements),
            batch_size=size if self.batched else 1,
            min_violation=np.inf,
            cursor=0,
            started=False,
        )
        return MOEADState(
            members=Solutions.blank(size, problem),
            weights=np.where(weights > 0, weights, MIN_WEIGHT),
            neighbourhoods=KDTree(weights).query(weights, min(int(self.neighbours), size))[1],
            ideal=np.full(problem.objectives, np.inf),
            order=np.arange(size),
            uses_neighbourhood=np.zeros(size, bool),
            replaceable=np.zeros(size, np.int64),
            box=Box.from_space(problem.space),
            rng=rng.stream(seed),
            scalars=scalars,
            inverse_scale=np.ones(problem.objectives),
            child_maximum=np.full(problem.objectives, -np.inf),
            external=ExternalPopulation.allocate(
                0 if self.published else size, problem.space, problem.objectives
            ),
            variant=record(published=bool(self.published), **SBX_SETTINGS),
        )

    def front(self, state: MOEADState) -> Solutions:
        return state.external.complete_front(state.members)
