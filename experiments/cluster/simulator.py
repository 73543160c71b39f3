"""Calibrate an external program that sometimes hangs or fails, with a timeout, a log and a checkpoint.

Stop it at any time and run it again to resume. To use Slurm, replace `local_cluster` with `slurm_cluster`.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import dmeta

COMMAND = [sys.executable, "-S", Path(__file__).resolve().with_name("epidemic_model.py")]
DAY_COUNT = 40
TRUE_PARAMETERS = {"transmission": 0.6, "recovery": 0.15, "seeded": 0.004}
SPACE = dmeta.Real([0.1, 0.05, 0.001], [1.5, 0.5, 0.02], names=list(TRUE_PARAMETERS))


def run_simulator(parameters):
    """Run the program in a directory of its own, which is removed also after a timeout."""
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "input.json").write_text(json.dumps({**parameters, "days": DAY_COUNT}))
        subprocess.run([*COMMAND, "input.json", "output.txt"], cwd=directory, check=True, capture_output=True)
        return np.loadtxt(Path(directory, "output.txt"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workers", type=int, default=4)
    parser.add_argument("--evaluations", type=int, default=200)
    parser.add_argument("--timeout", type=float, default=2, help="seconds for each evaluation")
    parser.add_argument("--output", type=Path, default=Path("calibration"), help="a directory")
    options = parser.parse_args()

    # Synthetic measurements, so that the fit can be compared with the truth.
    measured = run_simulator(TRUE_PARAMETERS) + np.random.default_rng(0).normal(0, 0.002, DAY_COUNT)

    def compute_residuals(**parameters):
        return run_simulator(parameters) - measured

    problem = dmeta.Problem(
        compute_residuals,
        SPACE,
        residuals=DAY_COUNT,
        by_name=True,
        timeout=options.timeout,
        on_error="rank_last",
    )
    with dmeta.local_cluster(options.workers, threads=1) as client:
        result = dmeta.minimize(
            problem,
            client=client,
            seed=1,
            max_evaluations=options.evaluations,
            checkpoint=options.output / "checkpoint.npz",
            evaluation_log=options.output / "evaluations.csv",
        )
    result.to_netcdf(options.output / "result.nc")

    for name, truth in TRUE_PARAMETERS.items():
        print(f"{name} = {result.x[0].sel(variable=name).item():.4g} (true value {truth})")
    evaluations = dmeta.load_evaluations(options.output / "evaluations.csv")
    print(evaluations[["status", "duration"]].to_pandas().groupby("status").duration.agg(["count", "median"]))


if __name__ == "__main__":
    main()
