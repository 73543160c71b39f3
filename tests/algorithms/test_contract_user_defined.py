"""User-defined algorithms run on compiled objectives, and their errors are reported clearly."""

import numba
import numpy as np
import pytest
from algorithm_cases import CASES, assert_equal_results
from own_algorithm import Evolution

import dmeta


def test_python_algorithm_gives_equal_results_on_jitted_and_python_objectives():
    def evaluate_linear(x):
        return abs(x[0]) + x[1] - x[2]

    case = CASES["user-defined-real"]
    assert_equal_results(
        *(
            case.minimize(dmeta.Problem(f, case.space), threads=1)
            for f in (evaluate_linear, numba.njit(evaluate_linear))
        )
    )


@pytest.mark.parametrize(
    ("value", "count", "message"),
    [
        (0.5, None, "number of rows"),
        (0.5, 0, "number of rows"),
        (0.5, 13, "batch_size"),
        (7, 1, "outside"),
        (np.nan, 1, "outside"),
    ],
)
def test_invalid_ask_raises_before_any_evaluation(value, count, message):
    class InvalidAsk(Evolution):
        def ask(self, state, x, progress):
            x[:] = value
            return count

    problem = CASES["user-defined-real"].make_problem()
    with pytest.raises(ValueError, match=message):
        dmeta.minimize(problem, InvalidAsk())
    assert not problem.function.x


def test_incomplete_algorithm_raises_input_error():
    class NonArrayState(Evolution):
        def start(self, *arguments):
            return super().start(*arguments)._replace(step=0.3)

    with pytest.raises(dmeta.InputError, match=r"state\.step is a float"):
        dmeta.minimize(CASES["user-defined-real"].make_problem(), NonArrayState())
    with pytest.raises(dmeta.InputError, match="both ask and tell"):
        dmeta.minimize(CASES["user-defined-real"].make_problem(), dmeta.Algorithm())
