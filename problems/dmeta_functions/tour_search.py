"""Local search on a tour: 2-opt and Or-opt moves, with neighbour lists and don't-look bits.

Or-opt moves a segment of any length, as it is or reversed. A move removes the edges (t1, t2), (t3, t4) and
(t5, t6) and adds (t3, t2), (t5, t4) and (t1, t6), in the notation of Lin and Kernighan (1973). With
asymmetric distances a reversal changes the segment's own length, so only moves without one are tried.
"""

from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel

# A smaller gain, relative to the removed edges, may be a rounding error, and accepting it could cycle.
MIN_RELATIVE_GAIN = 1e-12


class TourData(NamedTuple):
    distances: np.ndarray
    neighbours: np.ndarray  # for each city, the cities from which it is nearest
    neighbour_distances: np.ndarray
    is_symmetric: bool


class TourMemory(NamedTuple):
    positions: np.ndarray
    queue: np.ndarray  # a ring buffer of the cities whose don't-look bit is clear
    is_queued: np.ndarray
    successors: np.ndarray  # in the previous local optimum, whose unchanged parts need no search
    scalars: np.ndarray


@kernel
def compute_tour_length(distances: np.ndarray, tour: np.ndarray) -> float:
    length = distances[tour[-1], tour[0]]
    for position in range(1, len(tour)):
        length += distances[tour[position - 1], tour[position]]
    return length


@kernel(forceinline=True)
def _wrap_index(index: int, size: int) -> int:
    """Return `index` modulo `size`, for an index from -size to 2 * size - 1."""
    return index + size if index < 0 else index - size if index >= size else index


@kernel(forceinline=True)
def _get_adjacent(tour: np.ndarray, positions: np.ndarray, city: int, direction: int) -> int:
    return tour[_wrap_index(positions[city] + direction, len(tour))]


@kernel(forceinline=True)
def _count_steps(positions: np.ndarray, first: int, last: int, direction: int) -> int:
    return _wrap_index((positions[last] - positions[first]) * direction, len(positions))


@kernel
def _reverse_segment(tour: np.ndarray, positions: np.ndarray, start: int, length: int) -> None:
    size = len(tour)
    for offset in range(length // 2):
        i, j = _wrap_index(start + offset, size), _wrap_index(start + length - 1 - offset, size)
        tour[i], tour[j] = tour[j], tour[i]
        positions[tour[i]], positions[tour[j]] = i, j


@kernel
def _apply_two_opt(tour: np.ndarray, positions: np.ndarray, a: int, b: int, c: int, d: int) -> None:
    """Replace the edges (a, b) and (c, d), which have one direction, by (a, c) and (b, d)."""
    if _get_adjacent(tour, positions, a, 1) != b:
        b, d = a, c
    length = _count_steps(positions, b, d, 1)
    if 2 * length > len(tour):
        b, length = d, len(tour) - length
    _reverse_segment(tour, positions, positions[b], length)


@kernel
def _exchange_segments(tour: np.ndarray, positions: np.ndarray, a: int, b: int, c: int) -> None:
    """Of the three consecutive segments that start at the cities a, b and c, exchange the shorter two."""
    while _count_steps(positions, c, a, 1) < max(
        _count_steps(positions, a, b, 1), _count_steps(positions, b, c, 1)
    ):
        a, b, c = b, c, a
    start, first, second = positions[a], _count_steps(positions, a, b, 1), _count_steps(positions, b, c, 1)
    _reverse_segment(tour, positions, start, first + second)
    _reverse_segment(tour, positions, start, second)
    _reverse_segment(tour, positions, _wrap_index(start + second, len(tour)), first)


@kernel
def _enqueue_city(memory: TourMemory, city: int) -> None:
    scalars = memory.scalars[0]
    if not memory.is_queued[city]:
        memory.is_queued[city] = True
        memory.queue[_wrap_index(scalars.queue_start + scalars.queue_length, len(memory.queue))] = city
        scalars.queue_length += 1


@kernel
def _apply_first_improvement(
    data: TourData, positions: np.ndarray, tour: np.ndarray, t1: int, direction: int
) -> tuple[int, int, int, int, int]:
    """Apply a move that removes the edge from t1 in `direction`. Return t2 to t6, or -1 if none improves."""
    distances, neighbours, neighbour_distances = data.distances, data.neighbours, data.neighbour_distances
    t2 = _get_adjacent(tour, positions, t1, direction)
    for i in range(neighbours.shape[1]):
        t3, first_gain = neighbours[t2, i], distances[t1, t2] - neighbour_distances[t2, i]
        if first_gain <= 0.0:
            break
        span = _count_steps(positions, t2, t3, direction)
        for side in range(1 + (data.is_symmetric and span > 1)):
            is_reversal = side == 1  # t4 precedes t3, so that the edge (t1, t4) would close a tour
            t4 = _get_adjacent(tour, positions, t3, -direction if is_reversal else direction)
            open_gain = first_gain + distances[t3, t4]
            min_gain = MIN_RELATIVE_GAIN * (distances[t1, t2] + distances[t3, t4])
            if is_reversal and open_gain - distances[t1, t4] > min_gain:
                _apply_two_opt(tour, positions, t1, t2, t4, t3)
                return t2, t3, t4, t4, t4
            for j in range(neighbours.shape[1]):
                t5, gain = neighbours[t4, j], open_gain - neighbour_distances[t4, j]
                if gain <= min_gain:
                    break
                is_inside = _count_steps(positions, t2, t5, direction) < span
                if is_reversal:
                    t6 = _get_adjacent(tour, positions, t5, direction if is_inside else -direction)
                    is_valid = t5 != t1 and t5 != t3 and t6 != t4
                    if is_valid and gain + (distances[t5, t6] - distances[t1, t6]) > min_gain:
                        _apply_two_opt(tour, positions, t1, t2, t4, t3)
                        _apply_two_opt(tour, positions, t1, t4, t6, t5)
                        return t2, t3, t4, t5, t6
                elif is_inside:
                    t6 = _get_adjacent(tour, positions, t5, direction)
                    if gain + (distances[t5, t6] - distances[t1, t6]) > min_gain:
                        a, b, c = (t2, t6, t4) if direction == 1 else (t3, t5, t1)
                        _exchange_segments(tour, positions, a, b, c)
                        return t2, t3, t4, t5, t6
    return -1, -1, -1, -1, -1


@kernel
def improve_tour(
    data: TourData,
    memory: TourMemory,
    tour: np.ndarray,
    f: np.ndarray,
    stream: np.ndarray,
    fresh: bool,
    allowance: int,
) -> tuple[int, bool]:
    """Search from up to n cities, then compute the length of the tour, which counts as one evaluation."""
    scalars, positions, successors, size = memory.scalars[0], memory.positions, memory.successors, len(tour)
    if fresh:
        for position in range(size):
            previous, city = tour[position - 1], tour[position]
            positions[city] = position
            if successors[previous] != city and not (data.is_symmetric and successors[city] == previous):
                _enqueue_city(memory, previous)
                _enqueue_city(memory, city)
    for _ in range(size):
        if not scalars.queue_length:
            break
        t1 = memory.queue[scalars.queue_start]
        scalars.queue_start = _wrap_index(scalars.queue_start + 1, size)
        scalars.queue_length -= 1
        memory.is_queued[t1] = False
        for side in range(1 + data.is_symmetric):
            endpoints = _apply_first_improvement(data, positions, tour, t1, 1 - 2 * side)
            if endpoints[0] >= 0:
                _enqueue_city(memory, t1)
                for city in endpoints:
                    _enqueue_city(memory, city)
                break
    f[0] = compute_tour_length(data.distances, tour)
    if not scalars.queue_length:
        for position in range(size):
            successors[tour[position - 1]] = tour[position]
    return 1, scalars.queue_length == 0
