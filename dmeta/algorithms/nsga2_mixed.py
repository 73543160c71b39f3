"""NSGA-IIr and NSGA-IIa (Nebro et al. 2013): NSGA-II with one of three operators for each child."""

import dataclasses
from typing import Any, ClassVar, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.base import Algorithm
from dmeta.algorithms.nsga2 import absorb
from dmeta.errors import require_count
from dmeta.jit import copy, kernel, record
from dmeta.operators.pareto import compare_dominance
from dmeta.operators.survival import Population, select_survivors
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
from dmeta.solutions import Solutions
from dmeta.spaces import Real

OPERATORS = ("de", "sbx", "mutation")
DE, SBX, MUTATION = range(3)
MIN_CREDIT = 2


class MixedNSGA2State(NamedTuple):
    population: Population
    box: Box
    credit: np.ndarray  # operators are drawn in proportion to it
    child_operators: np.ndarray  # each child's operator
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def _select_parent(state: MixedNSGA2State) -> int:
    i = rng.below(state.rng, len(state.child_operators))
    j = draw_index_excluding(state.rng, len(state.child_operators), i)
    return j if compare_dominance(state.population.members, i, state.population.members, j) < 0 else i


@kernel
def ask(state: MixedNSGA2State, x: np.ndarray, progress: float) -> int:
    scalars, stream, box, credit = state.scalars[0], state.rng, state.box, state.credit
    parents, size = state.population.members.x, len(state.child_operators)
    if not scalars.started:
        sample_start_box(stream, box, x[:size])
        return size
    for row in range(size):
        draw = rng.below(stream, credit[DE] + credit[SBX] + credit[MUTATION])
        state.child_operators[row] = operator = int(draw >= credit[DE]) + int(
            draw >= credit[DE] + credit[SBX]
        )
        if operator == DE:
            a = rng.below(stream, size - 1)
            b = draw_index_excluding(stream, size - 1, a)
            rows = (parents[row], parents[row], parents[a + (a >= row)], parents[b + (b >= row)])
            apply_differential_step(stream, box, rows, x[row], scalars.de_crossover, scalars.de_weight, 0.0)
        elif operator == SBX:
            cross_sbx(
                stream,
                box,
                parents[_select_parent(state)],
                parents[_select_parent(state)],
                x[row],
                x[row],
                scalars,
            )
        else:
            copy(parents[rng.below(stream, size)], x[row])
            mutate_polynomial(stream, box, x[row], scalars)
    return size


@kernel
def tell(state: MixedNSGA2State, children: Solutions, progress: float) -> None:
    scalars, origin = state.scalars[0], state.population.origin
    select_survivors(state.population, children)
    if scalars.adaptive and scalars.started:
        for operator in range(len(state.credit)):
            survivor_count = 0
            for row in range(len(origin)):
                survivor_count += (origin[row] >= 0) & (state.child_operators[origin[row]] == operator)
            state.credit[operator] = max(survivor_count, MIN_CREDIT)
    scalars.started = True


@dataclasses.dataclass(frozen=True)
class NSGA2r(Algorithm):
    """NSGA-II in which each child comes from one operator, drawn with equal probability.

    The operators are a differential step, which moves each variable with probability `de_crossover` by
    `de_weight` times the difference of two members; simulated binary crossover; and polynomial mutation.
    The other settings are those of `NSGA2`.
    """

    population: int = 100
    crossover_probability: float = 0.9
    crossover_index: float = 20.0
    mutation_probability: float | None = None
    mutation_index: float = 20.0
    de_crossover: float = 1.0
    de_weight: float = 0.5

    _adaptive: ClassVar[bool] = False
    spaces = (Real,)
    multi_objective = True
    migrations = history.MIXED_NSGA2
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        require_count("population", self.population, 3)
        get_operator_settings(self)

    def batch_size(self, problem: Problem) -> int:
        return int(self.population)

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> MixedNSGA2State:
        size, space = self.batch_size(problem), problem.space
        return MixedNSGA2State(
            Population.from_members(Solutions.blank(size, problem), space),
            Box.from_space(space),
            credit=np.ones(len(OPERATORS), np.int64),
            child_operators=np.zeros(size, np.int64),
            rng=rng.stream(seed),
            scalars=record(**get_operator_settings(self, space.size), adaptive=self._adaptive, started=False),
        )

    def front(self, state: MixedNSGA2State) -> Solutions:
        return state.population.members


@dataclasses.dataclass(frozen=True)
class NSGA2a(NSGA2r):
    """`NSGA2r` that selects each operator in proportion to how many of its latest children survived.

    The result has the final probabilities as `share_de`, `share_sbx` and `share_mutation`.
    """

    _adaptive = True

    def report(self, state: MixedNSGA2State) -> dict[str, Any]:
        return {
            f"share_{name}": fraction for name, fraction in zip(OPERATORS, state.credit / state.credit.sum())
        }
