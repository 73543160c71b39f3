"""Simulation of the second time point, at which late gates override their outputs."""

from typing import Any, NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.jit.simd import any_nonzero, count_bits, sum_lanes
from dmeta_logic.simulation.cellnoptr import get_max_steps
from dmeta_logic.simulation.scoring import compute_score, sum_errors
from dmeta_logic.simulation.simulator import (
    SimulationBuffers,
    allocate_buffers,
    list_active_gates,
    run_to_steady_state,
    set_species,
    step_block,
)
from dmeta_logic.simulation.tables import CueMasks, GateTable, Targets
from dmeta_logic.simulation.vectors import allocate_vectors, load, store, zeros


class SecondTimeData(NamedTuple):
    early: GateTable
    late: GateTable
    cues: CueMasks
    targets: Targets
    first_state: np.ndarray
    early_literal_count: int
    cellnoptr: bool


class SecondTimeBuffers(NamedTuple):
    early: SimulationBuffers
    late: SimulationBuffers
    cues: CueMasks
    """The experiment's cues with the late outputs clamped, starting one step after `first_state`."""


@kernel(allocates=True)
def allocate_second_time_buffers(data: SecondTimeData) -> SecondTimeBuffers:
    blocks, n, _ = data.cues.free.shape
    free, clamped_on, initial_state = (
        allocate_vectors(blocks, n),
        allocate_vectors(blocks, n),
        allocate_vectors(blocks, 2 * n),
    )
    cues = CueMasks(free, clamped_on, initial_state, data.cues.selection_masks, 1, data.cues.word_count)
    early = allocate_buffers(data.early, cues)
    list_active_gates(data.early, cues, early)
    return SecondTimeBuffers(early, allocate_buffers(data.late, cues), cues)


@kernel
def _select_late_gates(data: SecondTimeData, buffers: SimulationBuffers, x: np.ndarray) -> int:
    """Activate the late gates of `x` and return their literal count. CellNOptR applies one gate a species."""
    late, literal_count = data.late, 0
    for species in range(len(buffers.active_ends)):
        first_variable = len(x)
        for gate in range(late.offsets[species], late.offsets[species + 1]):
            if x[late.variables[gate]]:
                literal_count += late.sizes[gate]
                first_variable = min(first_variable, late.variables[gate])
        for gate in range(late.offsets[species], late.offsets[species + 1]):
            variable = late.variables[gate]
            buffers.selection_bits[variable] = variable == first_variable if data.cellnoptr else x[variable]
    list_active_gates(late, data.cues, buffers)
    return literal_count


@kernel
def _clamp_late_outputs(data: SecondTimeData, buffers: SecondTimeBuffers, block: int) -> None:
    """Take one step from `first_state`, and clamp each late output at the value of its late gates."""
    first, initial = data.first_state[block], buffers.cues.initial_state[block]
    late_values = buffers.late.state[block]
    step_block(data.early, data.cues, buffers.early, block, first, first, initial)
    step_block(data.late, data.cues, buffers.late, block, first, first, late_values)
    start = 0
    for species, end in enumerate(buffers.late.active_ends):
        free, clamped_on = load(data.cues.free[block], species), load(data.cues.clamped_on[block], species)
        if end > start:
            free, clamped_on = zeros(), load(late_values, 2 * species)
            set_species(initial, species, clamped_on)
        store(buffers.cues.free[block], species, free)
        store(buffers.cues.clamped_on[block], species, clamped_on)
        start = end


@kernel
def _run_as_cellnoptr(gates: GateTable, cues: CueMasks, buffers: SimulationBuffers) -> None:
    """Simulate so that only the entries that change in the last step are undefined."""
    n = len(buffers.active_ends)
    for block in range(len(cues.free)):
        old, new, spare = cues.initial_state[block], buffers.state[block], buffers.scratch[block]
        for t in range(get_max_steps(n)):
            changed = step_block(gates, cues, buffers, block, old, old, new)
            old, new, spare = new, spare, new
            if t and not any_nonzero(changed):
                break
        for species in range(n):
            store(buffers.undefined[block], species, load(old, 2 * species) ^ load(new, 2 * species))


@kernel
def evaluate_late_gates(
    data: SecondTimeData, buffers: SecondTimeBuffers, x: np.ndarray
) -> tuple[int, int, int]:
    """Simulate the late gates `x`. Return the error sum and the counts of undefined readouts and literals."""
    literal_count = data.early_literal_count + _select_late_gates(data, buffers.late, x)
    for block in range(len(data.cues.free)):
        _clamp_late_outputs(data, buffers, block)
    if data.cellnoptr:
        _run_as_cellnoptr(data.early, buffers.cues, buffers.early)
    else:
        run_to_steady_state(data.early, buffers.cues, buffers.early)
    undefined = zeros()
    for species in data.targets.readouts:
        buffers.early.undefined[0, species, 0] = 0  # the baseline is not scored
        for block in range(len(data.cues.free)):
            undefined += count_bits(load(buffers.early.undefined[block], species))
    return (
        sum_errors(data.targets, buffers.early, 0, True),
        sum_lanes(undefined),
        literal_count,
    )


@kernel(allocates=True)
def score_late_rows(
    data: SecondTimeData, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: np.uint64
) -> None:
    buffers = allocate_second_time_buffers(data)
    for row in range(start, stop):
        out[row, 0] = compute_score(data.targets, *evaluate_late_gates(data, buffers, x[row]))


@kernel(allocates=True)
def simulate_late_gates(data: SecondTimeData, x: np.ndarray) -> Any:
    """Return the `state` and `undefined` buffers at the second time for the late gates `x`."""
    buffers = allocate_second_time_buffers(data)
    evaluate_late_gates(data, buffers, x)
    return buffers.early.state, buffers.early.undefined
