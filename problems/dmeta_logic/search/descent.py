"""The local search of the second time point: first-improvement descent over the late gates."""

from typing import NamedTuple

import numpy as np

import dmeta
from dmeta.jit import copy, kernel, record
from dmeta.rng import below
from dmeta_logic.simulation.late_gates import (
    SecondTimeData,
    allocate_second_time_buffers,
    evaluate_late_gates,
)
from dmeta_logic.simulation.scoring import compute_score

MIGRATIONS = (dmeta.Migration(renamed={"now": "scalars", "move": "move_index", "failures": "failure_count"}),)


class DescentState(NamedTuple):
    scalars: np.ndarray
    trial: np.ndarray


def create_descent_state(variable_count: int) -> DescentState:
    return DescentState(record(move_index=0, failure_count=0), np.zeros(variable_count, np.uint8))


@kernel(allocates=True)
def run_descent(
    data: SecondTimeData,
    state: DescentState,
    x: np.ndarray,
    f: np.ndarray,
    rng: np.ndarray,
    fresh: bool,
    allowance: int,
) -> tuple[int, bool]:
    """Flip each gate in turn, with and without the other gates of its output, until `f` stops improving."""
    buffers, late, scalars, trial = (
        allocate_second_time_buffers(data),
        data.late,
        state.scalars[0],
        state.trial,
    )
    move_count = 2 * len(x)
    if fresh:
        scalars.move_index, scalars.failure_count = below(rng, move_count), 0
    for used in range(1, allowance + 1):
        scalars.move_index = (scalars.move_index + 1) % move_count
        gate = scalars.move_index // 2
        copy(x, trial)
        for species in range(len(late.offsets) - 1 if scalars.move_index % 2 else 0):
            if late.offsets[species] <= gate < late.offsets[species + 1]:
                for other in range(late.offsets[species], late.offsets[species + 1]):
                    trial[late.variables[other]] = 0
        trial[late.variables[gate]] = not x[late.variables[gate]]
        score = compute_score(data.targets, *evaluate_late_gates(data, buffers, trial))
        if score < f[0]:
            f[0], scalars.failure_count = score, 0
            copy(trial, x)
            return used, False
        scalars.failure_count += 1
        if scalars.failure_count == move_count:
            return used, True
    return allowance, False
