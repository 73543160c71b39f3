"""Compare the default for bits with a (1+1) EA on pseudo-Boolean problems from `ioh`; print a Markdown table.

Each seed hides the problem behind its own random XOR mask. The EA flips each bit with probability 1/n, draws
again if none flips, and accepts ties. All problems are maximised. Figures are means over the seeds.
"""

import argparse
import statistics
from collections.abc import Callable

import ioh
import numpy as np

import dmeta

EVALUATIONS_PER_BIT = 200
# The problems that both solvers always solve are compared by their evaluations, the others by their value.
TIMED_PROBLEMS = ("OneMax", "LeadingOnes")
PROBLEMS = (*TIMED_PROBLEMS, "IsingRing", "IsingTorus", "NQueens", "LABS", "MIS")

type Objective = Callable[[np.ndarray], float]
type Solver = Callable[[Objective, int, float, int], tuple[float, int]]


def run_one_plus_one(objective: Objective, size: int, optimum: float, seed: int) -> tuple[float, int]:
    random, budget = np.random.default_rng(seed), EVALUATIONS_PER_BIT * size
    flips = random.random((2 * budget, size), np.float32) < 1 / size
    parent = random.integers(0, 2, size)
    best, evaluation_count = objective(parent), 1
    for mutation in flips[flips.any(axis=1)][: budget - 1]:
        if best >= optimum:
            break
        child, evaluation_count = parent ^ mutation, evaluation_count + 1
        if (value := objective(child)) >= best:
            parent, best = child, value
    return best, evaluation_count


def make_dmeta_solver(algorithm: dmeta.Algorithm | None) -> Solver:
    def run_dmeta(objective: Objective, size: int, optimum: float, seed: int) -> tuple[float, int]:
        problem = dmeta.Problem(lambda x: -objective(x), dmeta.Binary(size))
        limits = {"max_evaluations": EVALUATIONS_PER_BIT * size, "target": -optimum}
        result = dmeta.minimize(problem, algorithm, seed=seed, progress=False, **limits)
        return -result["f"].item(), result["evaluations"].item()

    return run_dmeta


def measure_solver(solver: Solver, name: str, size: int, seeds: range) -> str:
    runs = []
    for seed in seeds:
        function = ioh.get_problem(name, 1, size, ioh.ProblemClass.PBO)
        optimum, mask = function.optimum.y, np.random.default_rng([seed, 1]).integers(0, 2, size)
        runs.append(solver(lambda x, f=function, m=mask: f((x ^ m).tolist()), size, optimum, seed))
    values, evaluation_counts = zip(*runs)
    solved_count = sum(value >= optimum for value in values)
    if name in TIMED_PROBLEMS:
        figure = f"{statistics.mean(evaluation_counts):,.0f}"
    else:
        figure = f"{statistics.mean(values):.{2 if name == 'LABS' else 1}f}"
    return figure if name == "LABS" else f"{figure} ({solved_count})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2 seeds and 36 bits")
    parser.add_argument("--bits", type=int, default=100, help="a square number")
    parser.add_argument("--seeds", type=int, default=10)
    arguments = parser.parse_args()
    size, seeds = (36, range(2)) if arguments.quick else (arguments.bits, range(arguments.seeds))
    solvers = {
        "dmeta's default": make_dmeta_solver(None),
        "`AntColony()`": make_dmeta_solver(dmeta.AntColony()),
        "(1+1) EA": run_one_plus_one,
    }
    headers = [f"{name}, evaluations" if name in TIMED_PROBLEMS else name for name in PROBLEMS]
    print(f"| In parentheses: runs at the optimum, of {len(seeds)} |", " | ".join(headers), "|")
    print("|---" * (1 + len(PROBLEMS)) + "|")
    for label, solver in solvers.items():
        cells = [measure_solver(solver, name, size, seeds) for name in PROBLEMS]
        print(f"| {label} |", " | ".join(cells), "|", flush=True)
