"""A reference implementation of the documented rule: one lattice, and a NumPy random number per event."""

import numba
import numpy as np

STATES = ("void", "S", "P", "I", "E", "W", "ES", "EP", "EI", "SW")
VOID, S, P, INHIBITOR, E, W, ES, EP, EI, SW = range(10)
HOSTS, GUESTS = (E, E, E, W), (S, P, INHIBITOR, S)


@numba.njit
def find_complex(a, b):
    for pair in range(4):
        if (a == HOSTS[pair] and b == GUESTS[pair]) or (b == HOSTS[pair] and a == GUESTS[pair]):
            return pair
    return -1


@numba.njit
def apply_rule(centre, near, far, p, extended, rng):
    if centre == VOID:
        return centre, near, far
    if centre >= ES:
        if centre == ES and rng.random() < p[8]:
            return EP, near, far
        if centre == EP and rng.random() < p[9]:
            return ES, near, far
        if near != VOID:
            return centre, near, far
        if rng.random() < p[4 + centre - ES]:
            return HOSTS[centre - ES], GUESTS[centre - ES], far
        return VOID, centre, far
    if near != VOID:
        pair = find_complex(centre, near)
        if pair >= 0 and rng.random() < p[pair]:
            return VOID, ES + pair, far
        return centre, near, far
    pair = find_complex(centre, far)
    if extended and pair >= 0 and rng.random() < p[pair]:
        return VOID, VOID, ES + pair
    return VOID, centre, far


@numba.njit
def run_lattice(lattice, size, p, extended, sweeps, rng, counts):
    for sweep in range(sweeps + 1):
        for state in lattice:
            counts[state, sweep] += 1
        for cell in np.argsort(rng.random(size * size)):
            row_step, column_step = ((0, 1), (0, -1), (1, 0), (-1, 0))[int(4 * rng.random())]
            row, column = divmod(cell, size)
            near = (row + row_step) % size * size + (column + column_step) % size
            far = (row + 2 * row_step) % size * size + (column + 2 * column_step) % size
            after = apply_rule(lattice[cell], lattice[near], lattice[far], p, extended, rng)
            lattice[cell], lattice[near], lattice[far] = after


def simulate(p, agents, size, extended, sweeps, runs, seed):
    """Return the number of cells by run, state and sweep."""
    rng = np.random.default_rng(seed)
    start = np.repeat([STATES.index(name) for name in agents], list(agents.values()))
    counts = np.zeros((runs, len(STATES), sweeps + 1), int)
    for run_counts in counts:
        run_lattice(rng.permutation(start), size, np.array(p, float), extended, sweeps, rng, run_counts)
    return counts
