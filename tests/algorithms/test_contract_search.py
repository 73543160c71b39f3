"""Every algorithm finds optima, respects the budget and the space, and is reproducible."""

import numpy as np
import pytest
from algorithm_cases import (
    CASES,
    all_cases,
    assert_equal_results,
    assert_valid_result,
    real_cases,
    single_objective_cases,
)

import dmeta
from dmeta.algorithms import ALGORITHM_NAMES


def test_cases_cover_every_algorithm():
    assert {type(case.algorithm).__name__ for case in CASES.values()} == {
        *ALGORITHM_NAMES.values(),
        "Evolution",
    }


@all_cases
def test_finds_the_minimum_of_a_sphere(case):
    result = case.minimize()
    assert result["f"][0, 0] < 0.02
    assert_valid_result(result, case.evaluate_sphere)


@all_cases
@pytest.mark.parametrize(("budget", "islands"), [(1, 1), (7, 1), (333, 1), (2, 3), (1001, 3)])
def test_objective_call_count_equals_the_budget(case, budget, islands):
    problem = case.make_problem()
    result = case.minimize(problem, max_evaluations=budget, islands=islands)
    assert len(problem.function.x) == result["evaluations"].sum() == budget
    assert result.attrs["stop_reason"] == "max_evaluations"
    assert_valid_result(result, case.evaluate_sphere)
    if case.objectives == 1:
        assert result["f"][0, 0] == min(problem.function.values)[0]


@single_objective_cases
def test_stops_at_the_first_feasible_point_that_meets_the_target(case):
    problem = case.make_problem(lambda x: (*case.evaluate_sphere(x), 0.1 - x[0]), inequalities=1)
    result = case.minimize(problem, target=case.target)
    meets_target = [f <= case.target and g <= 0 for f, g in problem.function.values]
    assert meets_target.index(True) + 1 == len(meets_target) == result["evaluations"].sum()
    assert result.attrs["stop_reason"] == "target"


@real_cases
def test_stays_in_bounds_when_the_optimum_is_on_a_bound(case):
    space = dmeta.Real([-1, 2, 5], [1, 2, 1e3])
    problem = case.make_problem(lambda x: (x[0] - x[2] / 1e3, -x[0] - x[2] / 1e3)[: case.objectives], space)
    result = case.minimize(problem)
    assert ((space.lower <= problem.function.x) & (problem.function.x <= space.upper)).all()
    assert result["f"][0, 0] < -1.9


@real_cases
def test_searches_integer_and_log_variables(case):
    space = dmeta.Real([1e-9, -3, 1], [1e3, 3, 1000], log=[True, False, True], integer=[False, True, True])

    def function(x):
        distance = (np.log10(x[0]) + 6) ** 2 + (x[1] - 3) ** 2 + np.log10(x[2] / 2) ** 2
        return (distance, distance + 4 * x[1])[: case.objectives]

    problem = case.make_problem(function, space)
    result = case.minimize(problem, max_evaluations=4000)
    x = np.array(problem.function.x)
    assert ((space.lower <= x) & (x <= space.upper)).all()
    assert (x[:, 1:] % 1 == 0).all()
    assert result["f"][0, 0] < 0.5
    assert_valid_result(result, function)


@real_cases
def test_points_that_round_equally_are_one_solution(case):
    def function(x):
        return (int(x @ x), int((x - 2) @ (x - 2)))[: case.objectives]

    result = case.minimize(case.make_problem(function, dmeta.Integer([-3, -3], [3, 3])), islands=2)
    assert result["x"].dtype == np.int64
    assert result["x"][0].values.tolist() == [0, 0]
    assert_valid_result(result, function)


@all_cases
def test_seed_determines_the_search_and_is_recorded(case):
    unseeded, same, other = (case.make_problem() for _ in range(3))
    first = case.minimize(unseeded, seed=None, max_evaluations=300)
    assert_equal_results(first, case.minimize(same, seed=first.attrs["seed"], max_evaluations=300))
    case.minimize(other, seed=first.attrs["seed"] + 1, max_evaluations=300)
    assert np.array_equal(unseeded.function.x, same.function.x)
    assert not np.array_equal(unseeded.function.x, other.function.x)


@all_cases
@pytest.mark.parametrize("value", [0.0, -3.0])
def test_constant_objective_terminates_and_keeps_diversity(case, value):
    problem = case.make_problem(lambda x: (value,) * case.objectives)
    problem.patience = 1500
    result = case.minimize(problem, max_evaluations=None)
    assert result.attrs["stop_reason"] in ("stalled", "converged")
    assert np.unique(result["f"]).tolist() == [value]
    assert np.isfinite(problem.function.x).all()
    assert len(np.unique(problem.function.x, axis=0)) > 50


@single_objective_cases
def test_first_solution_wins_a_tie(case):
    problem = case.make_problem(lambda x: (float(x[1] < 0.5),))
    result = case.minimize(problem, max_evaluations=500)
    first = problem.function.values.index((0.0,))
    np.testing.assert_array_equal(result["x"][0], problem.function.x[first])


@all_cases
@pytest.mark.parametrize("shift", [-0.5, -1000.0])
def test_objectives_may_cross_zero_or_be_negative(case, shift):
    result = case.minimize(case.make_problem(lambda x: tuple(f + shift for f in case.evaluate_sphere(x))))
    assert result["f"][0, 0] < shift + 0.05


@all_cases
def test_unsupported_objective_count_raises_input_error(case):
    with pytest.raises(dmeta.InputError, match=r"requires objectives( >= 2|=1), got objectives="):
        case.minimize(dmeta.Problem(case.evaluate_sphere, case.space, 3 - case.objectives))
