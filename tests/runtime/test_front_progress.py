"""The stall rule with several objectives."""

import itertools

import numpy as np
import pytest

import dmeta

SQUARE = dmeta.Real([0, 0], [1, 1])


def run_until_stall(function, objectives=2):
    problem = dmeta.Problem(function, SQUARE, objectives)
    problem.patience = 300
    result = dmeta.minimize(problem, dmeta.NSGA2(population=20), seed=1)
    assert result.attrs["stop_reason"] == "stalled"
    return result["evaluations"].item()


@pytest.mark.parametrize("scales", [(1, 1), (1e-9, 1e9), (1e6, 1)])
@pytest.mark.parametrize("last_improvement", [0, 3000])
def test_run_continues_while_only_the_middle_of_the_front_advances(scales, last_improvement):
    calls = itertools.count()

    def evaluate(x):
        call = next(calls)
        middle = 0.9 - 0.8 * min(call, last_improvement) / 3000
        return np.multiply(scales, [(0, 1), (1, 0), (middle, middle)][call % 3])

    assert run_until_stall(evaluate) == pytest.approx(max(2 * last_improvement, 300), rel=0.05)


def test_front_that_shrinks_to_a_point_stalls():
    calls = itertools.count(1)
    assert run_until_stall(lambda x: np.array([1 + x[0], 2 - x[0]]) / next(calls) ** 2) < 10_000


@pytest.mark.parametrize("objectives", [2, 3, 8])
def test_random_points_of_a_fixed_front_stall(objectives):
    random = np.random.default_rng(0)
    assert run_until_stall(lambda x: random.dirichlet(np.ones(objectives)), objectives) < 50_000
