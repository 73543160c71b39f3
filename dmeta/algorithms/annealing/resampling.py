"""Collective operations on chains: resampling, move control, and the start and end of an anneal.

`run_collective_step` operates on the chains of one island, or on the joined chains of all islands.
"""

import math

import numpy as np

from dmeta import rng
from dmeta.algorithms.annealing import chains as steps
from dmeta.algorithms.annealing.chains import BEST_MIGRANT_ROW, BEST_ROW, FINAL_ROW, AnnealingState
from dmeta.algorithms.annealing.schedule import MIN_COOLING_FACTOR, begin_cooling
from dmeta.jit import kernel
from dmeta.solutions import Solutions, copy_row, find_best_row

# The phases of an anneal.
STARTING, WARMING, COOLING, REFINING, FROZEN = range(5)
# Bit flags of `pending_events`.
RESAMPLING, CONTROL, WARM_UP_END, ANNEAL_END = 1, 2, 4, 8

TARGET_ACCEPTANCE = 0.44
#: The start temperature is this quantile of the uphill moves in the warm-up.
UPHILL_QUANTILE = 0.5


@kernel
def control_moves(state: AnnealingState) -> None:
    """ln theta += K (rho - 0.44), with each variable's own acceptance ratio."""
    scalars, proposed, accepted = state.scalars[0], 0, 0
    for j in range(len(state.variables)):
        variable = state.variables[j]
        if variable.proposed:
            error = variable.accepted / variable.proposed - TARGET_ACCEPTANCE
            variable["move_size"] = (
                steps.get_move_size(state, j) / scalars.move_scale * math.exp(state.config[0].gain * error)
            )
        proposed, accepted = proposed + variable.proposed, accepted + variable.accepted
        variable.proposed = variable.accepted = 0
    scalars.acceptance, scalars.since_control = accepted / proposed, 0


@kernel(forceinline=True)
def resample_chains(state: AnnealingState) -> int:
    """Resample the chains by Boltzmann weight, and return the number of distinct states drawn."""
    current, chains, cumulative_weights = state.current, state.chains, state.cumulative_weights
    best_index, total = find_best_row(current), 0.0
    for i in range(len(chains)):
        if current.violation[i] == current.violation[best_index]:
            excess = current.f[i, 0] - current.f[best_index, 0]
            total += math.exp(-excess / state.scalars[0].temperature) if excess > 0 else 1.0
        cumulative_weights[i] = total
        chains[i].copy_count = 0
    for _ in range(len(chains)):
        draw, source, span = rng.uniform(state.rng) * total, 0, len(chains)
        while span > 1:
            half = span // 2
            source += half * (cumulative_weights[source + half - 1] <= draw)
            span -= half
        chains[source].copy_count += 1
    # Chains are interchangeable, so drawn states keep their rows and only extra copies are written.
    distinct_count, free_row = 0, 0
    for source in range(len(chains)):
        distinct_count += chains[source].copy_count > 0
        for _ in range(chains[source].copy_count - 1):
            while chains[free_row].copy_count:
                free_row += 1
            copy_row(current, source, current, free_row)
            free_row += 1
    return distinct_count


@kernel(forceinline=True)
def adapt_interval(state: AnnealingState, distinct_count: int) -> None:
    """ln R += 2 ln 2 (a - a*). R is a real number, since rounding would fix it at 1 or 2."""
    scalars, chains = state.scalars[0], len(state.chains)
    scalars.adoption = distinct_count / chains
    if state.config[0].adoption > 0:
        # The rate lies between 1 / P and what equal energies give, which for many chains is 0 to 1 - 1 / e.
        # The target is rescaled to that range; otherwise two chains could never fall below it.
        minimum, maximum = 1 / chains, 1 - (1 - 1 / chains) ** chains
        target = minimum + (maximum - minimum) * state.config[0].adoption / (1 - 1 / math.e)
        scalars.interval = min(max(scalars.interval * 4.0 ** (scalars.adoption - target), 1.0), 1e9)


@kernel
def _estimate_temperature(uphill_histogram: np.ndarray) -> float:
    total, below = 0, 0
    for count in uphill_histogram:
        total += count
    for power in range(steps.HISTOGRAM_BINS):
        below += uphill_histogram[power]
        if below > UPHILL_QUANTILE * total:
            return 2.0 ** (power + 1 - steps.HISTOGRAM_BINS // 2)
    return 1.0  # no move went uphill


@kernel
def _end_warm_up(state: AnnealingState) -> None:
    scalars = state.scalars[0]
    if scalars.start_temperature == 0:
        scalars.start_temperature = _estimate_temperature(state.uphill_histogram)
    scalars.phase, scalars.total_chains = COOLING, len(state.chains)
    scalars.temperature = scalars.start_temperature
    begin_cooling(state)


@kernel
def _end_anneal(state: AnnealingState) -> None:
    scalars, config, best_index = state.scalars[0], state.config[0], find_best_row(state.current)
    steps.copy_if_better(state.current, best_index, state.saved_solutions, FINAL_ROW)
    # A planned anneal that froze early leaves budget for another.
    repeats = config.repeats or (config.cooling == 0 and scalars.progress < 1)
    scalars.phase = REFINING if config.refines else STARTING if repeats else FROZEN
    scalars.anneals += 1
    if repeats:
        # A revisit starts at a log-uniform temperature, to cover both small and large moves.
        scalars.revisiting = rng.uniform(state.rng) < config.revisit
        scalars.temperature = scalars.start_temperature * (
            MIN_COOLING_FACTOR ** rng.uniform(state.rng) if scalars.revisiting else 1.0
        )


@kernel
def run_collective_step(state: AnnealingState) -> None:
    """Process and clear `pending_events`."""
    scalars = state.scalars[0]
    if scalars.pending_events & CONTROL:
        control_moves(state)
    if scalars.pending_events & ANNEAL_END:
        _end_anneal(state)
    elif scalars.pending_events & WARM_UP_END:
        _end_warm_up(state)
    elif scalars.pending_events & RESAMPLING:
        scalars.since_resampling = 0
        if len(state.chains) > 1:
            adapt_interval(state, resample_chains(state))
    scalars.pending_events = 0


def pool(states: list[AnnealingState]) -> None:
    """Run one collective step on the joined chains of `states`, and copy the result back."""
    joined = _join_states(states)
    scalars, saved = joined.scalars[0], joined.saved_solutions
    if scalars["phase"] == COOLING:
        # `saved` has the best of all annealing islands, so only another algorithm's migrant can beat it.
        if steps.copy_if_better(saved, BEST_MIGRANT_ROW, saved, BEST_ROW):
            copy_row(saved, BEST_MIGRANT_ROW, joined.current, int(joined.current.f.argmax()))
        scalars["pending_events"] |= RESAMPLING * scalars["resampled_locally"]
    run_collective_step(joined)
    scalars["resampled_locally"], scalars["since_round"] = False, 0
    scalars["last_round_clock"] = scalars["round_clock"]
    for i, state in enumerate(states):
        for local, shared in zip((*state.current, state.chains), (*joined.current, joined.chains)):
            local[:] = shared[i * len(local) : (i + 1) * len(local)]
        for local, shared in zip(
            (*state.saved_solutions, state.variables, state.scalars),
            (*saved, joined.variables, joined.scalars),
        ):
            local[:] = shared
        if i:  # only the first island keeps the joined counts
            state.variables["proposed"] = state.variables["accepted"] = 0


def _join_states(states: list[AnnealingState]) -> AnnealingState:
    """Concatenate the chains. Schedules diverge between rounds, so they are averaged."""
    first = states[0]
    records = np.concatenate([state.scalars for state in states])
    variables = np.stack([state.variables for state in states])
    joined = first._replace(
        current=Solutions.join(state.current for state in states),
        chains=np.concatenate([state.chains for state in states]),
        cumulative_weights=np.zeros(len(states) * len(first.chains)),
        uphill_histogram=np.sum([state.uphill_histogram for state in states], axis=0),
    )
    # Each island counts steps from its own start of the anneal, so convert to the first island's count.
    joined.chains["last_change_step"] += np.repeat(records["step"][0] - records["step"], len(first.chains))
    with np.errstate(divide="ignore"):
        for name in ("temperature", "move_scale", "interval"):
            joined.scalars[name] = _compute_geometric_mean(records[name])
        joined.variables["move_size"] = _compute_geometric_mean(variables["move_size"])
    for name in ("proposed", "accepted"):
        joined.variables[name] = variables[name].sum(axis=0)
    for name in ("pending_events", "resampled_locally"):
        joined.scalars[name] = np.bitwise_or.reduce(records[name])
    joined.scalars["round_clock"] = records["round_clock"].max()
    for state in states[1:]:
        for row in (BEST_ROW, FINAL_ROW, BEST_MIGRANT_ROW):
            steps.copy_if_better(state.saved_solutions, row, joined.saved_solutions, row)
    return joined


def _compute_geometric_mean(values: np.ndarray) -> np.ndarray:
    return np.exp(np.log(values).mean(axis=0))
