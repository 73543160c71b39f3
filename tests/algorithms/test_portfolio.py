"""The default for real variables, on the problems that each of its members is for."""

import collections

import numpy as np
import pytest
from helpers import assert_same_search

import dmeta
from dmeta.runtime import loop_runner
from dmeta.runtime.config import build_run_config
from dmeta.runtime.island import Island


def run_default(function, space, budget, problem_options=(), **options):
    problem = dmeta.Problem(function, space, batch=True, **dict(problem_options))
    return dmeta.minimize(problem, max_evaluations=budget, seed=1, **options)


def make_box(n):
    return dmeta.Real([-5] * n, 5)


def sphere(x):
    return ((x - 1) ** 2).sum(axis=1)


def rastrigin(x):
    return sphere(x) + 20 * (np.sin(np.pi * x) ** 2).sum(axis=1)


def rosenbrock(x):
    return (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(axis=1)


def get_share(result, member):
    return result["member_evaluations"].sel(member=member).item() / result["member_evaluations"].sum().item()


def test_hundred_evaluations_in_thirty_variables_solve_a_sphere():
    result = run_default(sphere, make_box(30), 100)
    assert result.attrs["algorithm"] == "Portfolio"
    assert result["f"].item() < 1e-6


def test_initial_solution_near_the_optimum_is_improved_at_once():
    assert (
        run_default(sphere, make_box(20), 50, initial=np.full(20, 1 + 0.01 / np.sqrt(20)))["f"].item() < 5e-11
    )


def test_as_many_initial_solutions_as_a_population_are_evaluated_and_the_best_is_refined():
    initial = np.random.default_rng(1).uniform(-5, 5, (40, 10))
    initial[-1] = 1.01
    assert run_default(rastrigin, make_box(10), 120, initial=initial)["f"].item() < 1e-8


def test_curved_valley_takes_a_hundred_evaluations_per_variable():
    assert run_default(rosenbrock, dmeta.Real([-0.5] * 10, 3), 1000)["f"].item() < 1e-8


def test_descent_follows_active_bounds_exactly():
    result = run_default(rosenbrock, dmeta.Real([-2, -2], [0.5, 2]), 200)
    np.testing.assert_allclose(result["x"][0], [0.5, 0.25], atol=1e-6)
    assert result["x"][0, 0] == 0.5


def test_descent_enlarges_its_differences_for_a_single_precision_objective():
    assert run_default(lambda x: sphere(x.astype(np.float32)), make_box(10), 250)["f"].item() < 1e-4


def test_optimum_far_outside_the_start_box_is_found():
    space = dmeta.Real(-np.inf, np.inf, start=([0] * 4, 1))
    assert run_default(lambda x: sphere(x - 1e3), space, 200)["f"].item() < 1e-6


@pytest.mark.parametrize("algorithm", [dmeta.Portfolio(), dmeta.CMAES()])
def test_unbounded_objective_receives_only_finite_values(algorithm):
    def evaluate(x):
        assert np.isfinite(x).all()
        return x[:, 0]

    space = dmeta.Real(-np.inf, np.inf, start=([0, 0], 1))
    assert run_default(evaluate, space, 10_000, algorithm=algorithm)["f"].item() < -1e9


def test_effort_moves_to_the_member_that_gains():
    separable = run_default(rastrigin, make_box(20), 40_000, target=1e-6)
    assert separable.attrs["stop_reason"] == "target"
    rugged = run_default(lambda x: np.abs(np.cumsum(x - 1, axis=1)).max(axis=1).round(6), make_box(10), 6000)
    assert rugged["f"].item() < 1e-3
    assert get_share(rugged, "cmaes") > 0.5
    assert get_share(separable, "coordinate") > 3 * get_share(rugged, "coordinate")


def test_noisy_objective_gets_no_finite_differences():
    def evaluate(x, generator):
        return sphere(x) + generator.normal(0, 0.1, len(x))

    result = run_default(evaluate, make_box(5), 3000, {"noisy": True})
    assert get_share(result, "local") < 0.01
    assert sphere(result["x"].values) < 0.2


def test_last_part_of_a_long_budget_is_searched_around_the_best_solution():
    search = dmeta.AskTell(make_box(4), seed=1, max_evaluations=30_000)
    is_local = []
    while len(x := search.ask()):
        if search._island.state.scalars["member"] == 1 and search._island.counters["evaluations"] > 24_100:
            is_local.append(search._island.state.cmaes.scalars["is_local"].item())
        search.tell(np.sin(1e6 * x).sum(axis=1))
    assert np.mean(is_local) > 0.9


def test_only_a_stalled_island_adopts_the_settings_of_a_better_one():
    config = build_run_config(dmeta.Problem(sphere, make_box(2), batch=True), islands=3, seed=1)
    stalled, fresh, sender = (Island(config, index) for index in range(3))
    for island, count, offset in ((stalled, 3000, 1.0), (fresh, 20, 1.0), (sender, 100, 0.0)):
        island.prepare(1)
        island.budget = count
        while island.is_runnable:
            island.runner.run_slice(0.0)
        island.state.cmaes.best.f[:] += offset
    migrant = sender.take_emigrants()
    for island in (stalled, fresh):
        island.absorb(migrant, 0.0)
    assert stalled.state.members["share"].tolist() == sender.state.members["share"].tolist()
    assert fresh.state.members["share"].tolist() != sender.state.members["share"].tolist()
    assert [island.algorithm.report(island.state)["adoptions"] for island in (stalled, fresh)] == [1, 0]
    assert fresh.state.cmaes.best.f.item() == sender.run_state.best.f.item()


@pytest.mark.parametrize("pending_count", [1, 16])
def test_descent_survives_results_in_random_order(pending_count):
    search, generator = dmeta.AskTell(dmeta.Real([-0.5] * 6, 3), seed=1), np.random.default_rng(1)
    pending = list(search.ask(pending_count))
    for _ in range(600 if pending_count == 1 else 1500):
        x = pending.pop(generator.integers(len(pending)))[np.newaxis]
        search.tell(rosenbrock(x), x)
        pending.append(search.ask(1)[0])
    assert search.result()["f"].item() < 1e-8


def test_constrained_problem_is_solved_in_few_evaluations():
    def evaluate(x):  # Hock and Schittkowski's problem 71
        f = x[:, 0] * x[:, 3] * x[:, :3].sum(axis=1) + x[:, 2]
        return f, 25 - x.prod(axis=1), (x**2).sum(axis=1) - 40

    options = {"inequalities": 1, "equalities": 1, "tolerance": 1e-8}
    result = run_default(evaluate, dmeta.Real([1] * 4, 5), 120, options, initial=[1, 5, 5, 1])
    assert result.attrs["feasible"] == 1
    assert result["f"].item() == pytest.approx(17.0140173, abs=1e-6)


def test_constraints_too_many_for_the_subproblem_are_still_met():
    def evaluate(x):
        return np.column_stack([sphere(x), x[:, :1] + np.linspace(0, 4.9, 501)])

    result = run_default(evaluate, make_box(2), 3000, {"inequalities": 501})
    np.testing.assert_allclose(result["x"][0], [-4.9, 1], atol=0.01)


@pytest.mark.parametrize("max_seconds", [np.inf, 1e-9])
def test_deferring_the_compiled_loop_does_not_change_the_search(max_seconds, monkeypatch):
    expected = run_default(rastrigin, make_box(3), 3000)
    monkeypatch.setattr(loop_runner, "_callback_loop_cache", {})
    monkeypatch.setattr(loop_runner, "_interpreted_seconds", collections.defaultdict(float))
    monkeypatch.setattr(loop_runner, "is_compiled", lambda *arguments: False)
    monkeypatch.setattr(loop_runner, "MIN_SECONDS_BEFORE_COMPILING", max_seconds)
    monkeypatch.setattr(loop_runner, "SLICE_SECONDS", 1e-4)
    assert_same_search(run_default(rastrigin, make_box(3), 3000), expected)
    assert len(loop_runner._callback_loop_cache) == (max_seconds < np.inf)
