"""CMA-ES: its settings, its steps and its restarts."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from dmeta import rng
from dmeta.algorithms.base import DONE, Algorithm
from dmeta.algorithms.cmaes.distribution import (
    COVARIANCE_PATH,
    MEAN,
    OBJECTIVE,
    SCALE,
    SIGMA_PATH,
    VIOLATION,
    WHITENED,
    CMAESState,
    add_member,
    factorize_covariance,
    sample_row,
    update_distribution,
)
from dmeta.algorithms.cmaes.parameters import compute_default_population, tabulate_parameters
from dmeta.errors import require_between, require_count
from dmeta.jit import kernel, record
from dmeta.operators.bounds import START_LOWER, WIDTH, map_from_bounds, tabulate_bounds
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row, is_better
from dmeta.spaces import Real

MAX_FULL_VARIABLES = 100
MAX_DOUBLINGS = 7
MAX_ELEMENTS = 2**17  # limits population growth, which keeps snapshots small
INITIAL_STEP_FACTOR = 1e-3  # of `step_size`, around an initial solution
MIN_SIGMA, MAX_SIGMA = 1e-20, 1e12
FLAT_GENERATIONS = 5
PENDING_BATCHES = 4  # a sample older than this is reconstructed from its row
# Local runs get this many evaluations for each one of the other runs, beyond the first per variable below.
LOCAL_RATIO, LOCAL_DELAY = 0.1, 500
LOCAL_STEP_LOG_RANGE = math.log(100.0)
FIRST_START_SPREAD, START_SPREAD = 0.2, 0.8  # the central fraction of the start box in which a run starts
LEVEL_STEP = 1.5  # doublings of the population per restart
# A run is abandoned once its values spread by less than this fraction of its distance from an earlier result.
MIN_RELATIVE_SPREAD = 0.03
# Beyond this progress a run whose sigma is still larger cannot converge, so local runs replace it.
FINAL_PROGRESS, MAX_FINAL_SIGMA = 0.8, 0.03
# Once this fraction of a generation is within the slack, the slack is multiplied by SLACK_DECAY.
FEASIBLE_FRACTION, SLACK_DECAY = 0.3, 0.9
# The fields of a tag.
SAMPLE_INDEX, RUN_COUNT = range(2)


@kernel
def _start_run(state: CMAESState) -> None:
    """Reset the distribution: around the best solution for a local run, else with a larger population."""
    scalars, vectors, bounds = state.scalars[0], state.vectors, state.bounds
    scalars.is_local = scalars.local_credit > 0.0 and state.best.violation[0] < np.inf
    scalars.sigma, scalars.level = scalars.step_size, 0
    if scalars.is_local:
        scalars.sigma *= scalars.local_step_factor
        scalars.local_step_factor = math.exp(-LOCAL_STEP_LOG_RANGE * rng.uniform(state.rng))
    else:
        scalars.level = min(max(int(scalars.next_level), 0), len(state.parameters) - 1)
        scalars.next_level += LEVEL_STEP
    for j in range(len(state.covariance)):
        offset = 0.5 + scalars.start_spread * (rng.uniform(state.rng) - 0.5)
        mean = state.best.x[0, j] if scalars.is_local else bounds[START_LOWER, j] + bounds[WIDTH, j] * offset
        vectors[MEAN, j], vectors[SCALE, j] = map_from_bounds(bounds, j, mean), bounds[WIDTH, j] or 1.0
        vectors[SIGMA_PATH, j] = vectors[COVARIANCE_PATH, j] = 0.0
        for k in range(state.covariance.shape[1]):
            state.covariance[j, k] = state.factor[j, k] = k == 0
    scalars.start_spread = START_SPREAD
    scalars.earlier_f = min(scalars.earlier_f, scalars.run_f)
    scalars.run_f = scalars.median_f = scalars.median_violation = np.inf
    scalars.path_variance = scalars.slack = 0.0
    scalars.member_count = scalars.generation = scalars.stall_count = scalars.flat_count = 0
    scalars.run_count += 1
    scalars.is_running = True


@kernel
def _assess_generation(state: CMAESState) -> bool:
    """Update the slack and the stall counts from a complete generation. Return whether the run continues."""
    scalars, keys = state.scalars[0], state.keys
    first, median = state.order[0], state.order[scalars.member_count // 2]
    f, violation = keys[median, OBJECTIVE], keys[median, VIOLATION]
    best_f, is_tied = keys[first, OBJECTIVE], keys[first, VIOLATION] == violation
    scalars.stall_count += 1
    if (
        f < scalars.median_f
        if violation == scalars.median_violation
        else violation < scalars.median_violation
    ):
        scalars.median_f, scalars.median_violation, scalars.stall_count = f, violation, 0
    if keys[first, VIOLATION] == 0.0 and best_f < scalars.run_f:
        scalars.run_f, scalars.stall_count = best_f, 0
    # A run that is converging above an earlier run's result need not be completed.
    tolerance = max(1e-13 * abs(f), MIN_RELATIVE_SPREAD * (best_f - scalars.earlier_f))
    scalars.flat_count = (scalars.flat_count + 1) * (is_tied and f - best_f <= tolerance)
    if scalars.generation == 0:
        scalars.slack = (
            violation if scalars.min_slack > 0.0 and violation < np.inf and not scalars.is_local else 0.0
        )
    elif keys[state.order[int(FEASIBLE_FRACTION * scalars.member_count)], VIOLATION] <= scalars.slack:
        scalars.slack *= SLACK_DECAY * (scalars.slack > scalars.min_slack)
    scalars.generation += 1
    return (
        scalars.stall_count < state.parameters[scalars.level].stall_limit
        and scalars.flat_count < FLAT_GENERATIONS
        and MIN_SIGMA < scalars.sigma < MAX_SIGMA
    )


@kernel
def ask(state: CMAESState, x: np.ndarray, progress: float) -> int:
    scalars = state.scalars[0]
    if scalars.is_running and scalars.needs_factor:
        scalars.is_running = factorize_covariance(state.covariance, state.factor)
    scalars.needs_factor = False
    if progress > FINAL_PROGRESS and scalars.plans_by_budget:
        scalars.local_credit = 1.0
        scalars.is_running &= scalars.is_local or scalars.sigma < MAX_FINAL_SIGMA
    if not scalars.is_running:
        if scalars.run_count > 0 and not scalars.restart_enabled:
            return DONE
        _start_run(state)
    count = min(state.parameters[scalars.level].population - scalars.member_count, len(x))
    for row in range(count):
        sample_row(state, scalars.first_sample + row, x[row])
    return count


@kernel
def tell(state: CMAESState, scored: Solutions, progress: float) -> None:
    scalars = state.scalars[0]
    for row in range(len(scored.x)):
        if is_better(scored, row, state.best, 0):
            copy_row(scored, row, state.best, 0)
        add_member(state, scalars.first_sample + row, scored.x[row], scored.f[row, 0], scored.violation[row])
        scalars.local_credit += -1.0 if scalars.is_local else LOCAL_RATIO
        if scalars.member_count == state.parameters[scalars.level].population:
            update_distribution(state)
            scalars.is_running &= _assess_generation(state) and scalars.run_count > 0
            scalars.member_count, scalars.needs_factor = 0, True


@kernel
def absorb(state: CMAESState, migrants: Solutions) -> None:
    """Keep the best migrant, around which the next local run starts."""
    for row in range(len(migrants.x)):
        if is_better(migrants, row, state.best, 0):
            copy_row(migrants, row, state.best, 0)


@contextlib.contextmanager
def selecting_sample(state: CMAESState, tag: np.ndarray, is_new: bool) -> Iterator[None]:
    """In the block, a batch of one row uses the sample that `tag` names. With `is_new`, fill the tag."""
    scalars = state.scalars[0]
    if is_new:
        tag[SAMPLE_INDEX] = scalars["sample_count"] % len(state.samples)
        scalars["sample_count"] += 1
    scalars["first_sample"] = tag[SAMPLE_INDEX]
    yield
    scalars["first_sample"], tag[RUN_COUNT] = 0, scalars["run_count"]


def is_from_current_run(state: CMAESState, tag: np.ndarray) -> bool:
    return bool(state.scalars[0]["is_running"] and tag[RUN_COUNT] == state.scalars[0]["run_count"])


@dataclasses.dataclass(frozen=True)
class CMAES(Algorithm):
    """The covariance matrix adaptation evolution strategy, with the active update and restarts.

    It samples a normal distribution, and adapts its mean, size and shape to the ranking of the samples.
    A `population` of None is 4 + 3 ln(variables). `step_size` is the first standard deviation, as a fraction
    of the start box. With `diagonal` it learns only a scale for each variable; None selects that above 100
    variables. With `restart`, a converged run is followed by one with a larger population, or by a local one
    around the best solution, and the result counts `restarts`. With `local_search` the problem's own local
    search, if it has one, improves each batch's best sample.
    """

    population: int | None = None
    step_size: float = 0.2
    diagonal: bool | None = None
    restart: bool = True
    local_search: bool = True

    spaces = (Real,)
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        if self.population is not None:
            require_count("population", self.population, 4)
        require_between("step_size", self.step_size, 1e-12, 1)

    def batch_size(self, problem: Problem) -> int:
        return int(self.population or compute_default_population(problem.space.size))

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> CMAESState:
        return self.create_state(problem, seed, island, self.batch_size(problem))

    def create_state(self, problem: Problem, seed: int, island: int, row_count: int) -> CMAESState:
        """Create a state that samples at most `row_count` rows at a time."""
        n, population = problem.space.size, self.batch_size(problem)
        is_diagonal = n > MAX_FULL_VARIABLES if self.diagonal is None else bool(self.diagonal)
        doublings = min((MAX_ELEMENTS // (2 * population * n)).bit_length(), MAX_DOUBLINGS) * bool(
            self.restart
        )
        parameters, weights = tabulate_parameters(n, population, doublings + 1, is_diagonal)
        capacity, band = population << doublings, 1 if is_diagonal else n
        counts = (
            "level",
            "sample_count",
            "member_count",
            "generation",
            "stall_count",
            "flat_count",
            "run_count",
            "first_sample",
        )
        scalars = record(
            **dict.fromkeys(counts, 0),
            **dict.fromkeys(("sigma", "next_level", "path_variance", "slack"), 0.0),
            local_credit=-LOCAL_RATIO * LOCAL_DELAY * n,
            **dict.fromkeys(("run_f", "earlier_f", "median_f", "median_violation"), np.inf),
            **dict.fromkeys(("is_running", "is_local", "needs_factor", "plans_by_budget"), False),
            step_size=float(self.step_size),
            local_step_factor=0.1,
            start_spread=START_SPREAD if island else FIRST_START_SPREAD,
            restart_enabled=bool(self.restart),
            min_slack=max(problem.tolerance, 1e-12) / 10 if problem.equalities else 0.0,
        )
        return CMAESState(
            vectors=np.zeros((WHITENED + 1, n)),
            covariance=np.zeros((n, band)),
            factor=np.zeros((n, band)),
            samples=np.zeros((PENDING_BATCHES * row_count, n)),
            steps=np.zeros((capacity, n)),
            keys=np.zeros((capacity, 3)),
            order=np.zeros(capacity, np.int64),
            parameters=parameters.copy(),
            weights=weights.copy(),
            bounds=tabulate_bounds(problem.space),
            best=Solutions.blank(1, problem),
            rng=rng.stream(seed),
            scalars=scalars,
        )

    def expect_initial(self, state: CMAESState, count: int) -> None:
        """End the first run after one generation, and start a local run around its best row."""
        scalars = state.scalars[0]
        scalars["run_count"], scalars["next_level"] = -1, -LEVEL_STEP
        scalars["local_credit"], scalars["local_step_factor"] = 1.0, INITIAL_STEP_FACTOR

    def ask_solution(self, state: CMAESState, x: np.ndarray, tag: np.ndarray, progress: float) -> int:
        with selecting_sample(state, tag, is_new=True):
            return ask(state, x[np.newaxis], progress)

    def tell_solution(self, state: CMAESState, scored: Solutions, tag: np.ndarray, progress: float) -> None:
        if not is_from_current_run(state, tag):
            absorb(state, scored)
            return
        with selecting_sample(state, tag, is_new=False):
            tell(state, scored, progress)

    def report(self, state: CMAESState) -> dict[str, int]:
        return {"restarts": max(int(state.scalars[0]["run_count"]) - 1, 0)}
