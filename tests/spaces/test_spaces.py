import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dmeta


def test_a_single_bound_applies_to_all_variables():
    space = dmeta.Real(0, [1, 2], log=False)
    assert (space.names, space.lower.tolist(), space.upper.tolist()) == (("x0", "x1"), [0, 0], [1, 2])
    assert len(dmeta.Real(0, 1, names=["a", "b", "c"])) == 3


@given(
    st.lists(
        st.tuples(st.integers(1, 10**6), st.integers(0, 10**6), st.booleans(), st.booleans()), min_size=1
    )
)
def test_the_search_box_decodes_to_exactly_the_bounds(variables):
    lower, width, log, integer = map(np.array, zip(*variables))
    space = dmeta.Real(lower, lower + width, log=log, integer=integer)
    corners = space.decode(np.array([space.search_lower, space.search_upper]))
    assert ((space.lower <= corners) & (corners <= space.upper)).all()
    np.testing.assert_allclose(corners, [lower, lower + width], rtol=1e-14)
    inside = [lower + width // 3]
    np.testing.assert_allclose(space.decode(space.encode(inside)), inside, rtol=1e-14)


@pytest.mark.parametrize(
    "x",
    [{"b": 2, "a": 1}, {"b": [2], "a": [1]}, pd.Series({"b": 2, "a": 1}), pd.DataFrame({"b": [2], "a": [1]})],
)
def test_named_values_may_be_in_any_order(x):
    assert dmeta.Real(0, 3, names=["a", "b"]).encode(x).tolist() == [[1, 2]]


def test_the_initial_population_is_uniform_on_each_variables_scale():
    space = dmeta.Real(
        [1, 1e-6, -np.inf],
        [4, 1, np.inf],
        start=([1, 1e-6, 2], [4, 1, 3]),
        log=[False, True, False],
        integer=[True, False, False],
    )
    count, rate, free = dmeta.AskTell(space, dmeta.DifferentialEvolution(population=4000), seed=1).ask().T
    assert stats.chisquare([(count == value).sum() for value in (1, 2, 3, 4)], [1000] * 4).pvalue > 1e-3
    assert stats.kstest(np.log10(rate), "uniform", (-6, 6)).pvalue > 1e-3
    assert stats.kstest(free, "uniform", (2, 1)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: dmeta.Binary(0), "number of variables"),
        (lambda: dmeta.Binary(2, ["a"]), "2 variables but 1 names"),
        (lambda: dmeta.Real([], []), "an entry per variable"),
        (lambda: dmeta.Real([0, 0], [1, 1, 1]), "one entry per variable"),
        (lambda: dmeta.Real([(0, 1), (0, 1)], 1), "flat list"),
        (lambda: dmeta.Real(0, 1, names="rate"), r"\['rate'\]"),
        (lambda: dmeta.Real(0, 1, names=["a", "a"]), "'a' is named twice"),
        (lambda: dmeta.Real([0, 2], [1, 1]), "'x1' needs lower <= upper"),
        (lambda: dmeta.Real(np.nan, 1), "lower <= upper"),
        (lambda: dmeta.Real(0, np.inf), "finite start"),
        (lambda: dmeta.Real(-1.7e308, 1.7e308), "finite start"),
        (lambda: dmeta.Real(0, 1, start=(0, 2)), "start box outside"),
        (lambda: dmeta.Real(0, 1, start=(0, 0.5, 1)), r"start=\(low, high\)"),
        (lambda: dmeta.Real(0, 1, log=True), "must be positive"),
        (lambda: dmeta.Real(1, [2, 2], names=["a", "b"], integer=[0, 2]), "True or False"),
        (lambda: dmeta.Integer(0, 1.5), "must be integers"),
        (lambda: dmeta.Integer(0, 2**60), "must be integers"),
        (lambda: dmeta.Integer(0, 3).encode([1.5]), "not an integer"),
        (lambda: dmeta.Binary(2).encode([0, 2]), "only 0 and 1"),
        (lambda: dmeta.Real(0, 1).encode([np.nan]), "outside"),
    ],
)
def test_invalid_arguments_are_reported(factory, message):
    with pytest.raises(dmeta.InputError, match=message):
        factory()
