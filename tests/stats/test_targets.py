import numpy as np
import pytest
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta import stats

NAN = np.nan


def make_runs(seconds, hit, **variables):
    columns = {"seconds": seconds, "hit": hit, **variables}
    return xr.Dataset({name: ("run", list(values)) for name, values in columns.items()})


def test_censored_runs_raise_the_cost():
    runs = make_runs([1, 2, 3, 4, 10], [True, False, True, True, False])
    summary = stats.time_to_target(runs)
    assert (summary.expected, summary["median"], summary.fastest, summary.hit_rate) == (20 / 3, 4, 1, 0.6)
    # Of five at risk one hits, then one of three, then one of two.
    expected = [0, 1 / 5, 1 - 4 / 5 * 2 / 3, 1 - 4 / 5 * 2 / 3 / 2, NAN]
    np.testing.assert_allclose(stats.hit_probability(runs, at=[0.5, 2, 3, 10, 11]), expected)


def test_no_hit_is_infinite_and_no_run_unknown():
    assert stats.time_to_target(make_runs([1, 2], [False, False])).expected == np.inf
    assert np.isnan(stats.time_to_target(make_runs([1], [False], failed=[True])).expected)


def test_failed_and_unfinished_runs_are_excluded():
    runs = make_runs([1, 3, 9, 9], [True, True, False, False], failed=[0, 0, 1, 0], finished=[1, 1, 1, 0])
    summary = stats.time_to_target(runs)
    assert (summary.expected, summary.hit_rate) == (2, 1)


@given(st.lists(st.integers(1, 20), min_size=1, max_size=30), st.integers(1, 20))
def test_a_common_time_limit_gives_the_empirical_fraction(times, limit):
    times = np.array(times)
    runs = make_runs(np.minimum(times, limit), times <= limit)
    at = np.arange(limit + 1)
    np.testing.assert_allclose(
        stats.hit_probability(runs, at=at), (times[:, None] <= at).mean(axis=0), atol=1e-12
    )


@pytest.fixture
def histories():
    return xr.Dataset(
        {
            "best": ("run", [1.0, 4.0]),
            "evaluations": ("run", [100, 100]),
            "history_f": (("run", "record", "objective"), [[[9], [3], [1]], [[8], [4], [NAN]]]),
            "history_evaluations": (("run", "record"), [[1, 20, 50], [5, 30, NAN]]),
        }
    )


def test_any_target_is_found_in_the_history(histories):
    targets = xr.DataArray([8, 3, 0], dims="target")
    run_costs = stats.cost_of_runs(histories, targets, "evaluations").transpose("target", ...)
    assert run_costs.cost.values.tolist() == [[20, 5], [20, 100], [100, 100]]
    assert stats.hit_rate(histories, targets).values.tolist() == [1, 0.5, 0]


def test_a_single_noisy_draw_does_not_lower_the_cost(histories):
    noisy = histories.assign(f_error=(("run", "solution", "objective"), [[[0.5]], [[NAN]]]))
    assert stats.cost_of_runs(noisy, 8, "evaluations").cost.values.tolist() == [100, 5]


@pytest.mark.filterwarnings("error")
def test_describe_orders_infinite_values():
    summary = stats.describe(xr.DataArray([[1, 2, np.inf], [np.inf] * 3], dims=("a", "run")))
    assert summary["median"].values.tolist() == [2, np.inf]
    assert summary["iqr"].values.tolist() == summary["std"].values.tolist() == [np.inf, 0]


def test_best_so_far_steps_and_holds(histories):
    np.testing.assert_array_equal(stats.best_so_far(histories, [2, 20, 999]), [[9, 3, 1], [NAN, 8, 4]])


def test_speedup_over_islands_and_threads():
    cores = {"islands": [2, 1], "threads": [1, 4]}
    cost = xr.DataArray([[4.0, 2.0], [8.0, 4.0]], coords=cores).expand_dims(run=3)
    runs = xr.Dataset({"seconds": cost, "evaluations": cost * 0 + 800, "hit": cost > 2})
    timed = stats.speedup(runs, ["islands", "threads"])
    np.testing.assert_array_equal(timed.speedup, [[2, NAN], [1, 2]])
    np.testing.assert_array_equal(timed.efficiency, [[1, NAN], [1, 0.5]])
    assert stats.speedup(runs.sel(threads=1), cost="evaluations").speedup.values.tolist() == [2, 1]


@pytest.mark.filterwarnings("error")
def test_describe_skips_missing_values():
    summary = stats.describe(xr.DataArray([[1, 2, 6, NAN], [5, NAN, NAN, NAN], [NAN] * 4], dims=("a", "run")))
    np.testing.assert_array_equal(summary["mean"], [3, 5, NAN])
    np.testing.assert_allclose(summary["std"], [7**0.5, NAN, NAN])
    np.testing.assert_array_equal(summary.iqr, [2.5, 0, NAN])


def test_invalid_input_is_named_in_the_error(histories):
    with pytest.raises(dmeta.InputError, match="cost must be"):
        stats.time_to_target(histories, 1, cost="time")
    with pytest.raises(dmeta.InputError, match="no dimension 'run'"):
        stats.hit_rate(histories.isel(run=0), 1)
