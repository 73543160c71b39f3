"""Every algorithm can start from given solutions, resume, and run through `AskTell`."""

import pickle

import numpy as np
import pytest
from algorithm_cases import all_cases, assert_equal_results, parametrize_cases

import dmeta


@all_cases
def test_initial_solutions_are_evaluated_first_and_kept(case):
    initial = np.array([case.other_solution, case.optimum])
    problem = case.make_problem(
        lambda x: (-1.0,) * case.objectives if (x == initial[0]).all() else case.evaluate_sphere(x)
    )
    result = case.minimize(problem, initial=initial, max_evaluations=400)
    np.testing.assert_array_equal(problem.function.x[:2], initial)
    np.testing.assert_array_equal(result["x"][0], initial[0])


@all_cases
def test_earlier_result_is_accepted_as_initial(case):
    earlier = case.minimize(islands=2)
    shuffled = earlier.isel(variable=slice(None, None, -1))
    result = case.minimize(initial=shuffled, max_evaluations=1, seed=2)
    np.testing.assert_array_equal(result["x"][0], earlier["x"][0])


@parametrize_cases(lambda case: not case.algorithm.plans_by_budget())
@pytest.mark.parametrize("islands", [1, 3])
def test_resuming_with_a_larger_budget_equals_an_uninterrupted_run(case, islands, tmp_path):
    for budget in (5, 611, 1700):
        resumed = case.minimize(islands=islands, max_evaluations=budget, checkpoint=tmp_path / "run")
    assert_equal_results(resumed, case.minimize(islands=islands, max_evaluations=1700))


@all_cases
def test_resuming_after_an_exception_equals_an_uninterrupted_run(case, tmp_path):
    def fail_once(x):
        if len(problem.function.x) == 777:
            raise OSError("the disk is full")
        return case.evaluate_sphere(x)

    problem = case.make_problem(fail_once)
    with pytest.raises(dmeta.ObjectiveError):
        case.minimize(problem, islands=2, checkpoint=tmp_path / "run")
    assert_equal_results(
        case.minimize(problem, islands=2, checkpoint=tmp_path / "run"), case.minimize(islands=2)
    )


@all_cases
def test_ask_tell_matches_minimize(case):
    options = {"seed": 3, "max_evaluations": 555, "initial": [case.other_solution]}
    search = dmeta.AskTell(case.space, case.algorithm, objectives=case.objectives, **options)
    requested = []
    while len(x := search.ask()):
        np.testing.assert_array_equal(search.ask(), x)
        requested.extend(x)
        if len(requested) < 60:
            search.result()
            search = pickle.loads(pickle.dumps(search))
        search.tell([case.evaluate_sphere(row) for row in x])
    problem = case.make_problem()
    assert_equal_results(search.result(), case.minimize(problem, **options))
    np.testing.assert_array_equal(requested, problem.function.x)
