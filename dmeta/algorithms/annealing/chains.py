"""The state of the annealing chains, and one Metropolis step of all chains."""

import math
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import copy, kernel
from dmeta.solutions import Solutions, copy_row, is_better

#: The warm-up counts uphill moves by their binary exponent, starting at -HISTOGRAM_BINS / 2.
HISTOGRAM_BINS = 512

VARIABLE = np.dtype(
    [
        *((name, float) for name in ("lower", "upper", "start_lower", "start_upper")),
        *(
            (name, float) for name in ("move_size", "initial_move_size", "min_move_size", "max_move_size")
        ),  # theta
        *((name, int) for name in ("proposed", "accepted")),  # since the last move control
        *((name, bool) for name in ("log", "integer")),
    ],
    align=True,
)
CHAIN = np.dtype(
    [
        ("variable", int),  # the proposed move; -1 for none
        ("value", float),
        ("reference_energy", float),  # within the tolerance since `last_change_step`
        ("last_change_step", int),
        ("copy_count", int),  # scratch for resampling
    ],
    align=True,
)


class AnnealingState(NamedTuple):
    current: Solutions
    saved_solutions: Solutions  # BEST_ROW, FINAL_ROW and BEST_MIGRANT_ROW
    chains: np.ndarray
    variables: np.ndarray
    free_variables: np.ndarray  # indices of the variables with lower < upper
    batch_chains: np.ndarray  # the chain of each row in the batch
    cumulative_weights: np.ndarray
    uphill_histogram: np.ndarray
    rng: np.ndarray
    config: np.ndarray  # the settings
    scalars: np.ndarray


#: The best state visited, the best final state of an anneal, and the best migrant.
BEST_ROW, FINAL_ROW, BEST_MIGRANT_ROW = range(3)


@kernel(forceinline=True)
def copy_if_better(source: Solutions, i: int, target: Solutions, j: int) -> bool:
    """Copy row `i` of `source` to row `j` of `target` if it is better. Return whether it is."""
    is_improved = is_better(source, i, target, j)
    if is_improved:
        copy_row(source, i, target, j)
    return is_improved


@kernel(forceinline=True)
def get_move_size(state: AnnealingState, j: int) -> float:
    variable = state.variables[j]
    return min(
        max(variable["move_size"] * state.scalars[0].move_scale, variable.min_move_size),
        variable.max_move_size,
    )


@kernel
def randomize_chains(state: AnnealingState) -> None:
    """Set every chain to a random point of the start box."""
    x = state.current.x
    for chain in range(len(x)):
        for j in range(x.shape[1]):
            low, high = state.variables[j].start_lower, state.variables[j].start_upper
            # A bit's box is [0, 2), and storing it rounds down.
            x[chain, j] = low + (high - low) * rng.uniform(state.rng)


@kernel(forceinline=True)
def propose_moves(state: AnnealingState) -> int:
    """Draw a move for each chain and return the batch size. Moves out of bounds are rejected here."""
    scalars, binary = state.scalars[0], state.config[0].binary
    scalars.key = rng.bits(state.rng)
    j, count = state.free_variables[scalars.step % len(state.free_variables)], 0
    for i in range(len(state.chains)):
        chain = state.chains[i]
        if binary:  # in cyclic order, chains that resampling made equal would all try the same flip
            j = rng.below(state.rng, len(state.variables))
        word, variable = rng.bits(state.rng), state.variables[j]
        distance = -math.log(1.0 - rng.to_unit(word)) * get_move_size(state, j)
        chain.variable = j
        chain.value = (
            distance if binary else state.current.x[i, j] + distance * (1.0 - 2.0 * (word & np.uint64(1)))
        )
        variable.proposed += 1
        state.batch_chains[count] = i
        count += binary or variable.lower <= chain.value <= variable.upper
    if not count:  # a batch cannot be empty
        state.batch_chains[0] = 0
        state.chains[0].variable = -1
    return max(count, 1)


@kernel
def request_current_state(state: AnnealingState, row: int, chain: int) -> None:
    """Make `row` of the batch the current state of `chain`."""
    state.batch_chains[row] = chain
    state.chains[chain].variable = -1


@kernel
def build(state: AnnealingState, x: np.ndarray, start: int, stop: int) -> None:
    for row in range(start, stop):
        chain, moved = state.chains[state.batch_chains[row]], x[row]
        origin = state.current.x[state.batch_chains[row]]
        copy(origin, moved)
        if chain.variable < 0:
            continue
        if not state.config[0].binary:
            moved[chain.variable] = chain.value
            continue
        moved[chain.variable] = 1 - origin[chain.variable]
        row_key = rng.mix(state.scalars[0].key, row)
        for flip in range(int(chain.value)):
            j = int(rng.to_unit(rng.mix(row_key, flip)) * len(moved))
            moved[j] = 1 - origin[j]


@kernel(forceinline=True)
def accept_moves(state: AnnealingState, scored: Solutions) -> None:
    """Apply the Metropolis criterion to the energy if violations are equal; else prefer less violation."""
    current, temperature = state.current, state.scalars[0].temperature
    for row in range(len(scored.x)):
        i = state.batch_chains[row]
        j = state.chains[i].variable
        delta = scored.f[row, 0] - current.f[i, 0]
        if temperature == 0 and 0 < delta < np.inf:
            state.uphill_histogram[
                min(max(int(math.log2(delta) + HISTOGRAM_BINS / 2), 0), HISTOGRAM_BINS - 1)
            ] += 1
        if j < 0 or scored.violation[row] > current.violation[i]:
            continue
        # Between two failed points `delta` is NaN, so the move is accepted.
        uphill = scored.violation[row] == current.violation[i] and delta > 0
        if uphill and rng.uniform(state.rng) >= math.exp(-delta / temperature):
            continue
        copy_row(scored, row, current, i)
        state.variables[j].accepted += 1
        copy_if_better(current, i, state.saved_solutions, BEST_ROW)


@kernel(forceinline=True)
def detect_freezing(state: AnnealingState) -> bool:
    """Return whether the energy of any chain has stayed within the tolerance for `freezing_steps`."""
    scalars, config = state.scalars[0], state.config[0]
    frozen = False
    for i in range(len(state.chains)):
        chain, violation = state.chains[i], state.current.violation[i]
        energy = violation if violation > 0 else state.current.f[i, 0]
        default_tolerance = 1e-8 * abs(chain.reference_energy) + 1e-14 * scalars.start_temperature
        tolerance = config.tolerance if config.tolerance > 0 else default_tolerance
        if energy != chain.reference_energy and not abs(energy - chain.reference_energy) < tolerance:
            chain.reference_energy, chain.last_change_step = energy, scalars.step
        frozen |= scalars.step - chain.last_change_step >= config.freezing_steps
    return frozen
