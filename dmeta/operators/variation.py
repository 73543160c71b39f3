"""Variation operators: SBX, polynomial mutation, the differential step, uniform crossover and bit flips."""

import math
from typing import Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.errors import require_between
from dmeta.jit import copy, kernel
from dmeta.operators.power import power

_WORD_BITS = 64
_VECTOR_LENGTH = 16  # loops of a multiple of this length need no scalar tail


class Box(NamedTuple):
    """A real space in search coordinates. The start box, `start_lower` and `width`, is always finite."""

    lower: np.ndarray
    upper: np.ndarray
    start_lower: np.ndarray
    width: np.ndarray
    # Scratch for `cross_sbx`: the variables that recombine, and a spread and a draw for each child.
    crossed_variables: np.ndarray
    spread: np.ndarray
    draws: np.ndarray

    @staticmethod
    def from_space(space: Any) -> Box:
        return Box(
            space.search_lower.copy(),
            space.search_upper.copy(),
            space.start_lower.copy(),
            space.start_upper - space.start_lower,
            np.zeros(_WORD_BITS, np.int64),
            np.ones(2 * _WORD_BITS),
            np.zeros(2 * _WORD_BITS),
        )


_SETTING_RANGES = {
    "crossover_probability": (0, 1),
    "crossover_index": (0, 1e6),
    "mutation_probability": (0, 1),
    "mutation_index": (0, 1e6),
    "de_crossover": (0, 1),
    "de_weight": (0, 2),
}


def get_operator_settings(algorithm: Any, variable_count: int = 1) -> dict[str, float]:
    """Validate the operator settings of `algorithm` and return them as floats."""
    settings = {name: getattr(algorithm, name) for name in _SETTING_RANGES if hasattr(algorithm, name)}
    if settings["mutation_probability"] is None:
        settings["mutation_probability"] = 1 / variable_count
    return {name: require_between(name, value, *_SETTING_RANGES[name]) for name, value in settings.items()}


@kernel
def sample_start_box(stream: np.ndarray, box: Box, x: np.ndarray) -> None:
    """Fill the rows of `x` with uniform draws from the start box."""
    for row in range(len(x)):
        for j in range(x.shape[1]):
            x[row, j] = min(box.start_lower[j] + box.width[j] * rng.uniform(stream), box.upper[j])


@kernel
def draw_index_excluding(stream: np.ndarray, count: int, excluded: int) -> int:
    """Draw an integer below `count` that is not `excluded`."""
    drawn = rng.below(stream, count - 1)
    return drawn + (drawn >= excluded)


@kernel
def cross_sbx(
    stream: np.ndarray,
    box: Box,
    parent_a: np.ndarray,
    parent_b: np.ndarray,
    child_a: np.ndarray,
    child_b: np.ndarray,
    settings: Any,
) -> None:
    """Simulated binary crossover (Deb and Agrawal 1995). To keep one child, pass its row twice."""
    copy(parent_b, child_b)
    copy(parent_a, child_a)
    if rng.uniform(stream) >= settings.crossover_probability:
        return
    for start in range(0, len(parent_a), _WORD_BITS):
        random_bits, key, count = rng.bits(stream), rng.bits(stream), np.uint64(0)
        for j in range(start, min(start + _WORD_BITS, len(parent_a))):
            index = np.uint64(j)
            box.crossed_variables[count] = j
            count += random_bits & np.uint64(
                abs(parent_a[index] - parent_b[index]) > 1e-14 * box.width[index]
            )
            random_bits >>= np.uint64(1)
        for i in range(np.int64(count)):
            index = np.uint64(box.crossed_variables[i])
            low, high = min(parent_a[index], parent_b[index]), max(parent_a[index], parent_b[index])
            scale = 2.0 / (high - low)
            box.spread[2 * i] = (low - box.lower[index]) * scale
            box.spread[2 * i + 1] = (box.upper[index] - high) * scale
            box.draws[2 * i] = box.draws[2 * i + 1] = rng.to_unit(rng.mix(key, i + 1))
        _compute_spread_factors(box.spread, box.draws, 2 * np.int64(count), settings.crossover_index + 1.0)
        random_bits = rng.bits(stream)
        for i in range(np.int64(count)):
            index = np.uint64(box.crossed_variables[i])
            middle = 0.5 * (parent_a[index] + parent_b[index])
            half = 0.5 * abs(parent_a[index] - parent_b[index])
            side = np.int64(random_bits >> np.uint64(i)) & 1
            step = half * (2 * side - 1)
            value_b = middle - step * box.spread[np.uint64(2 * i + 1 - side)]
            value_a = middle + step * box.spread[np.uint64(2 * i + side)]
            child_b[index] = min(max(value_b, box.lower[index]), box.upper[index])
            child_a[index] = min(max(value_a, box.lower[index]), box.upper[index])


@kernel(fastmath={"contract"})
def _compute_spread_factors(spread: np.ndarray, draws: np.ndarray, count: int, order: float) -> None:
    """Convert each distance to a bound, in units of half the parents' distance, to a spread factor."""
    padded_count = -(-count // _VECTOR_LENGTH) * _VECTOR_LENGTH
    for i in range(padded_count):
        quantile = draws[i] * (2.0 - power(1.0 + spread[i], -order))
        spread[i] = quantile if quantile <= 1.0 else 1.0 / (2.0 - quantile)
    for i in range(padded_count):
        spread[i] = power(spread[i], 1.0 / order)


@kernel
def _draw_mutation_index(stream: np.ndarray, previous: int, probability: float, size: int) -> int:
    """Return the next index after `previous` to mutate, or `size`. The gap is one geometric draw."""
    if probability == 0.0:
        return size
    return int(min(previous + 1.0 + math.log(1.0 - rng.uniform(stream)) / math.log1p(-probability), size))


@kernel
def mutate_polynomial(stream: np.ndarray, box: Box, x: np.ndarray, settings: Any) -> None:
    """Polynomial mutation (Deb and Goyal 1996), with steps on the scale of the start box."""
    order = settings.mutation_index + 1.0
    j = _draw_mutation_index(stream, -1, settings.mutation_probability, len(x))
    while j < len(x):
        if box.width[j] > 0.0:
            draw = 2.0 * rng.uniform(stream)
            sign = math.copysign(1.0, draw - 1.0)
            bound_distance = x[j] - box.lower[j] if sign < 0 else box.upper[j] - x[j]
            draw = min(draw, 2.0 - draw)
            tail_mass = (1.0 - min(bound_distance / box.width[j], 1.0)) ** order
            step = box.width[j] * (1.0 - (draw + (1.0 - draw) * tail_mass) ** (1.0 / order))
            x[j] = min(max(x[j] + sign * step, box.lower[j]), box.upper[j])
        j = _draw_mutation_index(stream, j, settings.mutation_probability, len(x))


@kernel
def apply_differential_step(
    stream: np.ndarray,
    box: Box,
    parents: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray],
    child: np.ndarray,
    rate: float,
    weight: float,
    repair_fraction: float,
) -> None:
    """With `parents` = (target, pbest, a, b), move the target by `weight` * (pbest - target + a - b).

    Each variable moves with probability `rate`, and at least one does. A value beyond a bound is set to bound
    + `repair_fraction` * (target - bound), so 0 clips it.
    """
    target, pbest, a, b = parents
    key, forced_index, threshold = rng.bits(stream), rng.below(stream, len(child)), np.uint64(rate * 2.0**53)
    lower, upper = box.lower, box.upper
    for j in range(len(child)):
        value, low, high = target[j], lower[j], upper[j]
        moved = value + weight * (pbest[j] - value + (a[j] - b[j]))
        bound = min(max(moved, low), high)
        moved = bound if bound == moved else bound + repair_fraction * (value - bound)
        child[j] = moved if (rng.mix(key, j) >> np.uint64(11) < threshold) | (j == forced_index) else value


@kernel
def cross_bits(
    stream: np.ndarray,
    parent_a: np.ndarray,
    parent_b: np.ndarray,
    child_a: np.ndarray,
    child_b: np.ndarray,
    settings: Any,
) -> None:
    """Uniform crossover. To keep one child, pass its row twice."""
    key, is_crossing = rng.bits(stream), rng.uniform(stream) < settings.crossover_probability
    for j in range(len(parent_a)):
        bit_a, bit_b, swap = parent_a[j], parent_b[j], is_crossing & (np.int64(rng.mix(key, j)) < 0)
        child_b[j], child_a[j] = bit_a if swap else bit_b, bit_b if swap else bit_a


@kernel
def flip_bits(stream: np.ndarray, x: np.ndarray, settings: Any) -> None:
    """Flip each bit with the mutation probability."""
    j = _draw_mutation_index(stream, -1, settings.mutation_probability, len(x))
    while j < len(x):
        x[j] = 1 - x[j]
        j = _draw_mutation_index(stream, j, settings.mutation_probability, len(x))
