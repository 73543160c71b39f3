"""Time the default algorithm to a target beside scipy and pygmo, and print a Markdown table.

The functions are shifted and rotated, anew for each seed. All solvers use one compiled kernel: scipy for
whole generations, pygmo for one row at a time, which is all that `sade` takes. pygmo runs with two population
sizes, and dmeta is compared with the fastest peer. Figures are medians of CPU time on one core.
"""

import argparse
import functools
import math
import statistics
import time
from collections.abc import Callable

import numba
import numpy as np
import pygmo
from scipy.optimize import differential_evolution

import dmeta
from dmeta_functions import ackley, rastrigin, rosenbrock

TIMEOUT_SECONDS = 2.0
SEED = np.uint64(0)
# A rotated Rastrigin's minimum is out of the peers' reach, so its targets are looser.
CASES = (
    (rastrigin, 10, 10.0),
    (rosenbrock, 10, 1e-6),
    (ackley, 10, 1e-6),
    (rastrigin, 30, 100.0),
    (rosenbrock, 30, 1.0),
    (ackley, 30, 1e-6),
)


def run_dmeta(problem: dmeta.Problem, target: float, seed: int) -> Callable[[], float]:
    options = {
        "target": target,
        "max_seconds": TIMEOUT_SECONDS,
        "seed": seed,
        "threads": 1,
        "progress": False,
    }
    return lambda: dmeta.minimize(problem, **options)["f"].item()


def run_scipy(problem: dmeta.Problem, target: float, seed: int) -> Callable[[], float]:
    data, arguments = problem.data, (np.zeros((1, problem.space.size)), np.empty((1, 1)), 0, 1, SEED)
    signature = tuple(map(numba.typeof, (data, *arguments)))
    kernel = problem.kernel.compile(signature)  # skips numba's dispatch on types

    def objective(columns: np.ndarray) -> np.ndarray:
        out = np.empty((columns.shape[1], 1))
        kernel(data, np.ascontiguousarray(columns.T), out, 0, len(out), SEED)
        return out[:, 0]

    def search() -> float:
        deadline = time.process_time() + TIMEOUT_SECONDS
        return differential_evolution(
            objective,
            list(zip(problem.space.lower, problem.space.upper)),
            callback=lambda intermediate_result: (
                intermediate_result.fun <= target or time.process_time() > deadline
            ),
            maxiter=10**9,
            tol=0,
            polish=False,
            vectorized=True,
            updating="deferred",
            seed=seed,
        ).fun

    return search


@functools.cache
def compile_row_objective(kernel: Callable) -> Callable:
    @numba.njit
    def fitness(data: tuple, x: np.ndarray, out: np.ndarray) -> tuple[float]:
        kernel(data, x.reshape(1, -1), out, 0, 1, SEED)
        return (out[0, 0],)

    return fitness


def run_pygmo(population: int, problem: dmeta.Problem, target: float, seed: int) -> Callable[[], float]:
    data, out, jitted = problem.data, np.empty((1, 1)), compile_row_objective(problem.kernel)
    jitted(data, problem.space.lower, out)
    entry = jitted.get_overload(jitted.signatures[0])  # skips numba's dispatch on types

    class Objective:
        def fitness(self, x: np.ndarray) -> tuple[float]:
            return entry(data, x, out)

        def get_bounds(self) -> tuple[np.ndarray, np.ndarray]:
            return problem.space.lower, problem.space.upper

    def search() -> float:
        deadline = time.process_time() + TIMEOUT_SECONDS
        members = pygmo.population(Objective(), population, seed=seed)
        sade = pygmo.algorithm(pygmo.sade(gen=1000 // population, ftol=0, xtol=0, memory=True, seed=seed))
        while members.champion_f[0] > target and time.process_time() < deadline:
            members = sade.evolve(members)
        return members.champion_f[0]

    return search


PEERS = {
    "scipy": run_scipy,
    "sade of 20": functools.partial(run_pygmo, 20),
    "sade of 50": functools.partial(run_pygmo, 50),
}


def measure_median_seconds(
    prepare: Callable, function: Callable, size: int, target: float, runs: int
) -> float:
    """Return the median time to the target, or infinity as soon as most runs have missed it."""
    prepare(function(size), math.inf, 0)()
    seconds = []
    for seed in range(100, 100 + runs):
        search = prepare(function(size, shifted=True, rotated=True, seed=seed), target, seed)
        start_time = time.process_time()
        reached = search() <= target
        seconds.append(time.process_time() - start_time if reached else math.inf)
        if seconds.count(math.inf) > runs / 2:
            break
    return statistics.median(seconds)


def format_seconds(seconds: float) -> str:
    return f"{1000 * seconds:.1f} ms" if seconds < math.inf else f"not within {TIMEOUT_SECONDS:g} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="seconds: one run, and 10 variables only")
    cases, runs = (CASES[:3], 1) if parser.parse_args().quick else (CASES, 7)
    print("| Measure | Result |\n|---|---|")
    for function, size, target in cases:
        own = measure_median_seconds(run_dmeta, function, size, target, runs)
        peers = {
            name: measure_median_seconds(peer, function, size, target, runs) for name, peer in PEERS.items()
        }
        fastest = min(peers.values())
        ratio = f"{'over ' if fastest == math.inf else ''}{min(fastest, TIMEOUT_SECONDS) / own:.1f}x"
        times = "; ".join(
            f"{name} {format_seconds(seconds)}" for name, seconds in {"dmeta": own, **peers}.items()
        )
        name = f"{function.__name__.capitalize()}, {size} variables, to {target:g}"
        print(f"| {name} | {ratio}: {times} |", flush=True)


if __name__ == "__main__":
    main()
