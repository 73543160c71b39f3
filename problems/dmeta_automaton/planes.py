"""The engine for batches: lattices in lock-step, one in each bit of a vector.

They share the order and directions of the visits. Each has its own initial state and Bernoulli samples.
"""

import numpy as np

from dmeta.jit import kernel
from dmeta.jit.simd import allocate_aligned, load_rows, store_rows
from dmeta.rng import mix
from dmeta_automaton.bernoulli import (
    LATTICES_PER_ELEMENT,
    VISITS_PER_CHUNK,
    Sampler,
    create_sampler,
    sample_chunk,
    set_probabilities,
)
from dmeta_automaton.rule import EVENT_COUNT, PLANE_COUNT, apply_rule
from dmeta_automaton.schedule import Model, Outputs, Visits, create_visits, place_agents, sample_visits

#: Elements per vector. Wider vectors gain little, because the lattices then exceed the L2 cache.
WIDTH = 8
LATTICES_PER_PASS = WIDTH * LATTICES_PER_ELEMENT
_CELL_STRIDE = PLANE_COUNT * WIDTH


@kernel
def _run_sweep(lattices: np.ndarray, visits: Visits, sampler: Sampler) -> None:
    for first in range(0, len(visits.centre), VISITS_PER_CHUNK):
        sample_chunk(sampler)
        for i in range(min(VISITS_PER_CHUNK, len(visits.centre) - first)):
            visit = np.uint64(first + i)
            centre = visits.centre[visit] * _CELL_STRIDE
            near, far = visits.near[visit] * _CELL_STRIDE, visits.far[visit] * _CELL_STRIDE
            # Unused elements read the samples of later visits, but their lattices are empty.
            new_centre, new_near, new_far = apply_rule(
                load_rows(lattices, centre, WIDTH, PLANE_COUNT, WIDTH),
                load_rows(lattices, near, WIDTH, PLANE_COUNT, WIDTH),
                load_rows(lattices, far, WIDTH, PLANE_COUNT, WIDTH),
                load_rows(sampler.samples, i * sampler.element_count, sampler.stride, EVENT_COUNT, WIDTH),
            )
            store_rows(lattices, far, WIDTH, new_far)
            store_rows(lattices, near, WIDTH, new_near)
            store_rows(lattices, centre, WIDTH, new_centre)


@kernel
def _count_cells(lattices: np.ndarray, code: int, counter: np.ndarray) -> None:
    """Count the cells of each lattice that hold `code`, into `counter`: one vector per binary digit."""
    for offset in range(len(counter)):
        counter[offset] = 0
    for cell in range(0, len(lattices), _CELL_STRIDE):
        low, high, enzyme, water = load_rows(lattices, cell, WIDTH, PLANE_COUNT, WIDTH)
        carry = (low if code & 1 else ~low) & (high if code & 2 else ~high)
        carry = carry & (enzyme if code & 4 else ~enzyme) & (water if code & 8 else ~water)
        for offset in range(0, len(counter), WIDTH):
            digit = load_rows(counter, offset, WIDTH, 1, WIDTH)
            store_rows(counter, offset, WIDTH, digit ^ carry)
            carry = carry & digit[0]


@kernel
def _extract_value(planes: np.ndarray, offset: int, digit_count: int, lattice_index: int) -> int:
    """Return the integer of one lattice from the `digit_count` bit planes at `offset`."""
    element, bit = divmod(lattice_index, LATTICES_PER_ELEMENT)
    value = 0
    for digit in range(digit_count):
        value |= (planes[np.uint64(offset + digit * WIDTH + element)] >> bit & 1) << digit
    return value


@kernel
def _pack_lattice(lattice: np.ndarray, bit: int, packed: np.ndarray) -> None:
    """Write `lattice` into bit `bit` of `packed`, which holds the planes consecutively."""
    for plane in range(PLANE_COUNT):
        words = packed[plane * len(lattice) :]
        plane_mask, bit_mask = np.uint8(1 << plane), np.uint32(1 << bit)
        for cell in range(len(lattice)):
            words[cell] |= bit_mask * np.uint32(lattice[cell] & plane_mask != 0)


@kernel(allocates=True)
def _create_lattices(model: Model, key: np.uint64, start: int, stop: int, visits: Visits) -> np.ndarray:
    cell_count, first_element = len(model.agents), start // LATTICES_PER_ELEMENT
    lattices, lattice = allocate_aligned(cell_count * _CELL_STRIDE, np.uint32), np.empty(cell_count, np.uint8)
    for element in range(first_element, (stop - 1) // LATTICES_PER_ELEMENT + 1):
        packed = allocate_aligned(PLANE_COUNT * cell_count, np.uint32)
        first_row = element * LATTICES_PER_ELEMENT
        for row in range(max(start, first_row), min(stop, first_row + LATTICES_PER_ELEMENT)):
            place_agents(model, mix(key, row), lattice, visits)
            _pack_lattice(lattice, row - first_row, packed)
        for cell in range(cell_count):
            for plane in range(PLANE_COUNT):
                offset = cell * _CELL_STRIDE + plane * WIDTH + element - first_element
                lattices[offset] = packed[plane * cell_count + cell]
    return lattices


@kernel(allocates=True)
def run_pass(model: Model, x: np.ndarray, start: int, stop: int, seed: np.uint64, outputs: Outputs) -> None:
    """Simulate rows `start` to `stop` of `x`, which must span at most WIDTH elements."""
    order_key, lattice_key, sampler_key = mix(seed, 1), mix(seed, 2), mix(seed, 3)
    visits = create_visits(model.size)
    lattices = _create_lattices(model, lattice_key, start, stop, visits)
    first_element, first_bit = divmod(start, LATTICES_PER_ELEMENT)
    sampler = create_sampler(
        sampler_key, first_element, (stop - 1) // LATTICES_PER_ELEMENT + 1 - first_element
    )
    for i in range(stop - start):
        set_probabilities(sampler, first_bit + i, x[start + i])

    digit_count = int(np.log2(len(model.agents))) + 1
    counter = allocate_aligned(digit_count * WIDTH, np.uint32)
    sweep = 0
    for observation in range(len(model.observed_sweeps)):
        while sweep < model.observed_sweeps[observation]:
            sample_visits(model, mix(order_key, sweep), visits)
            _run_sweep(lattices, visits, sampler)
            sweep += 1
        for state in range(len(outputs.codes)):
            _count_cells(lattices, outputs.codes[state], counter)
            for i in range(stop - start):
                outputs.counts[i, state, observation] = _extract_value(counter, 0, digit_count, first_bit + i)
    for i in range(stop - start):
        for cell in range(outputs.lattices.shape[1]):
            outputs.lattices[i, cell] = _extract_value(
                lattices, cell * _CELL_STRIDE, PLANE_COUNT, first_bit + i
            )
