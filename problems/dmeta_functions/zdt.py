"""The two-objective problems of Zitzler, Deb and Thiele."""

import math

import numpy as np

import dmeta
from dmeta.jit import kernel

_DEFAULT_SIZES = {1: 30, 2: 30, 3: 30, 4: 10, 5: 80, 6: 10}
_HEAD_BITS, _GROUP_BITS = 30, 5
_ZDT6_MIN_F1 = 0.2807753188153696


@kernel(fastmath={"reassoc"})
def _sum_values(x: np.ndarray) -> float:
    total = 0.0
    for j in range(len(x)):
        total += x[j]
    return total


@kernel
def _compute_objectives(number: int, x: np.ndarray) -> tuple[float, float]:
    first, rest = float(x[0]), x[1:]
    if number == 5:
        first, g = 1.0 + _sum_values(x[:_HEAD_BITS]), 0.0
        for start in range(_HEAD_BITS, len(x), _GROUP_BITS):
            ones = _sum_values(x[start : start + _GROUP_BITS])
            g += 1.0 if ones == _GROUP_BITS else 2.0 + ones
        return first, g / first
    if number == 4:
        g = 1.0 + 10.0 * len(rest)
        for j in range(len(rest)):
            g += rest[j] ** 2 - 10.0 * math.cos(4.0 * math.pi * rest[j])
    elif number == 6:
        first = 1.0 - math.exp(-4.0 * first) * math.sin(6.0 * math.pi * first) ** 6
        g = 1.0 + 9.0 * (_sum_values(rest) / len(rest)) ** 0.25
    else:
        g = 1.0 + 9.0 * _sum_values(rest) / len(rest)
    ratio = first / g
    if number == 2 or number == 6:
        return first, g * (1.0 - ratio**2)
    oscillation = ratio * math.sin(10.0 * math.pi * first) if number == 3 else 0.0
    return first, g * (1.0 - math.sqrt(ratio) - oscillation)


@kernel
def evaluate_rows(data: tuple[int], x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int) -> None:
    for row in range(start, stop):
        out[row, 0], out[row, 1] = _compute_objectives(data[0], x[row])


class ZDT(dmeta.CompiledProblem):
    """ZDT1 to ZDT6, by default with their standard numbers of variables. ZDT5's are bits.

    >>> ZDT(1, variables=2).evaluate([[0.25, 0]]).tolist()
    [[0.25, 0.5]]
    """

    kernel = staticmethod(evaluate_rows)

    def __init__(self, number: int, variables: int | None = None) -> None:
        if number not in _DEFAULT_SIZES:
            raise dmeta.InputError(f"ZDT number must be from 1 to 6, got {number!r}.")
        self.number = int(number)
        size = _DEFAULT_SIZES[number] if variables is None else dmeta.require_count("variables", variables, 2)
        if number == 5 and (size <= _HEAD_BITS or size % _GROUP_BITS):
            raise dmeta.InputError(f"ZDT5 requires variables = 30 + 5k with k >= 1, got {size}.")
        low, high = (-5.0, 5.0) if number == 4 else (0.0, 1.0)
        box = dmeta.Real([0.0] + [low] * (size - 1), [1.0] + [high] * (size - 1))
        super().__init__(
            dmeta.Binary(size) if number == 5 else box, (self.number,), 2, name=f"ZDT{self.number}"
        )

    def true_front(self, points: int = 1000) -> np.ndarray:
        """Return points of the Pareto front, evenly spaced in the first objective. ZDT5 has only 31."""
        points = dmeta.require_count("points", points, 2)
        if self.number == 5:
            first = np.arange(1.0, _HEAD_BITS + 2)
            return np.column_stack([first, (self.space.size - _HEAD_BITS) / _GROUP_BITS / first])
        if self.number == 3:
            first = np.linspace(0, 1, max(10 * points, 100_000))
            second = 1 - np.sqrt(first) - first * np.sin(10 * np.pi * first)
            return np.column_stack([first, second])[select_running_minima(second, points)]
        first = np.linspace(_ZDT6_MIN_F1 if self.number == 6 else 0, 1, points)
        return np.column_stack([first, 1 - first ** (2 if self.number in (2, 6) else 0.5)])


def select_running_minima(values: np.ndarray, count: int) -> np.ndarray:
    """Return `count` evenly spaced indices among those at which `values` equals its running minimum."""
    indices = np.flatnonzero(values == np.minimum.accumulate(values))
    return indices[np.linspace(0, len(indices) - 1, count).astype(int)]
