"""Sorting for kernels. numba's own compiles slowly, and mispredicts half of its branches."""

import numpy as np

from dmeta.jit import kernel

_RUN_LENGTH = 8


@kernel(allocates=True)
def sort_indices(values: np.ndarray, order: np.ndarray) -> None:
    """Sort the indices in `order` by `values[index]`, preserving the order of ties."""
    for i in range(1, len(order)):
        if values[order[i]] < values[order[i - 1]]:
            _merge_sort(values, order, np.empty((2, len(order))), np.empty((2, len(order)), np.int64))
            return


@kernel
def _merge_sort(values: np.ndarray, order: np.ndarray, keys: np.ndarray, items: np.ndarray) -> None:
    count = len(order)
    for i in range(count):
        keys[1, i] = values[order[i]]
    # Within a short run, counting the smaller keys needs no branch.
    for start in range(0, count, _RUN_LENGTH):
        run = keys[1, start : start + _RUN_LENGTH]
        for i in range(len(run)):
            index = start
            for j in range(len(run)):
                index += (run[j] < run[i]) | ((run[j] == run[i]) & (j < i))
            keys[0, index], items[0, index] = run[i], order[start + i]
    buffer, width = 0, _RUN_LENGTH
    while width < count:
        for start in range(0, count, 2 * width):
            middle, stop = min(start + width, count), min(start + 2 * width, count)
            _merge_runs(keys[buffer], items[buffer], keys[1 - buffer], items[1 - buffer], start, middle, stop)
        buffer, width = 1 - buffer, 2 * width
    for i in range(count):
        order[i] = items[buffer, i]


@kernel
def _merge_runs(
    keys: np.ndarray,
    items: np.ndarray,
    merged_keys: np.ndarray,
    merged_items: np.ndarray,
    start: int,
    middle: int,
    stop: int,
) -> None:
    # Unsigned indices avoid numba's negative-index check, which would double the loop's latency.
    left, right, one = np.uint64(start), np.uint64(middle), np.uint64(1)
    index = start
    while left < np.uint64(middle) and right < np.uint64(stop):
        step = np.uint64(keys[right] < keys[left])
        source = left + (right - left) * step
        merged_keys[index], merged_items[index] = keys[source], items[source]
        left, right, index = left + one - step, right + step, index + 1
    remaining = left if left < np.uint64(middle) else right
    for target in range(index, stop):
        merged_keys[target], merged_items[target] = keys[remaining], items[remaining]
        remaining += one
