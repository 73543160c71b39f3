"""Time the multi-objective algorithms on ZDT1 beside pygmo and pymoo, and print a Markdown table.

Figures are medians of CPU time over seeds, on one core, with kernels compiled. Each peer uses its own ZDT1.
Hypervolumes are taken up to (1.1, 1.1).
"""

import argparse
import functools
import itertools
import time
from collections.abc import Callable

import numpy as np
import pygmo
import pymoo.optimize
from pymoo.algorithms.moo.nsga2 import NSGA2
from pymoo.problems import get_problem

import dmeta
from dmeta_functions import DTLZ, ZDT

PROBLEM = ZDT(1)
# Population, evaluations, runs.
NSGA2_CASES = ((100, 25_000, 15), (300, 95_000, 7), (2000, 100_000, 5))
# Stated, not run here: jMetal 4.5's seconds on an AMD Zen 3 core, and its median hypervolume.
JMETAL = {
    dmeta.NSGA2r: (1.5, 0.87391),
    dmeta.NSGA2a: (2.0, 0.87468),
    dmeta.MOEAD: (0.52, 0.87143),
    dmeta.AbYSS: (1.5, 0.87513),
}


def run_dmeta(algorithm_class: type, population: int, evaluations: int, seed: int) -> np.ndarray:
    result = dmeta.minimize(
        PROBLEM,
        algorithm_class(population),
        max_evaluations=evaluations,
        seed=seed,
        threads=1,
        progress=False,
    )
    return result["f"].values


def run_pygmo(population: int, evaluations: int, seed: int) -> np.ndarray:
    generations = round(evaluations / population) - 1
    nsga2 = pygmo.nsga2(gen=generations, cr=0.9, eta_c=20, m=1 / PROBLEM.space.size, eta_m=20, seed=seed)
    initial = pygmo.population(pygmo.zdt(1, PROBLEM.space.size), population, seed=seed)
    return pygmo.algorithm(nsga2).evolve(initial).get_f()


def run_pymoo(population: int, evaluations: int, seed: int) -> np.ndarray:
    return pymoo.optimize.minimize(
        get_problem("zdt1"), NSGA2(population), ("n_eval", evaluations), seed=seed
    ).F


def measure_runs(run: Callable, population: int, evaluations: int, runs: int) -> tuple[float, ...]:
    """Return the median seconds and hypervolume, and the hypervolume's standard deviation."""
    run(population, population, 0)
    measurements = []
    for seed in range(runs):
        start_time = time.process_time()
        front = run(population, evaluations, seed)
        measurements.append(
            (time.process_time() - start_time, dmeta.indicators.hypervolume(front, 1.1).item())
        )
    return *np.median(measurements, axis=0), np.std(measurements, axis=0)[1]


def print_comparison(name: str, own: tuple, peer: tuple) -> None:
    times, volumes = (
        f"{1000 * own[0]:.1f} ms against {1000 * peer[0]:.0f}",
        f"{own[1]:.4f} ± {own[2]:.4f} against {peer[1]:.4f}",
    )
    print(f"| {name} | {peer[0] / own[0]:.1f}x: {times}; hypervolume {volumes} |", flush=True)


def print_scaling(population: int) -> None:
    """Print the CPU time of ten generations, for `population` and ten times as many members."""
    for problem, algorithm_class in itertools.product((PROBLEM, DTLZ(2)), (dmeta.MOEAD, dmeta.AbYSS)):
        seconds = []
        for size in (population, population, 10 * population):  # the first run loads the kernels
            start_time = time.process_time()
            options = {"max_evaluations": 10 * size, "seed": 1, "threads": 1, "progress": False}
            dmeta.minimize(problem, algorithm_class(size), **options)
            seconds.append(time.process_time() - start_time)
        name = f"{algorithm_class.__name__} on {problem.name}, population {population:,}; {10 * population:,}"
        print(
            f"| {name} | {seconds[1]:.2f} s; {seconds[2]:.2f} s: {seconds[2] / seconds[1]:.0f}x |", flush=True
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="seconds: fewer runs, and not the slowest peers")
    parser.add_argument("--scaling", type=int, metavar="N", help="only compare populations of N and 10 N")
    options = parser.parse_args()
    quick = options.quick
    print("| Measure | Result |\n|---|---|")
    if options.scaling:
        print_scaling(options.scaling)
        return
    for population, evaluations, runs in NSGA2_CASES:
        name, size = f"NSGA-II, population {population}, against", (population, evaluations)
        own = measure_runs(functools.partial(run_dmeta, dmeta.NSGA2), *size, 3 if quick else 15)
        print_comparison(f"{name} pygmo", own, measure_runs(run_pygmo, *size, 1 if quick else runs))
        if population == 100 or not quick:
            print_comparison(f"{name} pymoo", own, measure_runs(run_pymoo, *size, 1))
    for algorithm_class, stated in JMETAL.items():
        own = measure_runs(functools.partial(run_dmeta, algorithm_class), 300, 95_000, 3 if quick else 15)
        print_comparison(
            f"{algorithm_class.__name__}, population 300, against jMetal's stated time", own, stated
        )


if __name__ == "__main__":
    main()
