"""Every algorithm with a `local_search` setting counts its evaluations and can disable it."""

import dataclasses

import numpy as np
from algorithm_cases import (
    RecordingObjective,
    assert_equal_results,
    assert_valid_result,
    parametrize_cases,
)

import dmeta


class CoordinateSearchProblem(dmeta.Problem):
    """Its local search sets one variable per call to its optimal value."""

    def improve_memory(self):
        return (np.zeros(1, int),)

    def improve(self, data, memory, x, f, rng, fresh, allowance):
        (cursor,) = memory
        cursor[0] *= not fresh
        trial = x.copy()
        if isinstance(self.space, dmeta.Permutation):
            trial[x == self.optimum[cursor[0]]] = x[cursor[0]]
        trial[cursor[0]] = self.optimum[cursor[0]]
        cursor[0] += 1
        if (value := self.function(trial.astype(float))[0]) < f[0]:
            x[:], f[0] = trial, value
        return 1, cursor[0] == len(x)


def count_first_batch(case):
    problem = CoordinateSearchProblem(case.evaluate_sphere, case.space)
    algorithm = case.algorithm.specialise(problem)
    x = np.zeros((algorithm.batch_size(problem), case.space.size), case.space.dtype)
    return algorithm.ask(algorithm.start(problem, 1, 0, 1), x, 0.0)


@parametrize_cases(lambda case: hasattr(case.algorithm, "local_search"))
def test_local_search_counts_against_the_budget_and_can_be_disabled(case):
    def run_search(budget, algorithm=case.algorithm):
        problem = CoordinateSearchProblem(RecordingObjective(case.evaluate_sphere), case.space, cache=False)
        problem.optimum = case.optimum
        result = dmeta.minimize(problem, algorithm, max_evaluations=budget, seed=1)
        assert len(problem.function.x) == result["evaluations"].sum() == budget
        assert_valid_result(result, case.evaluate_sphere)
        return result

    first_batch = count_first_batch(case)
    assert run_search(first_batch + 2)["iterations"] == 0  # the budget ends during local search
    assert run_search(first_batch + case.space.size)["f"][0, 0] == 0
    assert_equal_results(
        run_search(300, dataclasses.replace(case.algorithm, local_search=False)),
        case.minimize(max_evaluations=300),
    )
