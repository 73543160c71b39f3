"""Learn from a pool of local optima which variables change together, and recombine them in groups.

This is optimal mixing over a linkage tree (Thierens and Bosman 2011), with single linkage.
"""

from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.jit import copy, kernel, record

POOL_CAPACITY = 64  # the bits of a word


class Linkage(NamedTuple):
    pool: np.ndarray  # a ring buffer of local optima; it has no columns for permutations
    # The variables in the order of Prim's algorithm, in which each single-linkage cluster is an interval.
    order: np.ndarray
    distances: np.ndarray  # from each variable in `order` to the nearest one before it
    masks: np.ndarray  # for each variable in `order`, the members that differ there from the recipient
    scalars: np.ndarray

    @staticmethod
    def allocate(size: int, dtype: type) -> Linkage:
        columns = (np.arange(size), np.zeros(size, np.int64), np.zeros(size, np.uint64))
        scalars = record(added_count=0, pool_size=0, tree_pool_size=0)
        return Linkage(np.zeros((POOL_CAPACITY, size), dtype), *columns, scalars)


@kernel
def add_to_pool(linkage: Linkage, x: np.ndarray) -> None:
    scalars = linkage.scalars[0]
    copy(x[: len(linkage.order)], linkage.pool[scalars.added_count % POOL_CAPACITY])
    scalars.added_count += 1
    scalars.pool_size = min(scalars.added_count, POOL_CAPACITY)


@kernel
def _count_set_bits(word: np.uint64) -> int:
    count = 0
    while word:  # LLVM compiles this loop to one instruction
        word &= word - np.uint64(1)
        count += 1
    return count


@kernel
def build_tree(linkage: Linkage, stream: np.ndarray, recipient: np.ndarray) -> None:
    """Cluster the variables by the set of members in which they differ from `recipient`."""
    order, distances, masks = linkage.order, linkage.distances, linkage.masks
    linkage.scalars[0].tree_pool_size = linkage.scalars[0].pool_size
    rng.shuffle(stream, order)  # breaks ties at random
    for index in range(len(order)):
        variable = order[index]
        masks[index], distances[index] = 0, POOL_CAPACITY
        for member in range(linkage.scalars[0].pool_size):
            masks[index] |= np.uint64(linkage.pool[member, variable] != recipient[variable]) << np.uint64(
                member
            )
    for index in range(1, len(order)):
        nearest = index
        for other in range(index, len(order)):
            distances[other] = min(distances[other], _count_set_bits(masks[other] ^ masks[index - 1]))
            if distances[other] < distances[nearest]:
                nearest = other
        order[index], order[nearest] = order[nearest], order[index]
        distances[index], distances[nearest] = distances[nearest], distances[index]
        masks[index], masks[nearest] = masks[nearest], masks[index]


@kernel
def find_linked_variable(linkage: Linkage, variable: int, previous_key: int) -> tuple[int, int]:
    """Return the next variable, and its key, by decreasing correlation with `variable` at the last tree.

    Pass -1 as `previous_key` for the first, and then the key of the previous one.
    """
    order, masks, size = linkage.order, linkage.masks, len(linkage.order)
    mask, best_key = np.uint64(0), (POOL_CAPACITY + 1) * size
    for index in range(size):
        mask = masks[index] if order[index] == variable else mask
    for index in range(size):
        distance = _count_set_bits(masks[index] ^ mask)
        key = min(distance, linkage.scalars[0].tree_pool_size - distance) * size + index
        if previous_key < key < best_key and order[index] != variable:
            best_key = key
    return order[best_key % size], best_key


@kernel
def mix_cluster(linkage: Linkage, stream: np.ndarray, x: np.ndarray, node: int, flips_bits: bool) -> None:
    """Flip the variables under `node` of the tree (1 to n - 1), or copy them from a member of the pool."""
    order, distances, pool_size = linkage.order, linkage.distances, linkage.scalars[0].pool_size
    start, stop = node - 1, node + 1
    while start > 0 and distances[start] <= distances[node]:
        start -= 1
    while stop < len(order) and distances[stop] < distances[node]:
        stop += 1
    donor = rng.below(stream, pool_size)
    for _ in range(pool_size):
        if linkage.pool[donor, order[node]] != x[order[node]]:
            break
        donor = (donor + 1) % pool_size
    for index in range(start, stop):
        variable = order[index]
        x[variable] = x[variable] == 0 if flips_bits else linkage.pool[donor, variable]


@kernel
def compute_consensus(linkage: Linkage, x: np.ndarray) -> None:
    """Set each variable to the value of the majority of the pool, by the Boyer-Moore vote."""
    for variable in range(len(x)):
        lead = 0
        for member in range(linkage.scalars[0].pool_size):
            if lead == 0:
                x[variable] = linkage.pool[member, variable]
            lead += 1 if linkage.pool[member, variable] == x[variable] else -1
