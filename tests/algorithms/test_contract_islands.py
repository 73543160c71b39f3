"""Every algorithm exchanges migrants, also with other algorithms."""

import numpy as np
import pytest
from algorithm_cases import CASES, all_cases, assert_valid_result

import dmeta


@all_cases
def test_islands_differ_and_exchange_migrants_only_if_connected(case):
    connected, isolated = (
        case.minimize(islands=3, max_evaluations=4500, topology=topology) for topology in ("all", "none")
    )
    assert isolated["received"].sum() == 0
    assert len(np.unique(np.nan_to_num(isolated["history_f"]), axis=0)) == 3
    if not case.algorithm.pools(case.make_problem()):  # pooling replaces migration; see test_annealing.py
        assert connected["received"].sum() > 0
    assert_valid_result(connected, case.evaluate_sphere)


@pytest.mark.parametrize(
    "names",
    [
        ("ant-colony-binary", "genetic-binary", "annealing-binary"),
        ("differential-evolution-real", "user-defined-real", "annealing-real"),
        ("nsga2-real", "nsga2a-real", "nsga3-real", "moead-real", "abyss-real"),
    ],
)
@pytest.mark.parametrize("budget", [9001, None])
def test_different_algorithms_exchange_migrants(names, budget):
    case, algorithms = CASES[names[0]], [CASES[name].algorithm for name in names]
    problem = case.make_problem()
    problem.patience = 2000
    result = dmeta.minimize(problem, algorithms, islands=2 * len(names), max_evaluations=budget, seed=1)
    assert result["evaluations"].sum() == len(problem.function.x)
    assert result.attrs["stop_reason"] == ("max_evaluations" if budget else "stalled")
    if budget:
        assert len(problem.function.x) == budget
    assert (result["received"] > 0).all()
    assert result["f"][0, 0] < 0.02
    assert_valid_result(result, case.evaluate_sphere)
