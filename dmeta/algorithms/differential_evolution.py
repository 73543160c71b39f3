"""Self-adaptive differential evolution based on SHADE, with restarts."""

import dataclasses
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.base import Algorithm
from dmeta.errors import require_between, require_count
from dmeta.jit import copy, kernel, record
from dmeta.operators.variation import Box, apply_differential_step, draw_index_excluding, sample_start_box
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row, is_better
from dmeta.spaces import Real

WEIGHT, RATE, MEMBER, RESTARTS = range(4)  # the last two are only in a tag
INITIAL_PARAMETERS = (0.5, 0.9)
# The last memory slot keeps the initial parameters. Greedy adaptation favours a low crossover rate, which
# fails when variables interact.
MEMORY_SIZE = 6
STALL_GENERATIONS = 20
MIN_IMPROVEMENT = 1e-12
# Once this fraction of the members is within the slack, the slack is multiplied by SLACK_DECAY.
FEASIBLE_FRACTION, SLACK_DECAY = 0.7, 0.8
MAX_DOUBLINGS = 4
MAX_ELEMENTS = 2**18  # limits population growth, which keeps snapshots small


class DifferentialEvolutionState(NamedTuple):
    members: Solutions  # `scalars.size` rows are in use, processed `scalars.batch_size` at a time
    order: np.ndarray  # those rows, the elite first
    parent_archive: np.ndarray  # replaced parents, which add candidates for the difference vector
    memory: np.ndarray  # (slot, WEIGHT or RATE): mean successful parameters of recent generations
    trial_parameters: np.ndarray  # (member, WEIGHT or RATE): the parameters of its latest child
    improvements: np.ndarray  # of that child over the member
    box: Box
    rng: np.ndarray
    scalars: np.ndarray


@kernel
def _draw_parameters(state: DifferentialEvolutionState, parameters: np.ndarray) -> None:
    """Sample around a memory slot: the rate is approximately normal, the weight approximately Cauchy."""
    means, stream = state.memory[rng.below(state.rng, len(state.memory))], state.rng
    step = 0.2 * (rng.uniform(stream) + rng.uniform(stream) + rng.uniform(stream) - 1.5)
    parameters[RATE], parameters[WEIGHT] = min(max(means[RATE] + step, 0.0), 1.0), 0.0
    while parameters[WEIGHT] <= 0.0:
        t = 2.0 * rng.uniform(stream) - 1.0
        tangent = t * (1.5708 - 0.2976 * t * t) / (1.0 - t * t)  # of pi t / 2
        parameters[WEIGHT] = min(means[WEIGHT] + 0.1 * tangent, 1.0)


@kernel
def _create_child(state: DifferentialEvolutionState, i: int, parameters: np.ndarray, x: np.ndarray) -> None:
    scalars, stream, members = state.scalars[0], state.rng, state.members.x
    _draw_parameters(state, parameters)
    pbest = state.order[rng.below(stream, scalars.elite_count)]
    a = draw_index_excluding(stream, scalars.size, i)
    b = draw_index_excluding(stream, scalars.size + scalars.archive_size, a)
    last = members[b] if b < scalars.size else state.parent_archive[b - scalars.size]
    parents = (members[i], members[pbest], members[a], last)
    apply_differential_step(stream, state.box, parents, x, parameters[RATE], parameters[WEIGHT], 0.5)


@kernel
def ask(state: DifferentialEvolutionState, x: np.ndarray, progress: float) -> int:
    scalars = state.scalars[0]
    if scalars.generation == 0:
        sample_start_box(state.rng, state.box, x[: scalars.batch_size])
        return scalars.batch_size
    for row in range(scalars.batch_size):
        i = scalars.cursor + row
        _create_child(state, i, state.trial_parameters[i], x[row])
    return scalars.batch_size


@kernel
def _get_ranking_keys(a: Solutions, i: int, b: Solutions, j: int, slack: float) -> tuple[float, float]:
    """Return the violations of two rows, or their objectives if those tie or are both within `slack`."""
    first, second = max(a.violation[i], slack), max(b.violation[j], slack)
    return (a.f[i, 0], b.f[j, 0]) if first == second else (first, second)


@kernel
def _reduce_slack(state: DifferentialEvolutionState) -> None:
    """Reduce the slack once enough members satisfy it. It starts at the minimum positive violation."""
    scalars, violation = state.scalars[0], state.members.violation
    feasible_count, min_violation = 0, np.inf
    for i in range(scalars.size):
        feasible_count += violation[i] <= scalars.slack
        min_violation = min(min_violation, violation[i] if violation[i] > 0.0 else np.inf)
    if scalars.generation == 0:
        scalars.slack = min_violation if min_violation < np.inf else 0.0
    elif feasible_count >= FEASIBLE_FRACTION * scalars.size or scalars.stall_count:
        scalars.slack = SLACK_DECAY * scalars.slack if scalars.slack > scalars.min_slack else 0.0


@kernel
def _archive_parent(state: DifferentialEvolutionState, member: int) -> None:
    scalars = state.scalars[0]
    slot = scalars.archive_size if scalars.archive_size < scalars.size else rng.below(state.rng, scalars.size)
    scalars.archive_size = max(scalars.archive_size, slot + 1)
    copy(state.members.x[member], state.parent_archive[slot])


@kernel
def _update_memory(state: DifferentialEvolutionState) -> None:
    """Store the improvement-weighted means of the parameters. The Lehmer mean favours large weights."""
    scalars = state.scalars[0]
    total = rates = weights = squares = 0.0
    for i in range(scalars.size):
        improvement, parameters = state.improvements[i], state.trial_parameters[i]
        total += improvement
        rates += improvement * parameters[RATE]
        weights += improvement * parameters[WEIGHT]
        squares += improvement * parameters[WEIGHT] ** 2
    scalars.stall_count = 0 if total > 0.0 else scalars.stall_count + 1
    if squares > 0.0 and total < np.inf:
        means = state.memory[scalars.generation % (MEMORY_SIZE - 1)]
        means[WEIGHT], means[RATE] = squares / weights, rates / total


@kernel
def _sort_elite(state: DifferentialEvolutionState) -> None:
    """Insertion-sort the best members to the start of `order`, which is nearly sorted already."""
    scalars, order = state.scalars[0], state.order
    scalars.elite_count = max(2, int(scalars.elite * scalars.size))
    for i in range(1, scalars.size):
        member, free_index, index = order[i], i, min(i, scalars.elite_count)
        while index > 0:
            key, other_key = _get_ranking_keys(
                state.members, member, state.members, order[index - 1], scalars.slack
            )
            if key >= other_key:
                break
            index -= 1
            order[free_index], free_index = order[index], index
        order[free_index] = member


@kernel
def _restart_population(state: DifferentialEvolutionState) -> None:
    scalars = state.scalars[0]
    scalars.size = min(2 * scalars.size, len(state.order))
    scalars.restarts += 1
    scalars.generation = scalars.archive_size = scalars.stall_count = 0
    for i in range(scalars.size):
        state.members.f[i, 0] = state.members.violation[i] = np.inf
    for slot in range(MEMORY_SIZE):
        state.memory[slot, WEIGHT], state.memory[slot, RATE] = INITIAL_PARAMETERS


@kernel
def _select_survivor(state: DifferentialEvolutionState, i: int, children: Solutions, row: int) -> float:
    """Replace member `i` by the child unless that is worse, and return the improvement."""
    scalars, improvement = state.scalars[0], 0.0
    parent_key, child_key = _get_ranking_keys(state.members, i, children, row, scalars.slack)
    if scalars.generation and parent_key - child_key > MIN_IMPROVEMENT * abs(parent_key):
        improvement = parent_key - child_key
        _archive_parent(state, i)
    if child_key <= parent_key:
        copy_row(children, row, state.members, i)
    return improvement


@kernel
def _end_generation(state: DifferentialEvolutionState) -> None:
    scalars = state.scalars[0]
    _update_memory(state)
    if scalars.slack_enabled:
        _reduce_slack(state)
    _sort_elite(state)
    scalars.generation += 1
    scalars.cursor = scalars.told_count = 0
    if scalars.restart_enabled and scalars.stall_count >= STALL_GENERATIONS:
        _restart_population(state)


@kernel
def tell(state: DifferentialEvolutionState, children: Solutions, progress: float) -> None:
    scalars = state.scalars[0]
    for row in range(len(children.x)):
        i = scalars.cursor + row
        state.improvements[i] = _select_survivor(state, i, children, row)
    scalars.cursor += scalars.batch_size
    if scalars.cursor == scalars.size:
        _end_generation(state)


@kernel
def ask_solution(state: DifferentialEvolutionState, x: np.ndarray, tag: np.ndarray, progress: float) -> int:
    scalars = state.scalars[0]
    i = scalars.asked_count % scalars.size
    scalars.asked_count += 1
    tag[MEMBER], tag[RESTARTS] = i, scalars.restarts
    if scalars.generation == 0:
        sample_start_box(state.rng, state.box, x[np.newaxis])
    else:
        _create_child(state, i, tag, x)
    return 1


@kernel
def tell_solution(
    state: DifferentialEvolutionState, child: Solutions, tag: np.ndarray, progress: float
) -> None:
    """Select at once. A generation is any `size` consecutive results."""
    scalars = state.scalars[0]
    if tag[RESTARTS] != scalars.restarts:
        return
    slot = scalars.told_count
    improvement = _select_survivor(state, int(tag[MEMBER]) if scalars.generation else slot, child, 0)
    # A late random sample has no parameters to learn from.
    state.improvements[slot] = improvement if tag[WEIGHT] else 0.0
    state.trial_parameters[slot, WEIGHT], state.trial_parameters[slot, RATE] = tag[WEIGHT], tag[RATE]
    scalars.told_count += 1
    if scalars.told_count == scalars.size:
        _end_generation(state)
    elif improvement:
        _sort_elite(state)


@kernel
def absorb(state: DifferentialEvolutionState, migrants: Solutions) -> None:
    """Replace the worst member by a migrant that beats every member. Others would reduce diversity."""
    members = state.members
    for row in range(len(migrants.x)):
        worst, beats_all = 0, True
        for i in range(state.scalars[0].size):
            beats_all &= is_better(migrants, row, members, i)
            if is_better(members, worst, members, i):
                worst = i
        if beats_all:
            copy_row(migrants, row, members, worst)


@dataclasses.dataclass(frozen=True)
class DifferentialEvolution(Algorithm):
    """Differential evolution that adapts its differential weight and crossover rate.

    Each member moves toward one of the best, the fraction `elite` of the population, and along the difference
    of two others; the better of parent and child survives. A `population` of None is 10 plus 3 for each
    variable, up to 100. With `restart`, a stalled population is replaced by a new one of twice the size, and
    the result counts `restarts`. With `local_search` the problem's own local search, if it has one, improves
    each batch's best child.

    A population converges slowly along the feasible set of an equality. With `relax_equalities`, members of a
    problem that has equalities are compared with a slack on their violation, which decreases to zero as they
    converge. The result is always selected without slack.
    """

    population: int | None = None
    elite: float = 0.15
    restart: bool = True
    relax_equalities: bool = True
    local_search: bool = True

    spaces = (Real,)
    migrations = history.DIFFERENTIAL_EVOLUTION
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)
    ask_solution = staticmethod(ask_solution)
    tell_solution = staticmethod(tell_solution)

    def __post_init__(self) -> None:
        if self.population is not None:
            require_count("population", self.population, 4)
        require_between("elite", self.elite, 0, 1)

    def batch_size(self, problem: Problem) -> int:
        return int(self.population or min(10 + 3 * problem.space.size, 100))

    def patience(self, problem: Problem) -> float:
        # Allows one or two restarts to improve on the first population's best.
        return problem.patience or max(super().patience(problem), 1000 * self.batch_size(problem))

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> DifferentialEvolutionState:
        size, variables = self.batch_size(problem), problem.space.size
        doublings = (MAX_ELEMENTS // (2 * size * variables)).bit_length() if self.restart else 0
        capacity = size << min(doublings, MAX_DOUBLINGS)
        scalars = record(
            **dict.fromkeys(
                ("generation", "cursor", "elite_count", "archive_size", "stall_count", "restarts"), 0
            ),
            batch_size=size,
            size=size,
            elite=float(self.elite),
            restart_enabled=bool(self.restart),
            slack_enabled=bool(self.relax_equalities and problem.equalities),
            slack=0.0,
            min_slack=max(problem.tolerance, 1e-12) / 10,
            asked_count=0,
            told_count=0,
        )
        return DifferentialEvolutionState(
            members=Solutions.blank(capacity, problem),
            order=np.arange(capacity),
            parent_archive=np.zeros((capacity, variables)),
            memory=np.tile(INITIAL_PARAMETERS, (MEMORY_SIZE, 1)),
            trial_parameters=np.zeros((capacity, 2)),
            improvements=np.zeros(capacity),
            box=Box.from_space(problem.space),
            rng=rng.stream(seed),
            scalars=scalars,
        )

    def report(self, state: DifferentialEvolutionState) -> dict[str, int]:
        return {"restarts": int(state.scalars[0]["restarts"])}
