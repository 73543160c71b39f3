"""Measure how annealing scales over chains and actors, and print a Markdown table."""

import argparse
import statistics
from collections.abc import Iterator
from typing import Any

import dmeta
import dmeta_circuit
import dmeta_functions
from dmeta import stats

CHAIN_COUNTS = [64, 192]


def measure_speedups(client: Any, quick: bool) -> Iterator[str]:
    """Compare with one chain under the same settings. Iterations do not depend on the machine."""
    # Slow enough for move control to converge. At faster rates the moves of many chains stay long, which
    # solves a separable function directly and inflates the speed-up.
    cooling, runs = (8e-6, 2) if quick else (1e-6, 6)
    algorithm = dmeta.Annealing(chains=1, temperature=20, cooling=cooling, tolerance=0.01)
    problem, shared = (
        dmeta_functions.rastrigin(100),
        {"runs": runs, "seed": 1, "client": client, "threads": 1, "progress": False},
    )
    rates = [16 * cooling, 4 * cooling, cooling, cooling / 2]
    serial = stats.serial_cost(dmeta.study(problem, algorithm, vary={"cooling": rates}, **shared))
    parallel = dmeta.study(problem, algorithm, vary={"chains": CHAIN_COUNTS}, **shared)
    for chains, row in stats.adjusted_speedup(parallel, serial).to_dataframe().iterrows():
        bound = f"; a lower bound in {row['off_curve']:.0%} of runs" if row["off_curve"] else ""
        result = f"{row['mean']:.0f} ± {row['std']:.0f}{bound}"
        measure = f"Adjusted speed-up on Rastrigin with 100 variables, {chains} chains"
        yield f"| {measure} | {result} |"


def measure_actor_scaling(client: Any, quick: bool) -> str:
    # At a fixed step every circuit costs the same, so both sides do equal work.
    problem = dmeta_circuit.load("example" if quick else "dm_hkgn58_sss", solver=dmeta_circuit.Solver("rk4"))
    repeats, evaluations = (1, 100_000) if quick else (7, 500_000)

    def measure_seconds(islands: int, budget: int) -> float:
        algorithm = dmeta.Annealing(chains=16 // islands, local_search=False)
        options = {"islands": islands, "threads": 1, "seed": 1, "progress": False}
        return dmeta.minimize(problem, algorithm, client=client, max_evaluations=budget, **options).seconds

    measure_seconds(2, 2000)  # both workers load their kernels
    ratio = statistics.median(
        measure_seconds(1, evaluations) / measure_seconds(2, evaluations) for _ in range(repeats)
    )
    measure = f"2 actors on 2 workers against 1: 16 chains, {evaluations:,} evaluations of {problem.name}"
    return f"| {measure} | {ratio:.2f}x |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few seconds, and less precise figures")
    quick = parser.parse_args().quick
    print("| Measure | Result |\n|---|---|")
    with dmeta.local_cluster(2) as client:
        print(*measure_speedups(client, quick), sep="\n", flush=True)
        print(measure_actor_scaling(client, quick))


if __name__ == "__main__":
    main()
