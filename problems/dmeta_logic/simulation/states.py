"""Steady states of a given model, as arrays of 0, 1 and NaN."""

from collections.abc import Iterable, Mapping

import numpy as np

import dmeta
from dmeta.jit import compile_once
from dmeta_logic.model.network import Network
from dmeta_logic.simulation import tables
from dmeta_logic.simulation.late_gates import SecondTimeData, simulate_late_gates
from dmeta_logic.simulation.scoring import simulate_selection
from dmeta_logic.simulation.tables import Treatments


def require_species(network: Network, names: Iterable[str]) -> None:
    known = set(network.species)
    for name in names:
        if name not in known:
            raise dmeta.InputError(f"The network has no species {name!r}.{dmeta.suggest(name, known)}")


def unpack_states(state: np.ndarray, undefined: np.ndarray, condition_count: int) -> np.ndarray:
    """Convert simulation buffers to (1 + condition, species) values, baseline first; NaN is undefined."""
    values = tables.unpack_bits(state[:, ::2], condition_count)
    return np.where(tables.unpack_bits(undefined, condition_count), np.nan, values)


def build_model_table(model: Network, indices: Mapping[str, int]) -> tables.GateTable:
    """Tabulate `model` with all its gates forced in."""
    return tables.build_gate_table(model, indices, dict.fromkeys(range(len(model.gates)), True))


def simulate_model(
    gates: tables.GateTable, cues: tables.CueMasks, cellnoptr: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Return the `state` and `undefined` buffers of a table without variables."""
    return compile_once(lambda: simulate_selection(gates, cues, cellnoptr or None, np.empty(0, np.uint8)))


def compute_steady_states(
    model: Network,
    stimuli: Treatments,
    inhibitors: Treatments,
    condition_count: int,
    cellnoptr: bool,
    activators: Treatments | None = None,
    late: Network | None = None,
) -> np.ndarray:
    """Return the (1 + condition, species) steady states of `model`, baseline first; NaN is undefined.

    With `late` gates over the same species, return those of the second time point. They are undefined in
    every condition in which `model` has no steady state.
    """
    require_species(model, [*stimuli, *inhibitors])
    indices = {name: i for i, name in enumerate(model.species)}
    gates = build_model_table(model, indices)
    cues = tables.build_cue_masks(indices, stimuli, inhibitors, condition_count, activators=activators)
    state, undefined = simulate_model(gates, cues, cellnoptr)
    first = unpack_states(state, undefined, condition_count)
    if late is None:
        return first
    unused_targets = tables.build_targets([0], np.zeros((condition_count, 1)))
    data = SecondTimeData(
        gates, tables.build_gate_table(late, indices, {}), cues, unused_targets, state, 0, cellnoptr
    )
    state, undefined = compile_once(lambda: simulate_late_gates(data, np.ones(len(late.gates), np.uint8)))
    return np.where(
        np.isnan(first).any(axis=1, keepdims=True), np.nan, unpack_states(state, undefined, condition_count)
    )
