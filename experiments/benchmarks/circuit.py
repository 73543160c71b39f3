"""Fit the gap gene circuit from random starts, beside scipy and CMA-ES, and print a Markdown table.

Every run has one thread. Each RMS is that of the run's best point under the tight solver.
"""

import os

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import argparse
import contextlib
import functools
import math
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import scipy.optimize

import dmeta
import dmeta_circuit
from dmeta_circuit.integration import compute_concentrations
from dmeta_circuit.model import build_model

FILE = "dm_hkgn58_sss"
# Weights are in units of their regulator's highest level. dmeta starts them within 1, as do
# the peers that can leave their start box. `dual_annealing` cannot, and gets the standard box.
STANDARD_WEIGHT_LIMIT, INITIAL_WEIGHT_LIMIT = 25, 1


class DeadlineExceeded(Exception):
    pass


class Objective:
    """dmeta's compiled equations and search solver, for the peers: scaled variables, and a deadline.

    It is in double precision, which their finite differences need.
    """

    def __init__(self, problem: dmeta_circuit.CircuitProblem, seconds: float) -> None:
        self.fit = problem.data
        self.model = build_model(problem.circuit, problem.fixed, np.float64, problem.regulation)
        self.observed_indices = np.flatnonzero(self.model.weights)
        self.observations = self.model.facts.ravel()[self.observed_indices]
        self.best, self.min_energy = problem.solution("input"), math.inf
        compute_concentrations(self.model, self.fit.scheme, self.best)
        self.deadline = time.perf_counter() + seconds

    def get_bounds(self, weight_limit: float) -> tuple[np.ndarray, np.ndarray]:
        fit = self.fit
        return (
            np.where(fit.is_weight, -weight_limit, fit.lower / fit.units),
            np.where(fit.is_weight, weight_limit, fit.upper / fit.units),
        )

    def compute_residuals(self, scaled: np.ndarray) -> np.ndarray:
        if time.perf_counter() > self.deadline:
            raise DeadlineExceeded
        fit = self.fit
        x = np.clip(scaled * fit.units, fit.lower, fit.upper)
        penalty = max(math.exp(min(fit.fixed_exponent + fit.curvature @ x**2, 88)) - math.e, 0)
        misfit = (
            compute_concentrations(self.model, fit.scheme, x).ravel()[self.observed_indices]
            - self.observations
        )
        if (energy := misfit @ misfit + penalty) < self.min_energy:
            self.best, self.min_energy = x, energy
        return np.append(misfit, math.sqrt(penalty))

    def compute_energy(self, scaled: np.ndarray) -> float:
        residuals = self.compute_residuals(scaled)
        return residuals @ residuals


def run_least_squares(objective: Objective, rng: np.random.Generator) -> None:
    start = rng.uniform(*objective.get_bounds(INITIAL_WEIGHT_LIMIT))
    scipy.optimize.least_squares(
        objective.compute_residuals, start, bounds=objective.get_bounds(np.inf), ftol=1e-5, max_nfev=200
    )


def run_dual_annealing(objective: Objective, rng: np.random.Generator) -> None:
    scipy.optimize.dual_annealing(
        objective.compute_energy, list(zip(*objective.get_bounds(STANDARD_WEIGHT_LIMIT))), rng=rng
    )


def run_cma_es(objective: Objective, rng: np.random.Generator) -> None:
    with warnings.catch_warnings(action="ignore"):
        import cma

    bounds = [limits.tolist() for limits in objective.get_bounds(np.inf)]
    options = {
        "bounds": bounds,
        "popsize": 32,
        "seed": int(rng.integers(1, 2**31)),
        "verbose": -9,
        "verb_log": 0,
    }
    cma.fmin2(
        objective.compute_energy,
        lambda: rng.uniform(*objective.get_bounds(INITIAL_WEIGHT_LIMIT)),
        1.0,
        options,
        restarts=9,
    )


PEERS = {"least_squares": run_least_squares, "dual_annealing": run_dual_annealing, "cma": run_cma_es}
# Each part's title, time limit in seconds and RMS threshold of success.
FITS = {
    "default": ("Default fit", 30, 10),
    "annealing": ("Annealing alone", 60, 13),
    "least_squares": ("scipy `least_squares`, multistart", 60, 10),
    "dual_annealing": ("scipy `dual_annealing`", 60, 13),
    "cma": ("CMA-ES with restarts", 60, 13),
}


def measure_rms(part: str, seconds: float, seed: int) -> float:
    problem = dmeta_circuit.load(FILE)
    if part in PEERS:
        objective, rng = Objective(problem, seconds), np.random.default_rng(seed)
        with contextlib.suppress(DeadlineExceeded):
            while True:
                PEERS[part](objective, rng)
        return problem.score(objective.best).rms
    algorithm = dmeta.Annealing(local_search=False) if part == "annealing" else None
    result = dmeta.minimize(problem, algorithm, seed=seed, max_seconds=seconds, threads=1, progress=False)
    return problem.score(result).rms


def measure_evaluation_rate(solver: dmeta_circuit.Solver, rows: int) -> float:
    """Time batches of points around the file's circuit."""
    import numba

    numba.set_num_threads(1)
    problem = dmeta_circuit.load(FILE, solver=solver)
    perturbation = np.random.default_rng(0).uniform(0.95, 1.05, (rows, problem.space.size))
    x = np.clip(problem.solution() * perturbation, problem.space.lower, problem.space.upper)
    problem.evaluate(x[:1])
    rates = []
    for _ in range(5):
        start_time = time.process_time()
        problem.evaluate(x)
        rates.append(rows / (time.process_time() - start_time))
    return statistics.median(rates)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one seed, for a thirtieth of the time")
    parser.add_argument("--parts", nargs="+", choices=["speed", *FITS], default=["speed", *FITS])
    parser.add_argument("--seeds", type=int, default=10, help="runs of each dmeta fit")
    parser.add_argument("--peer-seeds", type=int, default=2, help="runs of each peer")
    parser.add_argument("--jobs", type=int, default=1, help="runs at once, each on its own core")
    options = parser.parse_args()

    print("| Measure | Result |\n|---|---|")
    if "speed" in options.parts:
        rows = 1000 if options.quick else 10_000
        fixed = measure_evaluation_rate(dmeta_circuit.Solver("rk4", 1), rows)
        print(f"| Evaluations a second, RK4 at step 1 | {fixed:,.0f} |")
        adaptive = measure_evaluation_rate(dmeta_circuit.load(FILE).solver, rows)
        print(f"| Evaluations a second, the search's adaptive solver | {adaptive:,.0f} |", flush=True)

    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for part in (part for part in FITS if part in options.parts):
            title, seconds, threshold = FITS[part]
            seeds = 1 if options.quick else options.peer_seeds if part in PEERS else options.seeds
            seconds /= 30 if options.quick else 1
            rms_values = sorted(pool.map(functools.partial(measure_rms, part, seconds), range(1, seeds + 1)))
            outcome = (
                f"median {statistics.median(rms_values):.2f} ({rms_values[0]:.2f} to {rms_values[-1]:.2f}); "
                f"under {threshold} in {sum(rms < threshold for rms in rms_values)} of {seeds}"
            )
            print(f"| {title}, true RMS after {seconds:g} s | {outcome} |", flush=True)


if __name__ == "__main__":
    main()
