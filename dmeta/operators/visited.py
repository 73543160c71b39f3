"""A fixed-size hash set of the discrete solutions that an algorithm has proposed."""

from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import kernel, record
from dmeta.spaces import Space

MAX_ENTRIES = 3 * 2**14


class VisitedSet(NamedTuple):
    """It is cleared when it holds `MAX_ENTRIES` solutions or the whole space."""

    fingerprints: np.ndarray  # open addressing; 0 is an empty slot
    coefficients: np.ndarray  # of a linear hash, one for each variable
    scalars: np.ndarray

    @staticmethod
    def allocate(space: Space, seed: int) -> VisitedSet:
        capacity = int(min(space.point_count, MAX_ENTRIES)) if space.is_discrete else 1
        slot_count = 1 << (capacity * 4 // 3 - (capacity > 2)).bit_length()
        coefficients = np.random.SeedSequence(seed).generate_state(space.size, np.uint64)
        return VisitedSet(np.zeros(slot_count, np.uint32), coefficients, record(count=0, capacity=capacity))


@kernel
def mark_visited(visited: VisitedSet, x: np.ndarray) -> bool:
    """Add the solution `x`, whose values are integers. Return whether it was absent."""
    scalars, fingerprints = visited.scalars[0], visited.fingerprints
    if scalars.count >= scalars.capacity:
        scalars.count = 0
        for index in range(len(fingerprints)):
            fingerprints[index] = 0
    total = np.uint64(0)
    for j in range(len(x)):
        total += visited.coefficients[j] * np.uint64(np.int64(x[j]))
    word, mask = rng.mix(total, np.int64(1)), len(fingerprints) - 1
    fingerprint, slot = np.uint32(word | np.uint64(1)), np.int64(word >> np.uint64(32)) & mask
    while fingerprints[slot]:
        if fingerprints[slot] == fingerprint:
            return False
        slot = (slot + 1) & mask
    fingerprints[slot] = fingerprint
    scalars.count += 1
    return True
