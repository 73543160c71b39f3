import moocore
import numpy as np
import pytest

from dmeta import InputError, indicators
from dmeta_functions import DTLZ, ZDT

# Scored by pymoo 0.6.2, at x = linspace(0.15, 0.85).
EXPECTED = [
    (ZDT(1), [0.15, 4.69140038]),
    (ZDT(2), [0.15, 5.60460901]),
    (ZDT(3), [0.15, 4.84140038]),
    (ZDT(4), [0.15, 107.767067]),
    (ZDT(6), [0.999522121, 8.59643128]),
    (DTLZ(1), [9.42833333, 25.9279167, 200.352083]),
    (DTLZ(2), [1.26205054, 0.440166192, 0.32089091]),
    (DTLZ(3), [1013.56574, 353.501987, 257.710784]),
    (DTLZ(4), [1.37458678, 2.00359413e-67, 8.77845211e-83]),
    (DTLZ(5), [1.05359498, 0.822469114, 0.32089091]),
    (DTLZ(6), [9.38976655, 3.73795993, 2.42634075]),
    (DTLZ(7), [0.15, 0.183333333, 19.7374372]),
]


@pytest.mark.parametrize(("problem", "expected"), EXPECTED, ids=lambda value: getattr(value, "name", ""))
def test_values_match_pymoo(problem, expected):
    assert problem.evaluate(np.linspace(0.15, 0.85, problem.space.size))[0] == pytest.approx(expected)


def test_zdt5_values_and_front():
    problem = ZDT(5, variables=40)
    assert problem.evaluate([1] * 3 + [0] * 27 + [1] * 5 + [1, 1, 0, 0, 0]).tolist() == [[4, (1 + 4) / 4]]
    optima = np.hstack([np.tri(31, 30, -1), np.ones((31, 10))])
    assert problem.evaluate(optima) == pytest.approx(problem.true_front())


@pytest.mark.parametrize("problem", [problem for problem, _ in EXPECTED], ids=lambda problem: problem.name)
def test_true_front_is_what_optimal_solutions_reach(problem):
    is_zdt = isinstance(problem, ZDT)
    x = np.full((40_000, problem.space.size), 0.0 if is_zdt or problem.number > 5 else 0.5)
    positions = np.random.default_rng(0).random((len(x), problem.objectives - 1))
    x[:, : problem.objectives - 1] = positions ** (0.01 if problem.name == "DTLZ4" else 1)
    reached, front = indicators.reference_front(problem.evaluate(x)), problem.true_front(1000)
    assert front.shape == (1000, problem.objectives)
    assert moocore.is_nondominated(front).all()
    assert indicators.igd(reached, front) < (0.001 if is_zdt else 0.01)
    assert indicators.igd(front, reached) < (0.002 if is_zdt else 0.04)


@pytest.mark.parametrize(
    "call", [lambda: ZDT(7), lambda: ZDT(5, 33), lambda: DTLZ(2, 5, 4), lambda: DTLZ(5, 4).true_front()]
)
def test_invalid_arguments_raise_input_error(call):
    with pytest.raises(InputError):
        call()
