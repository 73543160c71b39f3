"""The random choices common to both engines: the initial lattice, and the cells that a sweep visits."""

from typing import NamedTuple

import numpy as np

from dmeta.jit import copy, kernel
from dmeta.rng import mix
from dmeta_automaton.rule import PRECISION

# Layout of a visit's random word: a uniform number, two direction bits, and the bits for the shuffle.
_DIRECTION_SHIFT = np.uint64(PRECISION)
_SHUFFLE_SHIFT = np.uint64(PRECISION + 2)
_SHUFFLE_BITS = np.uint64(64 - PRECISION - 2)
#: The largest lattice size at which the cell count times 2**_SHUFFLE_BITS fits in 64 bits.
MAX_SIZE = 512


class Model(NamedTuple):
    """The settings that kernels read. `agents` is the initial lattice before shuffling."""

    size: int
    radius: int
    agents: np.ndarray
    #: The sweeps after which cells are counted, in ascending order. The run ends after the last.
    observed_sweeps: np.ndarray


class Outputs(NamedTuple):
    """Output arrays: `counts` (run, code, observed sweep) and, unless empty, `lattices` (run, cell)."""

    codes: np.ndarray
    counts: np.ndarray
    lattices: np.ndarray


class Visits(NamedTuple):
    """The random word and the three cell indices of each visit. `order` holds row << 16 | column."""

    random_words: np.ndarray
    order: np.ndarray
    centre: np.ndarray
    near: np.ndarray
    far: np.ndarray


@kernel(allocates=True)
def create_visits(size: int) -> Visits:
    cell_count = size * size
    order = np.empty(cell_count, np.uint32)
    for cell in range(cell_count):
        order[cell] = cell // size << 16 | cell % size
    centre, near, far = (
        np.empty(cell_count, np.uint32),
        np.empty(cell_count, np.uint32),
        np.empty(cell_count, np.uint32),
    )
    return Visits(np.empty(cell_count, np.uint64), order, centre, near, far)


@kernel
def _shuffle_items(key: np.uint64, items: np.ndarray, visits: Visits) -> None:
    # Unlike dmeta.rng.shuffle, this samples all indices before it swaps, so that sampling vectorises.
    random_words, swap_indices = visits.random_words, visits.centre
    for i in range(len(items)):
        random_words[i] = mix(key, i)
        swap_indices[i] = (random_words[i] >> _SHUFFLE_SHIFT) * np.uint64(i + 1) >> _SHUFFLE_BITS
    for i in range(len(items)):
        j = swap_indices[i]
        items[i], items[j] = items[j], items[i]


@kernel
def place_agents(model: Model, key: np.uint64, lattice: np.ndarray, visits: Visits) -> None:
    """Fill `lattice` with a permutation of `model.agents`. `visits` is used as a scratch buffer."""
    copy(model.agents, lattice)
    _shuffle_items(key, lattice, visits)


@kernel(forceinline=True)
def _wrap_coordinate(coordinate: int, size: int) -> np.int32:
    wrapped, side = np.int32(coordinate), np.int32(size)
    wrapped = np.int32(wrapped + side) if wrapped < 0 else wrapped
    return np.int32(wrapped - side) if wrapped >= side else wrapped


@kernel
def sample_visits(model: Model, key: np.uint64, visits: Visits) -> None:
    """Sample the order and directions of a sweep. At radius 1, `far` equals `near`: no join at a distance."""
    random_words, order, centre, near, far = visits
    _shuffle_items(key, order, visits)
    size, radius = model.size, model.radius
    for i in range(len(order)):
        row, column = np.int32(order[i] >> 16), np.int32(order[i] & 0xFFFF)
        direction = np.int32(random_words[i] >> _DIRECTION_SHIFT)
        step = (direction & 2) - 1
        row_step = step * (direction & 1)
        column_step = step - row_step
        centre[i] = row * size + column
        near[i] = _wrap_coordinate(row + row_step, size) * size + _wrap_coordinate(column + column_step, size)
        far[i] = _wrap_coordinate(row + radius * row_step, size) * size + _wrap_coordinate(
            column + radius * column_step, size
        )
