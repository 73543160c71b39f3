"""Count the evaluations that fit NIST's nonlinear regression sets, beside scipy's multistart `least_squares`.

A fit ends at the certified sum of squares, within a relative 1e-6, or after MAX_EVALUATIONS. Each parameter
lies between 0 and five times the largest of its two start values and its certified value. Both solvers start
at random, and finite differences count. The table has geometric means over the seeds.
"""

import argparse
import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy import exp, polyval
from scipy.optimize import least_squares
from scipy.stats import gmean

import dmeta

MAX_EVALUATIONS = 50_000
MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    "Chwirut1": lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Gauss1": lambda b, x: (
        b[0] * exp(-b[1] * x)
        + b[2] * exp(-(((x - b[3]) / b[4]) ** 2))
        + b[5] * exp(-(((x - b[6]) / b[7]) ** 2))
    ),
    "Kirby2": lambda b, x: polyval(b[2::-1], x) / (1 + x * polyval(b[:2:-1], x)),
    "Lanczos2": lambda b, x: exp(-np.outer(x, b[1::2])) @ b[::2],
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1a": lambda b, x: b[0] * (1 - exp(-b[1] * x)),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Roszman1": lambda b, x: b[0] - b[1] * x - np.arctan(b[2] / (x - b[3])) / np.pi,
    "Thurber": lambda b, x: polyval(b[3::-1], x) / (1 + x * polyval(b[:3:-1], x)),
}
#: The refinement's constants were chosen on these sets and on synthetic data.
TUNING_SETS = ("Chwirut1", "Gauss1", "Lanczos2", "MGH09", "Misra1a", "Thurber")


class RegressionSet(NamedTuple):
    compute_residuals: Callable[[np.ndarray], np.ndarray]
    residual_count: int
    space: dmeta.Real
    parameters: np.ndarray  # certified, as are the next two
    standard_errors: np.ndarray
    sum_of_squares: float


def read_regression_set(path: Path) -> RegressionSet:
    lines = path.read_text().splitlines()
    table = np.array([line.split()[2:] for line in lines[40:60] if line.split()[1:2] == ["="]], float)
    sum_of_squares = next(float(line.split()[-1]) for line in lines if line.startswith("Residual Sum"))
    y, x = np.loadtxt(lines[60:], unpack=True)
    extent = 5 * abs(table[:, :3]).max(axis=1) * np.sign(table[:, 2])
    space = dmeta.Real(np.minimum(extent, 0), np.maximum(extent, 0))

    @np.errstate(all="ignore")
    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        return MODELS[path.stem](parameters, x) - y

    return RegressionSet(compute_residuals, len(y), space, table[:, 2], table[:, 3], sum_of_squares)


def count_dmeta_evaluations(fit: RegressionSet, target: float, seed: int) -> int:
    problem = dmeta.Problem(fit.compute_residuals, fit.space, residuals=fit.residual_count)
    result = dmeta.minimize(
        problem, target=target, max_evaluations=MAX_EVALUATIONS, seed=seed, progress=False
    )
    return int(result["evaluations"].sum())


def count_scipy_evaluations(fit: RegressionSet, target: float, seed: int) -> int:
    generator, bounds, count = np.random.default_rng(seed), (fit.space.lower, fit.space.upper), 0

    def compute_residuals(parameters: np.ndarray) -> np.ndarray:
        nonlocal count
        count += 1
        residuals = fit.compute_residuals(parameters)
        if residuals @ residuals <= target or count == MAX_EVALUATIONS:
            raise TimeoutError
        return residuals

    with contextlib.suppress(TimeoutError), np.errstate(all="ignore"):
        while True:
            with contextlib.suppress(ValueError):  # the residuals are not finite at the start
                least_squares(compute_residuals, generator.uniform(*bounds), bounds=bounds)
    return count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed")
    parser.add_argument("--seeds", type=int, default=10)
    default_directory = Path(os.environ.get("DMETA_DATA", ".")) / "search" / "nist"
    parser.add_argument("--data", type=Path, default=default_directory, help="directory of NIST's .dat files")
    options = parser.parse_args()
    paths = sorted(path for path in options.data.glob("*.dat") if path.stem in MODELS)
    if not paths:
        print(f"{options.data} has none of NIST's files, such as Misra1a.dat. Pass --data.")
        return
    print("| Set | dmeta | scipy | Ratio | Unsolved: dmeta, scipy |\n|---|---|---|---|---|")
    ratios: dict[str, list[float]] = {}
    for path in paths:
        fit = read_regression_set(path)
        seeds, target = range(1 if options.quick else options.seeds), fit.sum_of_squares * (1 + 1e-6)
        solvers = (count_dmeta_evaluations, count_scipy_evaluations)
        counts = np.array([[solve(fit, target, seed) for seed in seeds] for solve in solvers])
        (own, peer), unsolved = gmean(counts, axis=1), (counts == MAX_EVALUATIONS).sum(axis=1)
        ratios.setdefault("tuning" if path.stem in TUNING_SETS else "held-out", []).append(own / peer)
        print(f"| {path.stem} | {own:.0f} | {peer:.0f} | {own / peer:.2f} | {unsolved[0]}, {unsolved[1]} |")
    for name, values in ratios.items():
        print(f"| All {name} sets | | | {gmean(values):.2f} | |")


if __name__ == "__main__":
    main()
