"""Test functions with one objective. Each has the minimum 0, at its `optimum`.

`shifted` moves the optimum to a random point, which for real variables is in the central 80% of the box.
`rotated` rotates the function about it, which makes it non-separable. `seed` determines both.
"""

import math
from typing import NamedTuple

import numpy as np

import dmeta
from dmeta.jit import kernel

_SPHERE, _ROSENBROCK, _RASTRIGIN, _ACKLEY = range(4)
# Taylor's series of sin(pi r) / r in r^2, highest power first: exact to rounding for |r| <= 1/2.
_SINE_COEFFICIENTS = tuple(
    (-1) ** k * math.pi ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(10, -1, -1)
)
_FASTMATH_FLAGS = {"reassoc", "contract"}


class _LandscapeData(NamedTuple):
    formula: int
    optimum: np.ndarray
    rotation: np.ndarray  # empty if there is none


@kernel(fastmath={"contract"})
def _compute_sine_squared(z: float) -> float:
    """Return sin(pi z)^2, which is (1 - cos(2 pi z)) / 2. Unlike the library's cosine, it vectorises."""
    r, series = z - np.rint(z), 0.0
    for coefficient in _SINE_COEFFICIENTS:
        series = series * (r * r) + coefficient
    return (series * r) ** 2


@kernel(fastmath=_FASTMATH_FLAGS)
def _evaluate_formula(formula: int, z: np.ndarray) -> float:
    """Evaluate a formula at `z` from its optimum."""
    squares = sine_sum = 0.0
    if formula == _ROSENBROCK:
        for j in range(len(z) - 1):
            squares += 100 * (z[j + 1] - z[j] * (z[j] + 2)) ** 2 + z[j] ** 2
        return squares
    for j in range(len(z)):
        squares += z[j] ** 2
    if formula == _SPHERE:
        return squares
    for j in range(len(z)):
        sine_sum += _compute_sine_squared(z[j])
    if formula == _RASTRIGIN:
        return squares + 20 * sine_sum
    return -20 * math.expm1(-0.2 * math.sqrt(squares / len(z))) - math.e * math.expm1(-2 * sine_sum / len(z))


@kernel(allocates=True, fastmath=_FASTMATH_FLAGS)
def _evaluate_landscape(
    shape: _LandscapeData, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int
) -> None:
    size = x.shape[1]
    offset = np.empty(size)
    rotated = np.empty(size) if len(shape.rotation) else offset
    for row in range(start, stop):
        for j in range(size):
            offset[j] = x[row, j] - shape.optimum[j]
        for i in range(len(shape.rotation)):
            total = 0.0
            for j in range(size):
                total += shape.rotation[i, j] * offset[j]
            rotated[i] = total
        out[row, 0] = _evaluate_formula(shape.formula, rotated)


class Landscape(dmeta.CompiledProblem):
    """A function of real variables."""

    kernel = staticmethod(_evaluate_landscape)

    def __init__(
        self,
        name: str,
        formula: int,
        box: tuple[float, float],
        n: int,
        shifted: bool,
        rotated: bool,
        seed: int,
    ) -> None:
        n = dmeta.require_count("The number of variables", n, 2 if formula == _ROSENBROCK else 1)
        random = np.random.default_rng(dmeta.require_count("seed", seed, 0))
        shifted_optimum = box[0] + (box[1] - box[0]) * random.uniform(0.1, 0.9, n)
        self.optimum = shifted_optimum if shifted else np.full(n, float(formula == _ROSENBROCK))
        rotation = np.empty((0, n))
        if rotated:
            q, r = np.linalg.qr(random.normal(size=(n, n)))
            rotation = np.ascontiguousarray(q * np.sign(np.diag(r)))  # the signs make the rotation uniform
        self._variant = (bool(shifted), bool(rotated), seed if shifted or rotated else None)
        name = "shifted_" * bool(shifted) + "rotated_" * bool(rotated) + name
        space = dmeta.Real(np.full(n, box[0]), box[1])
        super().__init__(space, _LandscapeData(formula, self.optimum, rotation), name=name)

    @property
    def identity(self) -> str:
        return f"{self.name} {self._variant}"


def sphere(n: int = 30, *, shifted: bool = False, rotated: bool = False, seed: int = 0) -> Landscape:
    """The sum of squares, in [-5.12, 5.12]."""
    return Landscape("sphere", _SPHERE, (-5.12, 5.12), n, shifted, rotated, seed)


def rosenbrock(n: int = 30, *, shifted: bool = False, rotated: bool = False, seed: int = 0) -> Landscape:
    """A narrow, curved valley that ends at (1, ..., 1), in [-5, 10]."""
    return Landscape("rosenbrock", _ROSENBROCK, (-5.0, 10.0), n, shifted, rotated, seed)


def rastrigin(n: int = 30, *, shifted: bool = False, rotated: bool = False, seed: int = 0) -> Landscape:
    """A quadratic with a local minimum near every integer point, in [-5.12, 5.12].

    >>> rastrigin(2).evaluate([[0, 0], [1, 2]]).tolist()
    [[0.0], [5.0]]
    """
    return Landscape("rastrigin", _RASTRIGIN, (-5.12, 5.12), n, shifted, rotated, seed)


def ackley(n: int = 30, *, shifted: bool = False, rotated: bool = False, seed: int = 0) -> Landscape:
    """A nearly flat multimodal function with one deep basin, in [-32.768, 32.768]."""
    return Landscape("ackley", _ACKLEY, (-32.768, 32.768), n, shifted, rotated, seed)


class _TrapData(NamedTuple):
    width: int
    optimum: np.ndarray


@kernel
def _evaluate_traps(
    blocks: _TrapData, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: int
) -> None:
    width, optimum = blocks
    for row in range(start, stop):
        bits, total = x[row], 0
        if width == 1:  # the same sum as below, in a loop that vectorises
            for j in range(len(bits)):
                total += bits[j] != optimum[j]
        else:
            for first in range(0, len(bits), width):
                match_count = 0
                for j in range(first, first + width):
                    match_count += bits[j] == optimum[j]
                total += 0 if match_count == width else match_count + 1
        out[row, 0] = total


class Traps(dmeta.CompiledProblem):
    """Blocks of bits. A block costs 0 if all bits match the optimum, and otherwise 1 + the matches."""

    kernel = staticmethod(_evaluate_traps)

    def __init__(self, name: str, n: int, width: int, shifted: bool, seed: int) -> None:
        space, width = dmeta.Binary(n), dmeta.require_count("width", width)
        if space.size % width:
            raise dmeta.InputError(f"n must be a multiple of width={width}, got n={n}.")
        random = np.random.default_rng(dmeta.require_count("seed", seed, 0))
        self.optimum = random.integers(0 if shifted else 1, 2, space.size, np.uint8)
        super().__init__(space, _TrapData(width, self.optimum), name="shifted_" * bool(shifted) + name)

    @property
    def identity(self) -> str:
        return f"{self.name} {self.optimum.tobytes().hex()}"


def one_max(n: int = 100, *, shifted: bool = False, seed: int = 0) -> Traps:
    """The number of bits that differ from the optimum, which is all ones unless `shifted`."""
    return Traps("one_max", n, 1, shifted, seed)


def trap(n: int = 40, width: int = 4, *, shifted: bool = False, seed: int = 0) -> Traps:
    """Deceptive traps of `width` bits: slopes lead away from the optimum, all ones unless `shifted`."""
    return Traps(f"trap_{width}", n, width, shifted, seed)
