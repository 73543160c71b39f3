"""Search TSPLIB instances with the default algorithm on one core, and print a Markdown table.

It reads the EUC_2D files in `$DMETA_DATA/search/tsplib`. A run ends at the published optimum or after
`--seconds` of CPU time, without compilation.
"""

import argparse
import os
import statistics
import sys
import time
from pathlib import Path

import numpy as np
from scipy.spatial.distance import cdist

import dmeta
import dmeta_functions

OPTIMAL_LENGTHS = {"kroA100": 21_282, "d198": 15_780, "lin318": 42_029, "rat783": 8_806}


def read_distances(path: Path) -> np.ndarray:
    section = path.read_text().partition("NODE_COORD_SECTION")[2].partition("EOF")[0]
    points = np.array(section.split(), float).reshape(-1, 3)[:, 1:]
    return np.floor(cdist(points, points) + 0.5)


def run_search(problem: dmeta.Problem, optimum: int, seconds: float, seed: int) -> tuple[float, float]:
    """Return the tour's excess over the optimum in percent, and the CPU time."""
    start_time = time.process_time()
    result = dmeta.minimize(
        problem,
        target=optimum,
        max_evaluations=10**12,
        callback=lambda status: time.process_time() - start_time > seconds,
        seed=seed,
        threads=1,
        progress=False,
    )
    return 100 * (result["f"].item() / optimum - 1), time.process_time() - start_time


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed and one second")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=10.0)
    arguments = parser.parse_args()
    seeds, seconds = (1, 1.0) if arguments.quick else (arguments.seeds, arguments.seconds)
    if "DMETA_DATA" not in os.environ:
        print("Skipped: set DMETA_DATA to the directory that holds search/tsplib.")
        sys.exit()
    print(f"| Instance | Optimal runs, of {seeds} | Mean excess | Greatest excess | Median CPU seconds |")
    print("|---" * 5 + "|")
    for name, optimum in OPTIMAL_LENGTHS.items():
        problem = dmeta_functions.tsp(
            read_distances(Path(os.environ["DMETA_DATA"], "search", "tsplib", f"{name}.tsp"))
        )
        dmeta.minimize(problem, max_evaluations=100, threads=1, progress=False)  # compiles
        excesses, times = zip(*(run_search(problem, optimum, seconds, seed) for seed in range(seeds)))
        figures = f"{statistics.mean(excesses):.2f}% | {max(excesses):.2f}% | {statistics.median(times):.2f}"
        print(f"| {name} | {excesses.count(0)} | {figures} |", flush=True)
