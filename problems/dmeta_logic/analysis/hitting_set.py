"""The smallest set of elements that has one in each of several sets, by branch and bound."""

import numpy as np

#: The search stops, unproved, once its nodes have held this many sets in total.
MAX_VISITED_SETS = 5_000_000


def _list_minimal_sets(packed: np.ndarray) -> list[int]:
    """Return the rows that contain no other row, as bit masks. The others are hit whenever these are."""
    words = np.pad(packed, [(0, 0), (0, -packed.shape[1] % 8)]).view("<u8")
    words, masks = words[np.bitwise_count(words).sum(axis=1).argsort(kind="stable")], []
    while len(words):
        masks.append(int.from_bytes(words[0].tobytes(), "little"))
        words = words[(words[0] & ~words).any(axis=1)]
    return masks


def _list_elements(mask: int) -> list[int]:
    return [index for index, digit in enumerate(reversed(f"{mask:b}")) if digit == "1"]


def _count_disjoint_sets(masks: list[int]) -> int:
    count = used = 0
    for mask in masks:
        if not mask & used:
            count, used = count + 1, used | mask
    return count


def find_min_hitting_set(packed: np.ndarray, known: list[int]) -> tuple[list[int], bool]:
    """Return the smallest hitting set found, or else `known`, and whether it is proved to be the smallest.

    Each row of `packed` is a nonempty set, as little-endian bits.
    """
    best, visited_count = known, 0

    def extend_set(chosen: list[int], masks: list[int]) -> None:
        nonlocal best, visited_count
        visited_count += len(masks)
        masks.sort(key=int.bit_count)
        if len(chosen) + _count_disjoint_sets(masks) >= len(best) or visited_count > MAX_VISITED_SETS:
            return
        if not masks:
            best = chosen
            return
        # Each element of the smallest set, with the sets that it misses as a bit mask over `masks`.
        missed = {
            element: sum(1 << index for index, mask in enumerate(masks) if not mask >> element & 1)
            for element in _list_elements(masks[0])
        }
        visited_count += len(masks) * len(missed)
        explored: list[int] = []
        for element in sorted(missed, key=lambda element: missed[element].bit_count()):
            # An element is dominated if an explored one hits every set that it hits.
            if all(missed[other] & ~missed[element] for other in explored):
                allowed = ~sum(1 << other for other in explored)
                extend_set([*chosen, element], [mask & allowed for mask in masks if not mask >> element & 1])
                explored.append(element)

    extend_set([], _list_minimal_sets(packed))
    return best, visited_count <= MAX_VISITED_SETS
