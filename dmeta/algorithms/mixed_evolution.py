"""Differential evolution for spaces that mix numeric and categorical variables."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import differential_evolution as numeric
from dmeta.algorithms.base import Algorithm
from dmeta.algorithms.differential_evolution import DifferentialEvolution, DifferentialEvolutionState
from dmeta.errors import require_count
from dmeta.jit import kernel
from dmeta.operators.discrete import MixedVariables, mutate_variable
from dmeta.operators.variation import sample_start_box
from dmeta.operators.visited import VisitedSet, mark_visited
from dmeta.problem import Problem
from dmeta.solutions import Solutions
from dmeta.spaces import Mixed, decode_rows

MUTATION_PROBABILITY = 0.2  # per child, of one integer or categorical variable
MAX_MUTATIONS, MAX_ATTEMPTS = 16, 2**16


class MixedEvolutionState(NamedTuple):
    evolution: DifferentialEvolutionState
    variables: MixedVariables
    decoded: np.ndarray  # scratch for one row
    visited: VisitedSet  # unused unless the space is discrete


@kernel
def _inherit_categories(state: MixedEvolutionState, i: int, parameters: np.ndarray, x: np.ndarray) -> None:
    """The differential step without arithmetic: take an elite member's category, or that of a random one."""
    evolution = state.evolution
    scalars, stream, members = evolution.scalars[0], evolution.rng, evolution.members.x
    elite = evolution.order[rng.below(stream, scalars.elite_count)]
    donor = rng.below(stream, scalars.size)
    probability = parameters[numeric.WEIGHT] * max(parameters[numeric.RATE], 1 / len(x))
    for j in range(len(x)):
        if state.variables.category_counts[j]:
            draw = rng.uniform(stream)
            x[j] = members[elite if draw < probability / 2 else donor if draw < probability else i, j]


@kernel
def _complete_child(state: MixedEvolutionState, i: int, parameters: np.ndarray, x: np.ndarray) -> None:
    """Replace the categories in the one row `x`, mutate it, and in a discrete space make it unvisited."""
    evolution, variables = state.evolution, state.variables
    stream, indices = evolution.rng, variables.discrete_indices
    if evolution.scalars[0].generation:
        _inherit_categories(state, i, parameters, x[0])
        if rng.uniform(stream) < MUTATION_PROBABILITY:
            mutate_variable(stream, variables, x[0], indices[rng.below(stream, len(indices))])
    for attempt in range(MAX_ATTEMPTS if state.visited.scalars[0].capacity > 1 else 0):
        decode_rows(variables.coding, x, state.decoded, np.int64(0), np.int64(1))
        if mark_visited(state.visited, state.decoded[0]):
            break
        if (attempt + 1) % MAX_MUTATIONS:
            mutate_variable(stream, variables, x[0], indices[rng.below(stream, len(indices))])
        else:
            sample_start_box(stream, evolution.box, x)
    for j in range(x.shape[1]):  # a local search receives search coordinates
        if variables.category_counts[j]:
            x[0, j] = min(int(x[0, j] + 0.5), variables.category_counts[j] - 1)


@kernel
def ask(state: MixedEvolutionState, x: np.ndarray, progress: float) -> int:
    count = numeric.ask(state.evolution, x, progress)
    for row in range(count):
        i = state.evolution.scalars[0].cursor + row
        _complete_child(state, i, state.evolution.trial_parameters[i], x[row : row + 1])
    return count


@kernel
def tell(state: MixedEvolutionState, children: Solutions, progress: float) -> None:
    numeric.tell(state.evolution, children, progress)


@kernel
def absorb(state: MixedEvolutionState, migrants: Solutions) -> None:
    numeric.absorb(state.evolution, migrants)


@dataclasses.dataclass(frozen=True)
class MixedEvolution(Algorithm):
    """`DifferentialEvolution` for a `Mixed` space. Categories are inherited or redrawn, never subtracted.

    A `population` of None is 5 plus 1.5 for each variable, up to 100. A stalled population is replaced by a
    new one of twice the size, and the result counts `restarts`. With `local_search` the problem's own local
    search, if it has one, improves each batch's best child.
    """

    population: int | None = None
    local_search: bool = True

    spaces = (Mixed,)
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        if self.population is not None:
            require_count("population", self.population, 4)

    def batch_size(self, problem: Problem) -> int:
        return int(self.population or min(5 + 3 * problem.space.size // 2, 100))

    def patience(self, problem: Problem) -> float:
        return DifferentialEvolution(self.batch_size(problem)).patience(problem)

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> MixedEvolutionState:
        space = problem.space
        evolution = DifferentialEvolution(self.batch_size(problem)).start(problem, seed, island, islands)
        decoded, visited = np.zeros((1, space.size)), VisitedSet.allocate(space, seed)
        return MixedEvolutionState(evolution, MixedVariables.from_space(space), decoded, visited)

    def ask_solution(
        self, state: MixedEvolutionState, x: np.ndarray, tag: np.ndarray, progress: float
    ) -> int:
        count = numeric.ask_solution(state.evolution, x, tag, progress)
        _complete_child(state, int(tag[numeric.MEMBER]), tag, x[np.newaxis])
        return count

    def tell_solution(
        self, state: MixedEvolutionState, child: Solutions, tag: np.ndarray, progress: float
    ) -> None:
        numeric.tell_solution(state.evolution, child, tag, progress)

    def report(self, state: MixedEvolutionState) -> dict[str, int]:
        return {"restarts": int(state.evolution.scalars[0]["restarts"])}
