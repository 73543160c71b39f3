"""A bounded archive of non-dominated points. It inserts one point at a time and evicts the most crowded."""

from typing import NamedTuple

import numpy as np

from dmeta.jit import copy, kernel
from dmeta.solutions import Solutions
from dmeta.spaces import Space

_NO_WORSE, _NO_BETTER = 1, 2


class Archive(NamedTuple):
    """Points in slots, of which at least one is free. All have the minimum violation seen so far.

    The order and gaps of each objective are updated incrementally, so an insertion needs no sort.
    """

    x: np.ndarray
    f: np.ndarray  # (objective, slot); NaN in a free slot, which then fails every comparison
    sorted_slots: np.ndarray  # (objective, index): used slots in ascending order, then the free slots
    gaps: np.ndarray  # (objective, slot): between a point's two neighbours; infinite at the ends
    crowding: np.ndarray  # scratch
    relation: np.ndarray  # scratch
    violation: np.ndarray
    size: np.ndarray

    @staticmethod
    def allocate(capacity: int, space: Space, objective_count: int) -> Archive:
        shape = (objective_count, capacity + 1)
        return Archive(
            x=np.zeros((capacity + 1, space.size)),
            f=np.full(shape, np.nan),
            sorted_slots=np.indices(shape)[1].copy(),
            gaps=np.zeros(shape),
            crowding=np.zeros(capacity + 1),
            relation=np.zeros(capacity + 1, np.uint8),
            violation=np.full(1, np.inf),
            size=np.zeros(1, np.int64),
        )

    def get_solutions(self) -> Solutions:
        slots = self.sorted_slots[0, : self.size[0]]
        return Solutions(self.x[slots], self.f.T[slots], np.repeat(self.violation, len(slots)))


@kernel
def update_archive(archive: Archive, points: Solutions, row: int) -> None:
    """Insert `row` unless an archived point weakly dominates it. Remove the points that it dominates."""
    f, violation, relation = points.f[row], points.violation[row], archive.relation
    if violation > archive.violation[0] or violation == np.inf:
        return
    if violation < archive.violation[0]:
        archive.violation[0] = violation
        while archive.size[0]:
            _remove_point(archive, archive.sorted_slots[0, archive.size[0] - 1])
    flags = _compare_slots(archive.f, f, relation)
    if flags & _NO_WORSE:
        return
    if flags & _NO_BETTER:
        for slot in range(len(relation)):
            if relation[slot]:
                _remove_point(archive, slot)
    _insert_point(archive, points.x[row], f)
    if archive.size[0] == len(relation):
        compute_archive_crowding(archive)
        most_crowded, min_crowding = 0, np.inf
        for slot in range(len(relation)):
            if archive.crowding[slot] < min_crowding:
                most_crowded, min_crowding = slot, archive.crowding[slot]
        _remove_point(archive, most_crowded)


@kernel
def compute_archive_crowding(archive: Archive) -> None:
    """Write each point's crowding distance to its slot in `archive.crowding`."""
    crowding = archive.crowding
    for slot in range(len(crowding)):
        crowding[slot] = 0.0
    for k in range(len(archive.f)):
        values, gaps = archive.f[k], archive.gaps[k]
        extent = values[archive.sorted_slots[k, archive.size[0] - 1]] - values[archive.sorted_slots[k, 0]]
        if extent > 0.0:
            scale = 1.0 / extent
            for slot in range(len(crowding)):
                crowding[slot] += gaps[slot] * scale


@kernel
def _compare_slots(archived: np.ndarray, f: np.ndarray, relation: np.ndarray) -> int:
    """Set the _NO_WORSE and _NO_BETTER flags of each slot relative to `f`. Return their union."""
    for slot in range(len(relation)):
        relation[slot] = _NO_WORSE | _NO_BETTER
    for k in range(len(f)):
        values, value = archived[k], f[k]
        for slot in range(len(relation)):
            relation[slot] &= (values[slot] <= value) * _NO_WORSE | (values[slot] >= value) * _NO_BETTER
    flags = np.uint8(0)
    for slot in range(len(relation)):
        flags |= relation[slot]
    return int(flags)


@kernel
def _count_below(values: np.ndarray, value: float) -> int:
    count = 0
    for slot in range(len(values)):
        count += values[slot] < value
    return count


@kernel
def _update_gaps(archive: Archive, k: int, center: int) -> None:
    values, slots, last = archive.f[k], archive.sorted_slots[k], archive.size[0] - 1
    for index in range(max(center - 1, 0), min(center + 1, last) + 1):
        is_interior = 0 < index < last
        archive.gaps[k, slots[index]] = (
            values[slots[index + 1]] - values[slots[index - 1]] if is_interior else np.inf
        )


@kernel
def _insert_point(archive: Archive, x: np.ndarray, f: np.ndarray) -> None:
    end = archive.size[0]
    slot = archive.sorted_slots[0, end]
    archive.size[0] += 1
    copy(x, archive.x[slot])
    for k in range(len(f)):
        index = _count_below(archive.f[k], f[k])
        shifted = archive.sorted_slots[k, index : end + 1]
        for i in range(len(shifted) - 1, 0, -1):
            shifted[np.uint64(i)] = shifted[np.uint64(i - 1)]
        shifted[0], archive.f[k, slot] = slot, f[k]
        _update_gaps(archive, k, index)


@kernel
def _remove_point(archive: Archive, slot: int) -> None:
    end = archive.size[0]
    archive.size[0] -= 1
    for k in range(len(archive.f)):
        index = _count_below(archive.f[k], archive.f[k, slot])
        while archive.sorted_slots[k, index] != slot:
            index += 1
        shifted = archive.sorted_slots[k, index:end]
        for i in range(len(shifted) - 1):
            shifted[i] = shifted[i + 1]
        shifted[-1], archive.f[k, slot] = slot, np.nan
        _update_gaps(archive, k, index)
