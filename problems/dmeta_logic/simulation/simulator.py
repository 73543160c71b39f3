"""Synchronous Boolean simulation of 512 combinations of selection and condition at a time."""

from typing import Any, NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.jit.simd import any_nonzero
from dmeta_logic.simulation.tables import CueMasks, GateTable
from dmeta_logic.simulation.vectors import allocate_vectors, load, store, zeros

# Most selections reach a fixed point by this step, so earlier cycle detection only costs time.
FIRST_REFERENCE_STEP = 10


class SimulationBuffers(NamedTuple):
    """The selections of one pass and their simulated states."""

    selection_bits: np.ndarray
    """For each variable, one bit for each selection that includes it."""
    active_gates: np.ndarray
    """The gates of any selection, as rows of two literals, the selection bits and the gate index."""
    active_ends: np.ndarray
    """For each species, the end of its rows in `active_gates`."""
    state: np.ndarray
    undefined: np.ndarray
    scratch: np.ndarray


@kernel(allocates=True)
def allocate_buffers(gates: GateTable, cues: CueMasks) -> SimulationBuffers:
    block_count, n, _ = cues.free.shape
    return SimulationBuffers(
        np.empty(gates.variable_count + 1, np.uint8),
        np.empty((len(gates.sizes) + 1, 4), np.uint32),
        np.empty(n, np.uint32),
        allocate_vectors(block_count, 2 * n),
        allocate_vectors(block_count, n),
        allocate_vectors(block_count, 3 * n),
    )


@kernel
def list_active_gates(gates: GateTable, cues: CueMasks, buffers: SimulationBuffers) -> None:
    """Fill `active_gates` and `active_ends` from `selection_bits`."""
    buffers.selection_bits[gates.variable_count] = (1 << cues.selections_per_pass) - 1
    count = np.uint32(0)
    for species in range(len(buffers.active_ends)):
        for gate in range(gates.offsets[species], gates.offsets[species + 1]):
            bits = buffers.selection_bits[gates.variables[gate]]
            buffers.active_gates[count, 0] = gates.literals[gate, 0]
            buffers.active_gates[count, 1] = gates.literals[gate, 1]
            buffers.active_gates[count, 2] = bits
            buffers.active_gates[count, 3] = gate
            count = np.uint32(count + (bits != 0))
        buffers.active_ends[species] = count


@kernel(forceinline=True)
def apply_extra_literals(gates: GateTable, gate: int, state: np.ndarray, value: Any) -> Any:
    """Return the AND of `value` and the literals of `gate` after its second."""
    if gates.literals.shape[1] > 2:
        for k in range(2, gates.sizes[gate]):
            value &= load(state, gates.literals[gate, k])
    return value


@kernel(forceinline=True)
def set_species(state: np.ndarray, species: int, value: Any) -> None:
    store(state, 2 * species, value)
    store(state, 2 * species + 1, ~value)


@kernel(forceinline=True)
def step_block(
    gates: GateTable,
    cues: CueMasks,
    buffers: SimulationBuffers,
    block: int,
    first_literals: np.ndarray,
    old: np.ndarray,
    new: np.ndarray,
) -> Any:
    """Advance one block from `old` to `new`, and return the bits in which any species changed.

    Each gate reads its first literal from `first_literals`, which is `old` except in CellNOptR's first step.
    """
    active, free, clamped_on = buffers.active_gates, cues.free[block], cues.clamped_on[block]
    changed = zeros()
    k = np.uint32(0)
    for species in range(len(buffers.active_ends)):
        value = zeros()
        end = buffers.active_ends[species]
        while k < end:
            gate_value = load(first_literals, active[k, 0]) & load(old, active[k, 1])
            gate_value &= load(cues.selection_masks, active[k, 2])
            value |= apply_extra_literals(gates, active[k, 3], old, gate_value)
            k = np.uint32(k + 1)
        value = value & load(free, species) | load(clamped_on, species)
        changed |= value ^ load(old, 2 * species)
        set_species(new, species, value)
    return changed


@kernel(forceinline=True)
def is_self_loop(gates: GateTable, gate: int, literal: int) -> bool:
    return gates.sizes[gate] == 1 and gates.literals[gate, 0] == literal


@kernel(forceinline=True)
def _set_always_on(
    gates: GateTable, cues: CueMasks, buffers: SimulationBuffers, block: int, state: Any
) -> None:
    """Complete step 1, in which X OR NOT X is true although X is undefined."""
    for species in gates.always_on:
        positive = negative = 0
        for k in range(buffers.active_ends[species - 1] if species else 0, buffers.active_ends[species]):
            gate, selections = buffers.active_gates[k, 3], buffers.active_gates[k, 2]
            positive |= selections * is_self_loop(gates, gate, 2 * species)
            negative |= selections * is_self_loop(gates, gate, 2 * species + 1)
        on_bits = load(cues.selection_masks, positive & negative) & load(cues.free[block], species)
        set_species(state, np.int64(species), load(state, 2 * species) | on_bits)


@kernel
def run_to_steady_state(gates: GateTable, cues: CueMasks, buffers: SimulationBuffers) -> bool:
    """Simulate n species. An entry that changes between steps n and 2n is undefined; return whether any is.

    A block stops early once each bit is at a fixed point or has returned to its state at a reference step.
    """
    n = len(buffers.active_ends)
    any_undefined = False
    for block in range(len(cues.free)):
        old, new, spare = cues.initial_state[block], buffers.state[block], buffers.scratch[block]
        reference, undefined = buffers.scratch[block, 2 * n :], buffers.undefined[block]
        reference_step = min(FIRST_REFERENCE_STEP, n)
        changed = periodic = zeros()
        t = 0
        while t < 2 * n and (t < 2 or any_nonzero(changed & ~periodic)):
            if t == reference_step:
                reference_step = min(2 * t, n)
                periodic = zeros()
                for species in range(n):
                    store(reference, species, load(old, 2 * species))
                    store(undefined, species, zeros())
            changed = step_block(gates, cues, buffers, block, old, old, new)
            if not t:
                _set_always_on(gates, cues, buffers, block, new)
            old, new, spare = new, spare, new
            t += 1
            if t > min(FIRST_REFERENCE_STEP, n):
                any_difference = zeros()
                for species in range(n):
                    difference = load(old, 2 * species) ^ load(reference, species)
                    store(undefined, species, load(undefined, species) | difference)
                    any_difference |= difference
                periodic |= ~any_difference
        # The last two states agree wherever they are defined, so `buffers.state` may hold either.
        oscillating = changed if t <= n else ~zeros()
        any_undefined |= any_nonzero(oscillating)
        for species in range(n):
            store(undefined, species, load(undefined, species) & oscillating)
    return any_undefined
