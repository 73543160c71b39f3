"""Non-dominated sorting and crowding distance, with constraints.

Points are compared by violation, then by Pareto dominance. The sorts operate on a table with
one column per point: row 0 holds the violations, and the other rows the objectives.
"""

import numpy as np

from dmeta.jit import kernel
from dmeta.operators.sorting import sort_indices
from dmeta.solutions import Solutions

_BLOCK_SIZE = 64


@kernel
def compare_dominance(a: Solutions, i: int, b: Solutions, j: int) -> int:
    """Return 1 if row `i` of `a` dominates row `j` of `b`, -1 if the reverse holds, and 0 otherwise."""
    if a.violation[i] != b.violation[j]:
        return 1 if a.violation[i] < b.violation[j] else -1
    f, other_f = a.f[i], b.f[j]
    better = worse = False
    for k in range(len(f)):
        better |= f[k] < other_f[k]
        worse |= f[k] > other_f[k]
    return int(better) - int(worse)


@kernel(allocates=True)
def sort_by_rank_and_crowding(
    table: np.ndarray,
    selected_count: int,
    order: np.ndarray,
    rank: np.ndarray,
    crowding: np.ndarray,
    min_duplicate_count: int,
) -> None:
    """Sort the best `selected_count` points to the start of `order`: by front, then by crowding distance.

    Write the front index of every point to `rank`, and the distance of each selected point to `crowding`.
    A first front with at most `selected_count` distinct points and at least `min_duplicate_count` duplicates
    loses only duplicates. Fronts that are not selected are in lexicographic order.
    """
    count = table.shape[1]
    ascending, is_duplicate = np.empty(count, np.int64), np.empty(count, np.uint8)
    _sort_lexicographically(table, ascending, is_duplicate)
    front_count = start = 0
    while start < count:
        stop = start + 1
        while stop < count and table[0, ascending[stop]] == table[0, ascending[start]]:
            stop += 1
        group = ascending[start:stop]
        # `order` is free until the fronts are known, so it holds the group's ranks.
        if len(table) <= 3 or len(group) == 1:
            _rank_two_objectives(table[-1], group, is_duplicate[start:stop], order[start:stop])
        else:
            _rank_many_objectives(table, group, is_duplicate[start:stop], order[start:stop])
        first = front_count
        for i in range(start, stop):
            rank[ascending[i]] = first + order[i]
            front_count = max(front_count, first + order[i] + 1)
        start = stop

    ends = np.empty(front_count + 1, np.int64)
    _group_by_front(ascending, rank, order, ends)
    start = front = 0
    while start < selected_count:
        members = order[start : ends[front]]
        _compute_crowding(table, members, ascending[: len(members)], crowding)
        if ends[front] > selected_count:
            labels, max_distinct_count = ascending, min(selected_count, len(members) - min_duplicate_count)
            is_fitting = front == 0 and label_distinct_points(table, members, labels) <= max_distinct_count
            _sort_by_descending_crowding(members, crowding)
            if is_fitting:
                select_every_label(labels, members, selected_count)
        start, front = ends[front], front + 1


@kernel
def label_distinct_points(table: np.ndarray, members: np.ndarray, labels: np.ndarray) -> int:
    """Give equal points among the sorted `members` the same entry of `labels`. Return the label count."""
    label = labels[members[0]] = 0
    for i in range(1, len(members)):
        is_distinct = False
        for k in range(1, len(table)):
            is_distinct |= table[k, members[i]] != table[k, members[i - 1]]
        label += is_distinct
        labels[members[i]] = label
    return label + 1


@kernel(allocates=True)
def select_every_label(labels: np.ndarray, members: np.ndarray, selected_count: int) -> None:
    """Reorder `members` so that the first `selected_count` include every label, in place of duplicates."""
    copy_counts = np.empty(selected_count, np.int64)
    for label in range(selected_count):
        copy_counts[label] = 0
    for i in range(selected_count):
        copy_counts[labels[members[i]]] += 1
    duplicate = selected_count - 1
    for i in range(selected_count, len(members)):
        if copy_counts[labels[members[i]]] == 0:
            while copy_counts[labels[members[duplicate]]] < 2:
                duplicate -= 1
            copy_counts[labels[members[duplicate]]] -= 1
            copy_counts[labels[members[i]]] = 1
            members[i], members[duplicate] = members[duplicate], members[i]


@kernel
def _sort_lexicographically(table: np.ndarray, order: np.ndarray, is_duplicate: np.ndarray) -> None:
    """Sort the columns of `table` into `order`, and flag each column that equals its predecessor."""
    for i in range(len(order)):
        order[i], is_duplicate[i] = i, i > 0
    for k in range(len(table)):
        values, start = table[k], 0
        for stop in range(1, len(order) + 1):
            if stop == len(order) or not is_duplicate[stop]:
                if stop - start > 1:
                    sort_indices(values, order[start:stop])
                    for i in range(start + 1, stop):
                        is_duplicate[i] = values[order[i]] == values[order[i - 1]]
                start = stop


@kernel(allocates=True)
def _rank_two_objectives(
    second: np.ndarray, ascending: np.ndarray, is_duplicate: np.ndarray, rank: np.ndarray
) -> None:
    """Rank sorted points: each joins the first front whose minimum of `second` exceeds its own value."""
    front_minima = np.empty(len(ascending))
    front_count = low = 0
    for i in range(len(ascending)):
        if not is_duplicate[i]:
            value, low, high = second[ascending[i]], 0, front_count
            while low < high:
                middle = (low + high) >> 1
                if front_minima[middle] <= value:
                    low = middle + 1
                else:
                    high = middle
            front_minima[low] = value
            front_count = max(front_count, low + 1)
        rank[i] = low


@kernel(allocates=True)
def _rank_many_objectives(
    table: np.ndarray, ascending: np.ndarray, is_duplicate: np.ndarray, rank: np.ndarray
) -> None:
    """Rank n sorted points of m objectives, in linear memory and about m n^2 / 128 steps.

    Only earlier points can dominate a point. They are processed in blocks of 64, as the bits of a word: in a
    scan along one objective, the bits visited so far are the points that are no worse in it.
    """
    count = len(ascending)
    orders, values = np.empty((len(table) - 2, count), np.int64), np.empty(count)
    for k in range(len(orders)):
        for i in range(count):
            orders[k, i], values[i] = i, table[k + 2, ascending[i]]
        sort_indices(values, orders[k])
    # ranked_from[r] holds the block's points of rank r or worse.
    dominators, ranked_from = np.empty(count, np.int64), np.empty(count + 1, np.int64)
    for i in range(count):
        rank[i] = ranked_from[i + 1] = 0
    ranked_from[0] = 0
    for block in range(0, count, _BLOCK_SIZE):
        for i in range(block, count):
            dominators[i] = -1
        for k in range(len(orders)):
            _filter_dominators(orders[k, : count - block], block, dominators)
        max_rank = 0
        for i in range(block, count):
            if is_duplicate[i]:
                rank[i] = rank[i - 1]
                continue
            while dominators[i] & ranked_from[rank[i]]:
                rank[i] += 1
            if i < block + _BLOCK_SIZE:
                max_rank = max(max_rank, rank[i])
                for front in range(rank[i] + 1):
                    ranked_from[front] |= 1 << (i - block)
        for front in range(max_rank + 1):
            ranked_from[front] = 0


@kernel
def _filter_dominators(points: np.ndarray, block: int, dominators: np.ndarray) -> None:
    """Keep as dominators only the points of `block` that come earlier. Remove the block from `points`."""
    visited, write_index = 0, np.uint64(0)
    for i in range(len(points)):
        point = points[i]
        dominators[np.uint64(point)] &= visited
        inside = point < block + _BLOCK_SIZE
        visited |= np.int64(inside) << (point & (_BLOCK_SIZE - 1))
        points[write_index] = point
        write_index += np.uint64(not inside)


@kernel
def _group_by_front(ascending: np.ndarray, rank: np.ndarray, order: np.ndarray, ends: np.ndarray) -> None:
    """Sort stably by `rank` into `order`, and write the end index of each front to `ends`."""
    for front in range(len(ends)):
        ends[front] = 0
    for point in range(len(rank)):
        ends[rank[point] + 1] += 1
    for front in range(1, len(ends)):
        ends[front] += ends[front - 1]
    for i in range(len(ascending)):
        front = rank[ascending[i]]
        order[ends[front]] = ascending[i]
        ends[front] += 1


@kernel
def _compute_crowding(
    table: np.ndarray, members: np.ndarray, order: np.ndarray, crowding: np.ndarray
) -> None:
    """Sum, over objectives, the gap between each member's neighbours divided by the front's range."""
    last = len(members) - 1
    for i in range(len(members)):
        crowding[members[i]] = 0.0
    for k in range(1, len(table)):
        values = table[k]
        # With two objectives, the reverse of the first order is already sorted by the second.
        for i in range(len(members)):
            order[i] = members[i if k == 1 else last - i]
        sort_indices(values, order)
        extent = values[order[last]] - values[order[0]]
        if 0.0 < extent < np.inf:
            crowding[order[0]] = crowding[order[last]] = np.inf
            for i in range(1, last):
                crowding[order[i]] += (values[order[i + 1]] - values[order[i - 1]]) / extent
    if crowding[members[0]] == 0.0:
        crowding[members[0]] = np.inf


@kernel
def _sort_by_descending_crowding(members: np.ndarray, crowding: np.ndarray) -> None:
    sort_indices(crowding, members)
    for i in range(len(members) // 2):
        members[i], members[-1 - i] = members[-1 - i], members[i]
