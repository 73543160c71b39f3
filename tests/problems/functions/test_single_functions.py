import numpy as np
import pytest
import scipy.optimize
from hypothesis import given
from hypothesis import strategies as st

import dmeta
import dmeta_functions as functions

REFERENCE_FUNCTIONS = {
    "sphere": lambda x: x @ x,
    "rosenbrock": scipy.optimize.rosen,
    "rastrigin": lambda x: 10 * len(x) + np.sum(x**2 - 10 * np.cos(2 * np.pi * x)),
    "ackley": lambda x: (
        20 + np.e - 20 * np.exp(-0.2 * np.sqrt(np.mean(x**2))) - np.exp(np.mean(np.cos(2 * np.pi * x)))
    ),
}


@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
@given(x=st.lists(st.floats(-33, 33), min_size=2, max_size=40))
def test_values_match_the_reference_formulas(name, x):
    value = getattr(functions, name)(len(x)).evaluate(x).item()
    assert value == pytest.approx(REFERENCE_FUNCTIONS[name](np.array(x)), rel=1e-12, abs=1e-11)


@pytest.mark.parametrize("name", REFERENCE_FUNCTIONS)
def test_shifted_optimum_is_within_bounds(name):
    problem, other = (getattr(functions, name)(9, shifted=True, rotated=True, seed=seed) for seed in (1, 2))
    assert problem.evaluate(problem.space.encode(problem.optimum)) == 0
    assert other.evaluate(problem.optimum) > 1
    assert problem.fingerprint() != other.fingerprint()


def test_rotation_keeps_distances_but_mixes_variables():
    x = np.arange(5.0)
    assert functions.sphere(5, rotated=True).evaluate(x) == pytest.approx(30)
    assert functions.rastrigin(5, rotated=True).evaluate(x) > 31


def test_traps_slope_away_from_the_optimum():
    blocks = [[0, 0, 0], [0, 1, 0], [1, 0, 1], [1, 1, 1]]
    assert functions.trap(3, 3).evaluate(blocks).ravel().tolist() == [1, 2, 3, 0]
    assert functions.trap(12, 3).evaluate(np.ravel(blocks)) == 6
    assert functions.one_max(12).evaluate(np.ravel(blocks[:3] * 2)[:12]) == 9
    with pytest.raises(dmeta.InputError, match="multiple of width=4"):
        functions.trap(10)


def test_shifted_trap_equals_the_trap_of_matching_bits():
    unshifted, shifted = functions.trap(12, 3), functions.trap(12, 3, shifted=True, seed=1)
    x = np.random.default_rng(0).integers(0, 2, (50, 12))
    assert not shifted.optimum.all()
    np.testing.assert_array_equal(shifted.evaluate(x), unshifted.evaluate(x == shifted.optimum))
