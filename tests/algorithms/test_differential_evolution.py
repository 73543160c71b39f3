import numpy as np
import pytest

import dmeta
from dmeta import DifferentialEvolution
from dmeta_functions import ackley, rastrigin, rosenbrock

TRANSFORMED = {"shifted": True, "rotated": True}


def run_search(problem, algorithm=None, seed=1, **options):
    return dmeta.minimize(problem, algorithm or DifferentialEvolution(), seed=seed, threads=1, **options)


def make_cube(size):
    return dmeta.Real(np.full(size, -3), 3)


@pytest.mark.parametrize(
    ("problem", "budget"),
    [
        (rosenbrock(10, **TRANSFORMED), 25_000),
        (ackley(20, **TRANSFORMED), 30_000),
        (rastrigin(5, **TRANSFORMED), 80_000),
        (rastrigin(20, shifted=True), 70_000),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_median_run_reaches_the_optimum_within_budget(problem, budget):
    best = [
        run_search(problem, seed=seed, target=1e-8, max_evaluations=budget)["f"].item() for seed in range(9)
    ]
    assert np.median(best) <= 1e-8


def test_restarts_compensate_for_a_small_population():
    problem = rastrigin(4, **TRANSFORMED)
    without_restart, with_restart = (
        run_search(problem, DifferentialEvolution(8, restart=restart), max_evaluations=200_000)
        for restart in (False, True)
    )
    assert without_restart["restarts"] == 0 < with_restart["restarts"]
    assert with_restart["f"] < 1e-8 < without_restart["f"]


def test_relaxation_improves_convergence_on_a_nonlinear_equality():
    problem = dmeta.Problem(lambda x: (x.sum(), x @ x - 5), make_cube(5), equalities=1)
    relaxed, strict = (
        run_search(problem, DifferentialEvolution(relax_equalities=relax), max_evaluations=15_000)
        for relax in (True, False)
    )
    assert (problem.violation([relaxed["x"][0], strict["x"][0]]) == 0).all()
    assert relaxed["f"] < -4.99 < strict["f"]


def test_solves_constrained_problem_g06():
    def evaluate_g06(x):
        a, b = x
        return (
            (a - 10) ** 3 + (b - 20) ** 3,
            100 - (a - 5) ** 2 - (b - 5) ** 2,
            (a - 6) ** 2 + (b - 5) ** 2 - 82.81,
        )

    problem = dmeta.Problem(evaluate_g06, dmeta.Real([13, 0], 100), inequalities=2)
    assert run_search(problem, max_evaluations=8000)["f"].item() == pytest.approx(-6961.81388)


def test_finds_an_optimum_far_outside_the_start_box():
    def evaluate_distant_sphere(x):
        return np.nan if x[0] < 0.9 else ((x - 1e4) ** 2).sum()

    problem = dmeta.Problem(evaluate_distant_sphere, dmeta.Real(np.full(4, -np.inf), np.inf, start=(0, 1)))
    assert run_search(problem, target=1e-6, max_evaluations=20_000)["f"] <= 1e-6


def test_stays_inside_the_bounds_while_reaching_a_corner():
    evaluated = []
    result = run_search(
        dmeta.Problem(lambda x: evaluated.append(x.copy()) or x.sum(), make_cube(4)), max_evaluations=4001
    )
    assert len(evaluated) == 4001
    assert np.abs(evaluated).max() <= 3
    assert result["f"].item() == pytest.approx(-12)


@pytest.mark.parametrize("arrival", [0, 3])
def test_better_migrant_becomes_the_best_elite_member(arrival):
    def evaluate_narrow_basin(x):
        return np.where(abs(x - 2).max(axis=1) < 0.01, -1, (x**2).sum(axis=1))[:, None].copy()

    algorithm, problem = (
        DifferentialEvolution(10, restart=False),
        dmeta.Problem(evaluate_narrow_basin, make_cube(6), batch=True),
    )
    state, x, migrant = algorithm.start(problem, 1, 0, 1), np.zeros((10, 6)), np.full((1, 6), 2.0)
    for batch in range(10):
        algorithm.ask(state, x, np.nan)
        if batch == arrival:
            algorithm.absorb(state, dmeta.Solutions(migrant, evaluate_narrow_basin(migrant), np.zeros(1)))
        algorithm.tell(state, dmeta.Solutions(x, evaluate_narrow_basin(x), np.zeros(10)), np.nan)
    assert state.members.x[state.order[0]].tolist() == migrant[0].tolist()


@pytest.mark.parametrize("setting", [{"population": 3}, {"elite": 1.5}])
def test_invalid_settings_raise_input_error(setting):
    with pytest.raises(dmeta.InputError, match=next(iter(setting))):
        DifferentialEvolution(**setting)
