"""Every algorithm ranks feasible solutions first and failed evaluations last."""

import logging

import numpy as np
import pytest
from algorithm_cases import all_cases, assert_valid_result


@all_cases
def test_feasible_ranks_before_better_but_infeasible(case):
    problem = case.make_problem(lambda x: (*case.evaluate_sphere(x), 0.5 - x[0]), inequalities=1)
    result = case.minimize(problem)
    assert result.attrs["feasible"] == 1
    assert (result["x"][:, 0] >= 0.5).all()
    assert result["f"][0, 0] < case.max_constrained_f


@all_cases
def test_meets_an_equality_within_its_tolerance(case):
    total = case.feasible_sum
    problem = case.make_problem(
        lambda x: (*case.evaluate_sphere(x), x.sum() - total), equalities=1, tolerance=0.01
    )
    result = case.minimize(problem, max_evaluations=4000)
    assert result.attrs["feasible"] == 1
    assert abs(result["x"].values.sum(axis=1) - total).max() <= 0.01 + 1e-12


@all_cases
def test_infeasible_problem_returns_the_minimum_violation(case, caplog):
    bound = case.other_solution[0] + 1.0
    problem = case.make_problem(lambda x: (*case.evaluate_sphere(x), bound - x[0]), inequalities=1)
    with caplog.at_level(logging.WARNING, "dmeta"):
        result = case.minimize(problem)
    assert result.attrs["feasible"] == 0
    assert result["violation"][0] == min(values[-1] for values in problem.function.values) < 1.05
    assert "No feasible solution" in caplog.text


@all_cases
@pytest.mark.parametrize("non_finite", [np.nan, np.inf, -np.inf])
def test_non_finite_values_rank_last_and_are_counted(case, non_finite):
    problem = case.make_problem(lambda x: non_finite if x[0] > 0.3 else case.evaluate_sphere(x))
    result = case.minimize(problem)
    assert result["failures"].sum() == sum(x[0] > 0.3 for x in problem.function.x) > 0
    assert np.isfinite(problem.function.x).all()
    assert result["f"][0, 0] < 0.05
    assert_valid_result(result, case.evaluate_sphere)


@all_cases
def test_result_is_empty_if_all_evaluations_fail(case, caplog):
    result = case.minimize(case.make_problem(lambda x: np.nan), max_evaluations=700, islands=2)
    assert result.sizes["solution"] == 0
    assert result["failures"].sum() == 700
    assert "No solution was found" in caplog.text
