"""Compare the default algorithm with pymoo's NSGA-III on pymoo's problems, and print a Markdown table.

Both call pymoo's vectorised objective. IGD+ is measured with each objective scaled by the true front's range.
Figures are medians over seeds; times are CPU time on one core, with kernels compiled.
"""

import argparse
import itertools
import math
import time
from collections.abc import Callable
from typing import Any

import moocore
import numpy as np
import pymoo.optimize
from pymoo.algorithms.moo.nsga3 import NSGA3
from pymoo.problems import get_problem
from pymoo.problems.many.dtlz import ScaledProblem
from pymoo.util.ref_dirs import get_reference_directions

import dmeta

# Name and objective count. Settings are chosen on "tuning" only.
SUITES = {
    "report": [
        ("wfg4", 3), ("wfg9", 3), ("scaled dtlz2", 3), ("dtlz1", 5),
        ("dtlz2", 5), ("scaled dtlz2", 5), ("dtlz2", 8), ("c2dtlz2", 3),
    ],
    "tuning": [
        ("wfg5", 3), ("wfg6", 3), ("wfg8", 3), ("wfg7", 4), ("dtlz3", 4), ("dtlz4", 6), ("dtlz4", 10),
        ("sdtlz1", 4), ("dtlz1", 7), ("convex_dtlz2", 3), ("convex_dtlz2", 6), ("c1dtlz1", 3), ("c3dtlz4", 3),
    ],
}  # fmt: skip
WFG_VARIABLE_COUNT = 24
REFERENCE_POINT_COUNT = 1000


def get_lattice(objectives: int, min_count: int) -> np.ndarray:
    """Return the smallest simplex lattice with at least `min_count` points."""
    divisions = next(h for h in itertools.count(1) if math.comb(h + objectives - 1, h) >= min_count)
    return get_reference_directions("das-dennis", objectives, n_partitions=divisions)


def load_problem(name: str, objectives: int) -> tuple[Any, np.ndarray]:
    """Return a pymoo problem and points of its true front."""
    directions = get_lattice(objectives, REFERENCE_POINT_COUNT)
    if name.startswith("wfg"):  # pymoo samples these fronts at random; from WFG4 on they are ellipsoids
        problem = get_problem(name, n_var=WFG_VARIABLE_COUNT, n_obj=objectives)
        return problem, problem.S * directions / np.linalg.norm(directions, axis=1, keepdims=True)
    base_name = name.removeprefix("scaled ")
    distance_count = 5 if name.endswith("dtlz1") else 10
    problem = get_problem(base_name, n_var=objectives - 1 + distance_count, n_obj=objectives)
    if name != base_name:
        problem = ScaledProblem(problem, 10)
    return problem, problem.pareto_front(directions)


def run_dmeta(problem: Any, evaluations: int, seed: int, algorithm: Any = None) -> np.ndarray:
    def evaluate(x: np.ndarray) -> np.ndarray:
        return np.hstack(problem.evaluate(x, return_values_of=["F", "G"]))

    space = dmeta.Real(problem.xl, problem.xu)
    wrapped = dmeta.Problem(evaluate, space, problem.n_obj, inequalities=problem.n_ieq_constr, batch=True)
    result = dmeta.minimize(
        wrapped, algorithm, max_evaluations=evaluations, seed=seed, threads=1, progress=False
    )
    return result["f"].values[result["violation"].values == 0]


def run_pymoo(problem: Any, evaluations: int, seed: int) -> np.ndarray | None:
    algorithm = NSGA3(get_lattice(problem.n_obj, 90))  # 91 directions for 3 objectives, 126 for 5, 120 for 8
    return pymoo.optimize.minimize(problem, algorithm, ("n_eval", evaluations), seed=seed).F


def measure_runs(
    run: Callable, problem: Any, front: np.ndarray, evaluations: int, seeds: range
) -> tuple[float, float]:
    """Return the median IGD+ and the median seconds."""
    extent, measurements = np.ptp(front, axis=0), []
    run(problem, 1000, 0)
    for seed in seeds:
        start_time = time.process_time()
        f = run(problem, evaluations, seed)
        seconds = time.process_time() - start_time
        is_feasible = f is not None and len(f)
        measurements.append(
            (moocore.igd_plus(f / extent, front / extent) if is_feasible else np.inf, seconds)
        )
    return tuple(np.median(measurements, axis=0))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="report")
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--evaluations", type=int, default=20_000)
    parser.add_argument("--quick", action="store_const", const=1, dest="runs", help="one run")
    options = parser.parse_args()
    first_seed = 100 if options.suite == "report" else 0
    seeds = range(first_seed, first_seed + options.runs)
    print("| Problem (objectives) | IGD+ | pymoo | Ratio | Seconds | pymoo | Ratio |\n" + "|---" * 7 + "|")
    for name, objectives in SUITES[options.suite]:
        arguments = (*load_problem(name, objectives), options.evaluations, seeds)
        pairs = zip(measure_runs(run_dmeta, *arguments), measure_runs(run_pymoo, *arguments))
        cells = " | ".join(f"{own:.3g} | {peer:.3g} | {own / peer:.2f}" for own, peer in pairs)
        print(f"| {name.upper()} ({objectives}) | {cells} |", flush=True)


if __name__ == "__main__":
    main()
