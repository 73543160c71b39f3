"""Parallel simulated annealing after Lou and Reinitz (2016): its settings and the phases of an anneal."""

import dataclasses
import math
from typing import Any

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.annealing import chains as steps
from dmeta.algorithms.annealing import resampling
from dmeta.algorithms.annealing.chains import BEST_MIGRANT_ROW, BEST_ROW, FINAL_ROW, AnnealingState
from dmeta.algorithms.annealing.resampling import COOLING, FROZEN, REFINING, STARTING, WARMING
from dmeta.algorithms.annealing.schedule import begin_cooling, update_temperature
from dmeta.algorithms.base import DONE, PAUSE, Algorithm
from dmeta.errors import require_between, require_count
from dmeta.jit import copy, kernel, record
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row, find_best_row
from dmeta.spaces import Real, Space

SWEEPS_BEFORE_LOCAL_SEARCH = 20
#: Repeated anneals stall after this many without improvement. T falls by about e^20 until the chains freeze.
ANNEALS_TO_STALL, E_FOLDS_TO_FREEZE = 20, 20
#: The default number of rounds in a budget, or while T falls by a factor e.
ROUNDS_PER_BUDGET, ROUNDS_PER_E_FOLD = 40, 2
#: Measuring the start temperature takes at least these steps, and at most this fraction of the budget.
MEASURING_STEPS, MEASURING_FRACTION = 32, 0.05


@kernel
def _is_round_due(state: AnnealingState) -> bool:
    scalars, config = state.scalars[0], state.config[0]
    if config.cooling == 0 and not math.isnan(scalars.progress):
        scalars.round_clock = ROUNDS_PER_BUDGET * scalars.progress
    elif scalars.phase == COOLING:
        scalars.round_clock = ROUNDS_PER_E_FOLD * math.log(scalars.start_temperature / scalars.temperature)
    if scalars.pending_events & (resampling.WARM_UP_END | resampling.ANNEAL_END):
        return True
    if config.pool_every:
        return scalars.since_round >= config.pool_every
    return abs(scalars.round_clock - scalars.last_round_clock) >= 1


@kernel
def _initialize_chains(state: AnnealingState) -> None:
    if not state.scalars[0].revisiting:
        steps.randomize_chains(state)
        return
    steps.copy_if_better(state.saved_solutions, BEST_MIGRANT_ROW, state.saved_solutions, BEST_ROW)
    for chain in range(len(state.chains)):
        copy(state.saved_solutions.x[BEST_ROW], state.current.x[chain])


@kernel
def ask(state: AnnealingState, x: np.ndarray, progress: float) -> int:
    scalars = state.scalars[0]
    scalars.progress = progress
    if scalars.pending_events:
        if state.config[0].pools and _is_round_due(state):
            return PAUSE
        scalars.resampled_locally |= scalars.pending_events & resampling.RESAMPLING != 0
        resampling.run_collective_step(state)
    if scalars.phase == FROZEN:
        return DONE
    if scalars.phase == REFINING:
        steps.request_current_state(state, 0, find_best_row(state.current))
        return 1
    if scalars.phase == STARTING:
        _initialize_chains(state)
        for chain in range(len(state.chains)):
            steps.request_current_state(state, chain, chain)
        return len(state.chains)
    return steps.propose_moves(state)


@kernel
def refines(state: AnnealingState) -> bool:
    """Refine the final state of each anneal, and the best initial point, which may be user-supplied."""
    scalars = state.scalars[0]
    return scalars.phase == REFINING or (scalars.phase == STARTING and scalars.anneals == 0)


@kernel
def _begin_anneal(state: AnnealingState) -> None:
    scalars, config = state.scalars[0], state.config[0]
    if scalars.anneals == 0:
        scalars.phase = WARMING
        return
    scalars.phase = COOLING
    scalars.move_scale = 1.0 if config.binary else math.sqrt(scalars.temperature / scalars.start_temperature)
    if config.length < 0 or config.cooling > 0:  # short planned anneals share their adapted move sizes
        for variable in state.variables:
            variable["move_size"] = variable.initial_move_size
    begin_cooling(state)


@kernel(forceinline=True)
def _update_pending_events(state: AnnealingState) -> None:
    scalars, config = state.scalars[0], state.config[0]
    if scalars.since_control >= config.control_steps and scalars.start_temperature > 0:
        scalars.pending_events |= resampling.CONTROL
    if scalars.phase == WARMING:
        is_over_budget = scalars.start_temperature == 0 and scalars.progress > MEASURING_FRACTION
        if scalars.step >= config.warm_up_steps or is_over_budget:
            scalars.pending_events |= resampling.WARM_UP_END
        return
    if scalars.total_chains > 1 and scalars.since_resampling + 0.5 > scalars.interval:
        scalars.pending_events |= resampling.RESAMPLING
    if steps.detect_freezing(state) or scalars.step >= config.length >= 0:
        scalars.pending_events |= resampling.ANNEAL_END


@kernel
def tell(state: AnnealingState, scored: Solutions, progress: float) -> None:
    scalars = state.scalars[0]
    if scalars.phase in (STARTING, REFINING):
        for row in range(len(scored.x)):
            copy_row(scored, row, state.current, state.batch_chains[row])
            steps.copy_if_better(scored, row, state.saved_solutions, BEST_ROW)
        if scalars.phase == REFINING:
            scalars.phase = STARTING
            return
        _begin_anneal(state)
    else:
        steps.accept_moves(state, scored)
        scalars.step += 1
        scalars.since_control += 1
        scalars.since_resampling += 1
        scalars.since_round += 1
        if scalars.phase == COOLING:
            update_temperature(state)
    _update_pending_events(state)


@kernel
def absorb(state: AnnealingState, migrants: Solutions) -> None:
    best_index = find_best_row(migrants)
    steps.copy_if_better(migrants, best_index, state.saved_solutions, BEST_MIGRANT_ROW)


def _create_variables(space: Space) -> np.ndarray:
    variables = np.zeros(space.size, steps.VARIABLE)
    if isinstance(space, Real):
        variables["lower"], variables["upper"] = space.search_lower, space.search_upper
        variables["start_lower"], variables["start_upper"] = space.start_lower, space.start_upper
        variables["log"], variables["integer"] = space.log, space.integer
        extent, box = space.search_upper - space.search_lower, space.start_upper - space.start_lower
        box = np.where(box > 0, box, np.minimum(extent, np.maximum(np.abs(space.start_lower), 1)))
        # The limit keeps a variable that has no effect from diverging.
        variables["initial_move_size"], variables["max_move_size"] = box / 4, np.minimum(extent, 1000 * box)
        variables["min_move_size"] = np.where(space.integer & ~space.log, 0.25, 1e-100 * box)
    else:
        variables["start_upper"], variables["max_move_size"] = 2, max(space.size / 8, 0.5)
        variables["initial_move_size"] = variables["min_move_size"] = 0.5
    variables["move_size"] = variables["initial_move_size"]
    return variables


@dataclasses.dataclass(frozen=True)
class Annealing(Algorithm):
    """Parallel simulated annealing with Boltzmann resampling (Lou and Reinitz 2016).

    Each island has `chains` chains. A step moves one variable of each, and a sweep is a step per variable.

    - `temperature` is the initial one, held for `warm_up` sweeps. None measures it in those sweeps.
    - `cooling` is one chain's rate: P chains multiply T by 1 - P * cooling each step, until one freezes
      to within `tolerance`. None fits the rate to the problem and the budget.
    - Every `control_every` sweeps, move sizes are adjusted with this `gain` towards 44% acceptance.
    - Chains are resampled every `resample_every` steps. None adapts that to the `adoption` rate.
    - Islands pool their chains at most every `pool_every` steps, and otherwise use only their own.
      1 is the published algorithm; None pools about 40 times a run.
    - `sweeps` makes it repeat anneals of that length, a fraction `revisit` of them from the best state.
      With `local_search`, on a problem that has one, it refines the end of each, and `sweeps` defaults to 20.
    """

    chains: int = 8
    temperature: float | None = None
    cooling: float | None = None
    warm_up: int = 2
    tolerance: float | None = None
    control_every: int = 10
    gain: float = 3.0
    resample_every: int | None = None
    adoption: float = 0.5
    pool_every: int | None = None
    sweeps: int | None = None
    revisit: float = 0.5
    local_search: bool = True

    migrations = history.ANNEALING
    ask = staticmethod(ask)
    build = staticmethod(steps.build)
    refines = staticmethod(refines)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)
    pool = staticmethod(resampling.pool)

    def __post_init__(self) -> None:
        require_count("chains", self.chains)
        require_count("warm_up", self.warm_up, 0)
        require_count("control_every", self.control_every)
        require_between("gain", self.gain, 0, 100)
        require_between("adoption", self.adoption, 0.01, 0.63)
        require_between("revisit", self.revisit, 0, 1)
        for name, minimum in (("resample_every", 1), ("pool_every", 1), ("sweeps", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), minimum)
        for name, low, high in (
            ("temperature", 1e-100, 1e100),
            ("cooling", 1e-15, 0.5),
            ("tolerance", 1e-100, 1e100),
        ):
            if getattr(self, name) is not None:
                require_between(name, getattr(self, name), low, high)

    def batch_size(self, problem: Problem) -> int:
        return int(self.chains)

    def _uses_local_search(self, problem: Problem) -> bool:
        return bool(self.local_search) and problem.has_local_search

    def _get_anneal_sweeps(self, problem: Problem) -> int | None:
        """Return the sweeps per anneal, or None if the budget or freezing ends it."""
        if self.sweeps is None and self.cooling is None and self._uses_local_search(problem):
            return SWEEPS_BEFORE_LOCAL_SEARCH
        return self.sweeps

    def pools(self, problem: Problem) -> bool:
        """Return False for short anneals unless `pool_every` is set: independent ones search better."""
        return self._get_anneal_sweeps(problem) is None or self.pool_every is not None

    def patience(self, problem: Problem) -> float:
        sweeps = self._get_anneal_sweeps(problem)
        if sweeps is not None:
            anneal_evaluations = float(sweeps * problem.space.size * self.chains)
        elif self.cooling is not None and self._uses_local_search(problem):
            anneal_evaluations = E_FOLDS_TO_FREEZE / self.cooling
        else:
            return math.inf  # improvements are rare at high T; freezing ends the run
        return max(super().patience(problem), ANNEALS_TO_STALL * anneal_evaluations)

    def plans_by_budget(self) -> bool:
        return self.cooling is None and self.sweeps is None

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> AnnealingState:
        variables, chains = _create_variables(problem.space), int(self.chains)
        is_free = variables["max_move_size"] != 0
        free_variables = np.flatnonzero(is_free) if is_free.any() else np.zeros(1, int)
        scalars = record(
            **dict.fromkeys(("phase", "pending_events", "step", "anneals", "total_chains"), 0),
            **dict.fromkeys(("since_control", "since_resampling", "since_round"), 0),
            **dict.fromkeys(
                (
                    "cooling",
                    "progress",
                    "start_progress",
                    "planned_progress",
                    "round_clock",
                    "last_round_clock",
                ),
                0.0,
            ),
            **dict.fromkeys(("temperature", "start_temperature"), float(self.temperature or 0)),
            **dict.fromkeys(("acceptance", "adoption"), math.nan),
            **dict.fromkeys(("revisiting", "resampled_locally"), False),
            interval=float(self.resample_every or 1),
            move_scale=1.0,
            key=np.uint64(0),
        )
        return AnnealingState(
            current=Solutions.blank(chains, problem),
            saved_solutions=Solutions.blank(3, problem),
            chains=np.zeros(chains, steps.CHAIN),
            variables=variables,
            free_variables=free_variables,
            batch_chains=np.zeros(chains, int),
            cumulative_weights=np.zeros(chains),
            uphill_histogram=np.zeros(steps.HISTOGRAM_BINS, int),
            rng=rng.stream(seed),
            config=self._create_config(problem, len(free_variables), islands),
            scalars=scalars,
        )

    def _create_config(self, problem: Problem, sweep_steps: int, islands: int) -> np.ndarray:
        """Return the settings in steps, with 0 for None. A `length` of -1 means no fixed length."""
        sweeps, refining = self._get_anneal_sweeps(problem), self._uses_local_search(problem)
        return record(
            binary=not isinstance(problem.space, Real),
            refines=refining,
            repeats=refining or sweeps is not None,
            pools=islands > 1 and self.pools(problem),
            pool_every=int(self.pool_every or 0),
            length=-1 if sweeps is None else int(sweeps) * sweep_steps,
            revisit=0.0 if sweeps == 0 else float(self.revisit),
            cooling=float(self.cooling or 0),
            warm_up_steps=max(int(self.warm_up) * sweep_steps, 0 if self.temperature else MEASURING_STEPS),
            tolerance=float(self.tolerance or 0),
            freezing_steps=5 * max(100, sweep_steps),
            control_steps=int(self.control_every) * sweep_steps,
            gain=float(self.gain),
            adoption=0.0 if self.resample_every else float(self.adoption),
        )

    def report(self, state: AnnealingState) -> dict[str, Any]:
        scalars, variables = state.scalars[0], state.variables
        final_states = Solutions.join([state.saved_solutions.take([FINAL_ROW]), state.current])
        final = find_best_row(final_states)
        x = np.exp(final_states.x[final], out=final_states.x[final].astype(float), where=variables["log"])
        sizes = np.clip(
            variables["move_size"] * scalars["move_scale"],
            variables["min_move_size"],
            variables["max_move_size"],
        )
        return {
            "final_f": final_states.f[final, 0],
            "final_x": (("variable",), np.where(variables["integer"], np.floor(x + 0.5), x)),
            "start_temperature": scalars["start_temperature"],
            "temperature": scalars["temperature"],
            "acceptance": scalars["acceptance"],
            "move_size": (("variable",), sizes),
            "adoption": scalars["adoption"],
            "resampling_interval": scalars["interval"],
            "anneals": scalars["anneals"],
        }
