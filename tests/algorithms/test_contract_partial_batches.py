"""Every algorithm takes its evaluations in parts and in any order."""

import pickle

import numpy as np
import pytest
from algorithm_cases import all_cases, assert_equal_results, assert_valid_result, parametrize_cases

import dmeta


def start_search(case, **options):
    return dmeta.AskTell(case.space, case.algorithm, objectives=case.objectives, seed=3, **options)


@all_cases
def test_the_order_of_a_batch_does_not_change_the_search(case):
    search, generator = start_search(case, max_evaluations=70), np.random.default_rng(0)
    while len(x := search.ask()):
        part = generator.permutation(x)[: len(x) // 2 + 1]
        search.tell([case.evaluate_sphere(row) for row in part], part)
    assert_equal_results(search.result(), case.minimize(seed=3, max_evaluations=70))


@parametrize_cases(lambda case: case.algorithm.specialise(case.make_problem()).supports_steady_state)
def test_a_steady_state_search_always_has_a_solution_and_converges(case):
    search, generator = start_search(case, max_evaluations=1500), np.random.default_rng(0)
    pending = list(search.ask(20))
    for count in range(1, 1501):
        assert len(pending) == min(20, 1501 - count)
        x = pending.pop(generator.integers(len(pending)))
        search.tell(case.evaluate_sphere(x), x)
        pending += list(search.ask(1))
        if count == 30:
            search = pickle.loads(pickle.dumps(search))
    result = search.result()
    assert (result.stop_reason, result.evaluations.item()) == ("max_evaluations", 1500)
    assert_valid_result(result, case.evaluate_sphere)
    assert result.f[:, 0].min() <= case.target


@parametrize_cases(lambda case: case.algorithm.specialise(case.make_problem()).supports_steady_state)
def test_a_search_can_alternate_between_batches_and_steady_state(case):
    search, initial = start_search(case, max_evaluations=600, initial=[case.optimum]), None
    for count in [3, None, None, 7, 50, None] * 600:
        if not len(x := search.ask(count)):
            break
        initial = x[0] if initial is None else initial
        search.tell([case.evaluate_sphere(row) for row in x])
    np.testing.assert_array_equal(initial, case.optimum)
    assert search.result().stop_reason == "max_evaluations"
    assert_valid_result(search.result(), case.evaluate_sphere)


def test_a_result_includes_rows_told_before_the_first():
    search = dmeta.AskTell(dmeta.Real([0], [1]), dmeta.DifferentialEvolution(), seed=1)
    x = search.ask()
    search.tell([-5.0, np.nan], x[[4, 2]] * (1 + 1e-15))
    search = pickle.loads(pickle.dumps(search))
    result = search.result()
    assert (result.f.item(), result.x.item()) == (-5.0, x[4, 0])
    assert (result.evaluations.item(), result.failures.item()) == (2, 1)
    for rejected in ([x[0], x[4]], [x[0], x[0]], [x[0], x[1].round(3)]):
        with pytest.raises(dmeta.InputError, match=r"Solution 1 of x.*Nothing was recorded"):
            search.tell([1.0, 1.0], rejected)
    np.testing.assert_array_equal(search.ask(), np.delete(x, [2, 4], axis=0))
