"""The problems of Deb, Thiele, Laumanns and Zitzler, for any number of objectives."""

import math

import numpy as np

import dmeta
from dmeta.jit import kernel
from dmeta_functions.zdt import select_running_minima

_DISTANCE_VARIABLES = {1: 5, 2: 10, 3: 10, 4: 10, 5: 10, 6: 10, 7: 20}


@kernel
def _compute_g(number: int, x: np.ndarray) -> float:
    """Return g, which is minimal on the front."""
    g = 0.0
    for j in range(len(x)):
        if number == 1 or number == 3:
            g += 100.0 * (1.0 + (x[j] - 0.5) ** 2 - math.cos(20.0 * math.pi * (x[j] - 0.5)))
        elif number == 6:
            g += x[j] ** 0.1
        elif number == 7:
            g += (1.0 + 9.0 * x[j]) / len(x)
        else:
            g += (x[j] - 0.5) ** 2
    return g


@kernel
def _compute_objectives(number: int, x: np.ndarray, f: np.ndarray) -> None:
    last = len(f) - 1
    g = _compute_g(number, x[last:])
    if number == 7:
        f[last] = (1.0 + g) * len(f)
        for k in range(last):
            f[k] = x[k]
            f[last] -= x[k] * (1.0 + math.sin(3.0 * math.pi * x[k]))
        return
    remaining = (0.5 if number == 1 else 1.0) * (1.0 + g)
    for k in range(last):
        position = x[k] ** 100.0 if number == 4 else x[k]
        if number >= 5 and k > 0:
            position = (0.5 + g * position) / (1.0 + g)
        f[last - k] = remaining * (1.0 - position if number == 1 else math.sin(0.5 * math.pi * position))
        remaining *= position if number == 1 else math.cos(0.5 * math.pi * position)
    f[0] = remaining


@kernel
def evaluate_rows(data: tuple[int], x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int) -> None:
    for row in range(start, stop):
        _compute_objectives(data[0], x[row], out[row])


class DTLZ(dmeta.CompiledProblem):
    """DTLZ1 to DTLZ7, by default with their standard numbers of variables.

    >>> DTLZ(1, objectives=2, variables=2).evaluate([[0.25, 0.5]]).tolist()
    [[0.125, 0.375]]
    """

    kernel = staticmethod(evaluate_rows)

    def __init__(self, number: int, objectives: int = 3, variables: int | None = None) -> None:
        if number not in _DISTANCE_VARIABLES:
            raise dmeta.InputError(f"DTLZ number must be from 1 to 7, got {number!r}.")
        self.number, objectives = int(number), dmeta.require_count("objectives", objectives, 2)
        default_size = objectives - 1 + _DISTANCE_VARIABLES[number]
        size = default_size if variables is None else dmeta.require_count("variables", variables, objectives)
        super().__init__(dmeta.Real(np.zeros(size), 1), (self.number,), objectives, name=f"DTLZ{self.number}")

    def true_front(self, points: int = 1000) -> np.ndarray:
        """Return points spread over the Pareto front."""
        points = dmeta.require_count("points", points, 2)
        if self.number <= 4:
            plane = dmeta.MOEAD(population=points).weights(self.objectives)
            return plane / (2 if self.number == 1 else np.linalg.norm(plane, axis=1, keepdims=True))
        x = np.full((points, self.space.size), 0.5 if self.number == 5 else 0.0)
        if self.number == 7:
            from scipy.stats import qmc

            grid = np.linspace(0, 1, 100_000)
            optimal = grid[select_running_minima(-grid * (1 + np.sin(3 * np.pi * grid)), 10_000)]
            cube = qmc.Halton(self.objectives - 1, scramble=False).random(points)
            x[:, : self.objectives - 1] = optimal[(cube * len(optimal)).astype(int)]
        elif self.objectives <= 3:
            x[:, 0] = np.linspace(0, 1, points)
        else:
            raise dmeta.InputError(
                f"true_front of {self.name} requires objectives <= 3, got {self.objectives}."
            )
        return self.evaluate(x)
