"""Measure the CPU time per evaluation of `CMAES` beside fcmaes (C++) and pycma, and print a Markdown table.

All minimise Rosenbrock's function within bounds, with the same population and a full covariance matrix, and
stop before they converge. The peers' times cover only their ask and tell. dmeta's is the whole call of
`minimize`, with a compiled objective. Figures are the least of several runs. fcmaes is used if installed.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable

import cma
import numpy as np
from scipy.optimize import Bounds

import dmeta
from dmeta_functions import rosenbrock

#: Variable count and generations.
CASES = ((10, 400), (30, 1000), (100, 1000))


def time_dmeta(problem: dmeta.Problem, population: int, generations: int) -> float:
    options = {"max_evaluations": population * generations, "seed": 1, "threads": 1, "progress": False}
    start_time = time.process_time()
    dmeta.minimize(problem, dmeta.CMAES(population), **options)
    return time.process_time() - start_time


def time_ask_tell(problem: dmeta.Problem, generations: int, ask: Callable, tell: Callable) -> float:
    seconds = 0.0
    for _ in range(generations):
        seconds -= time.process_time()
        x = ask()
        seconds += time.process_time()
        values = problem.evaluate(np.clip(x, problem.space.lower, problem.space.upper))[:, 0]
        seconds -= time.process_time()
        tell(x, values)
        seconds += time.process_time()
    return seconds


def time_fcmaes(problem: dmeta.Problem, population: int, generations: int) -> float:
    from fcmaes.cmaescpp import ACMA_C

    bounds = Bounds(problem.space.lower, problem.space.upper)
    search = ACMA_C(
        problem.space.size, bounds, input_sigma=0.4, popsize=population, rg=np.random.default_rng(1)
    )
    return time_ask_tell(problem, generations, search.ask, lambda x, values: search.tell(values))


def time_pycma(problem: dmeta.Problem, population: int, generations: int) -> float:
    lower, upper = problem.space.lower, problem.space.upper
    options = {"bounds": [lower, upper], "popsize": population, "seed": 1, "verbose": -9}
    search = cma.CMAEvolutionStrategy((lower + upper) / 2, 0.2 * (upper - lower)[0], options)
    return time_ask_tell(problem, generations // 10, search.ask, search.tell) * 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="10 variables only")
    timers = {"dmeta": time_dmeta, "pycma": time_pycma}
    if importlib.util.find_spec("fcmaes"):
        timers["fcmaes"] = time_fcmaes
    print(f"| Variables | {', µs | '.join(timers)}, µs |\n|---|{'---|' * len(timers)}")
    for size, generations in CASES[:1] if parser.parse_args().quick else CASES:
        problem = rosenbrock(size, shifted=True)
        population = dmeta.CMAES().batch_size(problem)
        seconds = [
            min(timer(problem, population, generations) for _ in range(3)) for timer in timers.values()
        ]
        cells = " | ".join(f"{1e6 * value / (population * generations):.2f}" for value in seconds)
        print(f"| {size} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
