import itertools
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta import stats

# From R's friedman.test and PMCMRplus 1.9.12 (frdAllPairsExactTest).
CASES = json.loads(Path(__file__).with_name("friedman.json").read_text())


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_friedman_matches_r(case):
    test = stats.friedman(xr.DataArray(case["table"], dims=("run", "algorithm")))
    assert test.rank_sum.values.tolist() == case["rank_sums"]
    np.testing.assert_allclose(test.statistic, case["friedman_statistic"], rtol=1e-12)
    np.testing.assert_allclose(test.p, case["friedman_p"], rtol=1e-9)
    i, j = case["pairs"]["i"], case["pairs"]["j"]
    for name, expected in (("pairwise_p", "p"), ("pairwise_p_holm", "p_holm")):
        assert test[name].dims == ("algorithm", "other")
        np.testing.assert_allclose(test[name].values[i, j], case["pairs"][expected], rtol=1e-10)
        np.testing.assert_array_equal(test[name], test[name].values.T)


@given(st.lists(st.permutations(range(3)), min_size=1, max_size=4))
def test_pairwise_p_is_the_fraction_of_all_rankings(table):
    observed = abs(sum(row[0] - row[1] for row in table))
    rankings = itertools.product(itertools.permutations(range(3)), repeat=len(table))
    fraction = np.mean([abs(sum(row[0] - row[1] for row in rows)) >= observed for rows in rankings])
    assert stats.friedman(table).pairwise_p[0, 1] == pytest.approx(fraction)


def test_two_columns_are_a_sign_test():
    table = pd.DataFrame({"a": [0] * 9 + [2], "b": [1] * 10})
    test = stats.friedman(table)
    assert test.pairwise_p.sel(algorithm="a", other="b") == pytest.approx(scipy.stats.binomtest(9, 10).pvalue)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, 1.5, np.inf])
def test_all_tied_runs_have_no_significant_difference(value):
    table = np.full((5, 3), value)
    test = stats.friedman(table)
    assert (test.p, test.mean_rank.values.tolist()) == (1, [2, 2, 2])
    assert (test.pairwise_p_holm == 1).all()
    assert not stats.wins(table).any()
    test = stats.mann_whitney([value] * 3, [value] * 4)
    assert (test.u, test.p, test.a_smaller) == (6, 1, 0.5)


def test_runs_with_a_missing_value_are_excluded():
    table = np.array(CASES[0]["table"] + [[1, np.nan, 0]])
    assert stats.friedman(table).p == pytest.approx(CASES[0]["friedman_p"])
    assert stats.friedman(table).runs == 4


def test_wins_follow_each_indicators_direction():
    values = np.broadcast_to(np.arange(3.0), (2, 50, 3))
    labels = {"indicator": ["igd", "hypervolume"], "algorithm": list("abc")}
    table = xr.DataArray(values, dims=("indicator", "run", "algorithm"), coords=labels)
    wins = stats.wins(table, larger_is_better=table.indicator == "hypervolume")
    assert wins.transpose("indicator", ...).values.tolist() == [[2, 1, 0], [0, 1, 2]]


def test_holm_adjustment_reduces_wins():
    table = np.tile(np.arange(5), (50, 1))[:25]  # neighbours differ by 25 in rank sum: p = 0.028
    assert stats.wins(table, holm=False).values.tolist() == [4, 3, 2, 1, 0]
    assert stats.wins(table).values.tolist() == [3, 2, 1, 0, 0]


def test_a_pair_wins_nothing_unless_friedman_agrees():
    table = [[0, 1, 2, 3, 4, 5], [0, 4, 3, 2, 1, 5]]
    test = stats.friedman(table)
    assert test.pairwise_p[0, 5] < 0.05 < test.p
    assert not stats.wins(table, holm=False).any()


def test_mann_whitney_broadcasts_and_takes_unequal_samples():
    a = xr.DataArray([[1, 2, 3], [7, 8, np.nan]], dims=("islands", "run"), coords={"run": range(3)})
    b = xr.DataArray([4, 5, 6, 6.5], coords={"run": range(4)})
    test = stats.mann_whitney(a, b)
    np.testing.assert_allclose(test.p, [2 / 35, 2 / 15])  # the two extreme orders of C(7, 3) and C(6, 2)
    assert test.a_smaller.values.tolist() == [1, 0]


def test_a_run_with_nothing_feasible_ranks_last():
    runs = xr.Dataset({"best": ("run", [1, np.nan]), "feasible": ("run", [True, False])})
    assert stats.mann_whitney(runs, [2, 3]).a_smaller == 0.5


def test_a_mistyped_dimension_gets_a_hint():
    with pytest.raises(dmeta.InputError, match="Did you mean 'algorithms'"):
        stats.friedman(xr.DataArray(np.ones((3, 3)), dims=("run", "algorithms")))
