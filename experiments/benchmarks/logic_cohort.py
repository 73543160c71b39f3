"""Train logic models on the donors of a real cohort, and print a Markdown table.

DIRECTORY holds network.sif and one MIDAS file per donor. The search was tuned on every third donor in sorted
order, so these are left out. A donor's reference is its best score from any run: the default runs, a longer
run with another seed, the ant colony, and the exact solver. Times are CPU seconds on one thread.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd

import dmeta
import dmeta_logic

METHODS = ("default", "long", "colony", "exact")
# Typical evaluations of a run without limits.
DEFAULT_EVALUATIONS, COLONY_EVALUATIONS = 20_000_000, 4_000_000
REFERENCE_SEED, TOLERANCE = 1000, 1e-3


def run_method(
    problem: dmeta_logic.LogicProblem, method: str, seed: int, options: argparse.Namespace
) -> dict:
    def minimize(algorithm: dmeta.Algorithm | None, evaluations: float | None):
        limit = evaluations and int(evaluations)
        return dmeta.minimize(problem, algorithm, seed=seed, max_evaluations=limit, threads=1, progress=False)

    algorithm = dmeta.AntColony() if method == "colony" else None
    start = minimize(algorithm, 100)  # loads the kernels
    start_time = time.process_time()
    if method == "exact":
        result = dmeta_logic.prove(problem, start, max_seconds=options.exact_seconds)
    else:
        budgets = {
            "long": options.multiple * DEFAULT_EVALUATIONS,
            "colony": options.colony_multiple * COLONY_EVALUATIONS,
        }
        result = minimize(algorithm, budgets.get(method))
    return {
        "score": result.f.min().item(),
        "seconds": time.process_time() - start_time,
        "evaluations": result.evaluations.sum().item(),
        "stop_reason": result.attrs["stop_reason"],
        "agreeing": result.attrs.get("agreeing_searches"),
    }


def print_summary(runs: pd.DataFrame) -> None:
    runs["is_hit"] = runs.score <= runs.groupby("donor").score.transform("min") * (1 + TOLERANCE)
    print("| Runs | Count | Within 0.1% of the reference | Mean CPU seconds |\n|---|---|---|---|")
    labels = runs.method + (", " + runs.stop_reason).where(runs.method == "default", "")
    for label, group in [("default, all", runs[runs.method == "default"]), *runs.groupby(labels)]:
        print(f"| {label} | {len(group)} | {group.is_hit.sum()} | {group.seconds.mean():.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, nargs="?")
    parser.add_argument("--quick", action="store_true", help="two donors, and short references")
    parser.add_argument(
        "--log",
        type=Path,
        default=Path("cohort.jsonl"),
        help="one line per run; logged runs are not repeated",
    )
    parser.add_argument("--donors", type=int, default=20)
    parser.add_argument("--seeds", type=int, default=3, help="default runs per donor")
    parser.add_argument("--multiple", type=float, default=50, help="effort of the longer run")
    parser.add_argument("--colony-multiple", type=float, default=50, help="effort of the ant colony")
    parser.add_argument("--exact-seconds", type=float, default=60)
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=METHODS)
    parser.add_argument(
        "--reverse", action="store_true", help="start at the last donor, for a second process"
    )
    options = parser.parse_args()
    if options.directory is None:
        print("Skipped: pass the directory of a cohort.")
        return
    if options.quick:
        vars(options).update(donors=2, seeds=1, multiple=1, colony_multiple=1, exact_seconds=5)

    def read_log() -> list[dict]:
        return [json.loads(line) for line in options.log.read_text().splitlines()]

    options.log.touch()
    paths = [path for index, path in enumerate(sorted(options.directory.glob("*.csv"))) if index % 3]
    paths = [paths[index] for index in np.linspace(0, len(paths) - 1, options.donors).round().astype(int)]
    for method in options.methods:
        for seed in range(options.seeds) if method == "default" else [REFERENCE_SEED]:
            for path in paths[:: -1 if options.reverse else 1]:
                key = {"donor": path.stem, "method": method, "seed": seed}
                if not any(key.items() <= run.items() for run in read_log()):
                    problem = dmeta_logic.load(options.directory / "network.sif", path)
                    run = key | run_method(problem, method, seed, options)
                    with options.log.open("a") as log:
                        print(json.dumps(run), file=log)
    print_summary(pd.DataFrame(read_log()))


if __name__ == "__main__":
    main()
