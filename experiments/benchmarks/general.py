"""Compare the default for real variables with its peers at equal evaluations, and print Markdown tables.

`bbob` is the fraction of the 51 targets from 1e2 to 1e-8 that is reached, over the 24 BBOB functions. The
seed is the instance. `cec` counts the runs on the 24 constrained problems of CEC 2006 that come within 1e-4
of the best known value in 50,000 evaluations. The peers restart from random points until the budget is used.
"""

import argparse
import contextlib
import itertools
import logging
import warnings
from collections.abc import Callable

import cma
import ioh
import numpy as np
import pygmo
from scipy import optimize

import dmeta

TARGETS = np.logspace(2, -8, 51)
#: Variable count, instances and budgets.
BBOB_CASES = (
    (6, (1, 2, 3), (200,)),
    (10, (1, 2, 3), (1_000, 10_000, 100_000)),
    (20, (1, 2), (2_000, 20_000, 200_000)),
)
CEC_BUDGET, CEC_TOLERANCE = 50_000, 1e-4


class SearchFinished(Exception):
    """Ends a peer's search from inside its objective."""


def run_pycma(objective: Callable, size: int, seed: int) -> None:
    generator, options = np.random.default_rng(seed), {"bounds": [-5, 5], "verbose": -9, "seed": seed}
    cma.fmin2(objective, lambda: generator.uniform(-4, 4, size), 2, options, restarts=99)


def run_slsqp(objective: Callable, size: int, seed: int) -> None:
    generator = np.random.default_rng(seed)
    while True:
        start, bounds = generator.uniform(-4, 4, size), [(-5, 5)] * size
        optimize.minimize(objective, start, method="SLSQP", bounds=bounds, tol=1e-11)


BBOB_PEERS = {"pycma": run_pycma, "multistart SLSQP": run_slsqp}


def measure_own_errors(function: Callable, size: int, seed: int, budgets: list[int]) -> list[float]:
    """Return the distance from the optimal value, from one run for each budget."""
    problem = dmeta.Problem(lambda x: function(x.tolist()), dmeta.Real([-5] * size, 5), batch=True)
    options = {"seed": seed, "target": function.optimum.y + TARGETS[-1], "progress": False}
    results = (dmeta.minimize(problem, max_evaluations=budget, **options) for budget in budgets)
    return [result["f"].item() - function.optimum.y for result in results]


def measure_peer_errors(
    peer: Callable, function: Callable, size: int, seed: int, budgets: list[int]
) -> list[float]:
    """Return the same from one run, since the peers do not depend on the budget."""
    errors, optimum = [], function.optimum.y

    def objective(x: np.ndarray) -> float:
        value = function(x.tolist())
        errors.append(value - optimum)
        if len(errors) == budgets[-1] or errors[-1] <= TARGETS[-1]:
            raise SearchFinished
        return value

    with contextlib.suppress(SearchFinished):
        peer(objective, size, seed)
    return [np.nanmin(errors[:budget]) for budget in budgets]


def compute_target_fractions(size: int, instances: tuple, budgets: list[int], peer: Callable | None) -> list:
    errors = []
    for function_id, instance in itertools.product(range(1, 25), instances):
        arguments = (ioh.get_problem(function_id, instance, size), size, instance, budgets)
        errors.append(measure_peer_errors(peer, *arguments) if peer else measure_own_errors(*arguments))
    return [*(np.array(errors)[:, :, np.newaxis] <= TARGETS).mean(axis=(0, 2))] if budgets else []


def print_bbob_table(max_budget: int, max_peer_budget: int, max_instance_count: int) -> None:
    print(f"| Variables | Evaluations | dmeta | {' | '.join(BBOB_PEERS)} |\n|---|---|---|---|---|")
    for size, instances, all_budgets in BBOB_CASES:
        budgets = [budget for budget in all_budgets if budget <= max_budget * size]
        peer_budgets = [budget for budget in budgets if budget <= max_peer_budget * size]
        columns = [
            compute_target_fractions(size, instances[:max_instance_count], selected, peer) if selected else []
            for peer, selected in [(None, budgets), *((peer, peer_budgets) for peer in BBOB_PEERS.values())]
        ]
        for budget, *fractions in itertools.zip_longest(budgets, *columns):
            cells = " | ".join("" if fraction is None else f"{fraction:.3f}" for fraction in fractions)
            print(f"| {size} | {budget:,} | {cells} |", flush=True)


def solve_cec_with_dmeta(source: pygmo.problem, target: float, seed: int) -> bool:
    equalities, inequalities = source.get_nec(), source.get_nic()
    order = [0, *range(1 + equalities, 1 + equalities + inequalities), *range(1, 1 + equalities)]
    problem = dmeta.Problem(
        lambda x: np.array([source.fitness(row) for row in x])[:, order],
        dmeta.Real(*source.get_bounds()),
        inequalities=inequalities,
        equalities=equalities,
        batch=True,
    )
    result = dmeta.minimize(problem, seed=seed, target=target, max_evaluations=CEC_BUDGET, progress=False)
    return result.attrs["stop_reason"] == "target"


def solve_cec_with_slsqp(source: pygmo.problem, target: float, seed: int) -> bool:
    generator, equalities, cache = np.random.default_rng(seed), source.get_nec(), {}

    def evaluate(x: np.ndarray) -> np.ndarray:
        """Return the objective, then each constraint's margin. A point counts once for all of them."""
        if (key := x.tobytes()) not in cache:
            f, h, g = np.split(source.fitness(x), [1, 1 + equalities])
            cache[key] = np.concatenate([f, CEC_TOLERANCE - h, CEC_TOLERANCE + h, -g])
            if (is_solved := f[0] <= target and cache[key][1:].min() >= 0) or len(cache) == CEC_BUDGET:
                raise SearchFinished(is_solved)
        return cache[key]

    bounds, constraint = optimize.Bounds(*source.get_bounds()), {"type": "ineq"}
    constraint["fun"] = lambda x: evaluate(x)[1:] - 1e-10
    try:
        while True:
            start = generator.uniform(bounds.lb, bounds.ub)
            options = {"method": "SLSQP", "bounds": bounds, "constraints": constraint, "tol": 1e-10}
            optimize.minimize(lambda x: evaluate(x)[0], start, **options)
    except SearchFinished as finished:
        return bool(finished.args[0])


def print_cec_table(seeds: range, problem_ids: range, has_peer: bool) -> None:
    print("| CEC 2006 | Runs solved | Problems with an unsolved run |\n|---|---|---|")
    solvers = {"dmeta": solve_cec_with_dmeta} | (
        {"multistart SLSQP": solve_cec_with_slsqp} if has_peer else {}
    )
    for name, solve in solvers.items():
        counts = {}
        for problem_id in problem_ids:
            source = pygmo.problem(pygmo.cec2006(problem_id))
            target = source.fitness(pygmo.cec2006(problem_id).best_known())[0] + CEC_TOLERANCE
            counts[f"g{problem_id:02}"] = sum(solve(source, target, seed) for seed in seeds)
        unsolved = ", ".join(f"{key} ({count})" for key, count in counts.items() if count < len(seeds))
        print(f"| {name} | {sum(counts.values())} of {len(seeds) * len(counts)} | {unsolved} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--suite", choices=("bbob", "cec"), help="default: both")
    parser.add_argument(
        "--quick", action="store_true", help="one seed, small budgets, few constrained problems"
    )
    parser.add_argument(
        "--peer-budget", type=int, default=10_000, help="BBOB evaluations per variable; 0 skips all peers"
    )
    options = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    seed_count = 1 if options.quick else 3
    if options.suite != "cec":
        print_bbob_table(100 if options.quick else 10_000, options.peer_budget, seed_count)
        print()
    if options.suite != "bbob":
        problem_ids = range(4, 10) if options.quick else range(1, 25)
        print_cec_table(range(1, 1 + seed_count), problem_ids, options.peer_budget > 0)


if __name__ == "__main__":
    main()
