"""The engine for small batches: one lattice with a byte per cell, and a transition table."""

from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.rng import mix
from dmeta_automaton.rule import CODES, EVENT_COUNT, PLANE_COUNT, PRECISION, apply_rule, quantise_probability
from dmeta_automaton.schedule import Model, Outputs, Visits, create_visits, place_agents, sample_visits

_TRIPLE_COUNT = 2 ** (3 * PLANE_COUNT)


class TransitionTable(NamedTuple):
    """The outcomes of a visit for each triple of cells, indexed by centre | near << 4 | far << 8.

    `events` (triple, 2) holds the first and second event by priority; EVENT_COUNT means none.
    `outcomes` (triple, 3, 3) holds the three cells after no event, after the second, and after the first.
    """

    events: np.ndarray
    outcomes: np.ndarray


def build_transition_table() -> TransitionTable:
    """Apply the rule to every triple of cells: with each single event, with no event, and with all events."""
    cells = np.stack(np.meshgrid(*3 * [list(CODES.values())])).reshape(3, -1)
    weights = 1 << np.arange(PLANE_COUNT)
    planes = cells[:, None] & weights[:, None] != 0
    event_sets = np.vstack([np.eye(EVENT_COUNT + 1, EVENT_COUNT), np.ones(EVENT_COUNT)]).astype(bool)
    *after_each, after_none, after_all = (
        (weights @ np.array(apply_rule.py_func(*planes, events[:, None]))).T for events in event_sets
    )
    outcomes = np.stack([*after_each, after_none])
    has_effect = (outcomes != after_none).any(axis=2)
    has_priority = (outcomes == after_all).all(axis=2)
    first, second = (
        np.where(mask.any(axis=0), mask.argmax(axis=0), EVENT_COUNT)
        for mask in (has_effect & has_priority, has_effect & ~has_priority)
    )

    table = TransitionTable(
        np.full((_TRIPLE_COUNT, 2), EVENT_COUNT, np.uint8), np.zeros((_TRIPLE_COUNT, 3, 3), np.uint8)
    )
    triples, columns = (1 << PLANE_COUNT * np.arange(3)) @ cells, np.arange(cells.shape[1])
    table.events[triples] = np.stack([first, second], axis=1)
    table.outcomes[triples] = np.stack(
        [after_none, outcomes[second, columns], outcomes[first, columns]], axis=1
    )
    return table


@kernel
def _set_thresholds(table: TransitionTable, probabilities: np.ndarray, thresholds: np.ndarray) -> None:
    for triple in range(_TRIPLE_COUNT):
        first, second = table.events[triple, 0], table.events[triple, 1]
        p = probabilities[first] if first < EVENT_COUNT else 0.0
        q = probabilities[second] if second < EVENT_COUNT else 0.0
        thresholds[triple, 0], thresholds[triple, 1] = (
            quantise_probability(p),
            quantise_probability(p + (1.0 - p) * q),
        )


@kernel
def _run_sweep(lattice: np.ndarray, visits: Visits, thresholds: np.ndarray, outcomes: np.ndarray) -> None:
    for i in range(len(lattice)):
        centre, near, far = visits.centre[i], visits.near[i], visits.far[i]
        triple = np.uint64(lattice[centre] | lattice[near] << PLANE_COUNT | lattice[far] << 2 * PLANE_COUNT)
        uniform = visits.random_words[i] & np.uint64(2**PRECISION - 1)
        states = outcomes[
            triple, np.uint64(uniform < thresholds[triple, 0]) + np.uint64(uniform < thresholds[triple, 1])
        ]
        lattice[far], lattice[near], lattice[centre] = states[2], states[1], states[0]


@kernel(allocates=True)
def run_single_lattice(
    model: Model, table: TransitionTable, probabilities: np.ndarray, key: np.uint64, outputs: Outputs
) -> None:
    """Simulate one lattice into row 0 of `outputs`."""
    visits, lattice = create_visits(model.size), np.empty(len(model.agents), np.uint8)
    place_agents(model, mix(key, -1), lattice, visits)
    thresholds = np.empty((_TRIPLE_COUNT, 2), np.uint32)
    _set_thresholds(table, probabilities, thresholds)

    sweep = 0
    for observation in range(len(model.observed_sweeps)):
        while sweep < model.observed_sweeps[observation]:
            sample_visits(model, mix(key, sweep), visits)
            _run_sweep(lattice, visits, thresholds, table.outcomes)
            sweep += 1
        for state in range(len(outputs.codes)):
            code, count = outputs.codes[state], 0
            for cell in range(len(lattice)):
                count += lattice[cell] == code
            outputs.counts[0, state, observation] = count
    for cell in range(outputs.lattices.shape[1]):
        outputs.lattices[0, cell] = lattice[cell]
