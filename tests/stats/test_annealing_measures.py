import numpy as np
import pytest
import xarray as xr

import dmeta
from dmeta import stats


@pytest.mark.parametrize(("good", "bad"), [(70, 30), (10, 10), (90, 10), (300, 700)])
@pytest.mark.parametrize("offset", [0, -50])
def test_the_threshold_lies_between_two_groups(good, bad, offset):
    generator = np.random.default_rng(good)
    energies = offset + np.append(generator.normal(10.4, 0.3, good), generator.normal(18, 0.2, bad))
    result = stats.success_rate(energies)
    assert result.has_threshold
    assert result.success_rate == good / (good + bad)


def test_an_outlier_does_not_hide_the_valley():
    energies = np.concatenate([np.linspace(10, 11, 60), np.linspace(17, 18, 39), [1e30]])
    assert stats.success_rate(energies).success_rate == 0.6


@pytest.mark.parametrize("distribution", ["normal", "uniform", "exponential", "lognormal"])
def test_one_group_has_no_valley(distribution):
    generator = np.random.default_rng(0)
    for size in (10, 30, 100, 1000):
        result = stats.success_rate(getattr(generator, distribution)(size=size))
        assert not result.has_threshold
        assert np.isnan(result.success_rate)
        assert "no valley" in result.note


def test_equal_energies_have_no_valley_but_take_a_threshold():
    assert not stats.success_rate([2.0] * 9).has_threshold
    assert stats.success_rate([2.0] * 9, threshold=2).success_rate == 1


def make_runs(energies, iterations, *dimensions):
    dimensions = (*dimensions, "run")
    energies, iterations = np.broadcast_arrays(np.array(energies, float), iterations)
    columns = {"final_f": energies, "best": energies - 1, "iterations": iterations}
    return xr.Dataset({name: (dimensions, values) for name, values in columns.items()})


@pytest.fixture
def serial():
    """N = 10^6 / E^2, with one run in each setting stuck at 500."""
    runs = make_runs([[100, 100, 500], [10, 10, 500], [1, 1, 500]], [[1e2], [1e4], [1e6]], "cooling")
    return stats.serial_cost(runs, threshold=300)


def test_adjusted_speedup_reads_final_energies_of_successful_runs(serial):
    result = stats.adjusted_speedup(make_runs([5, 20, 900], 500), serial, threshold=300)
    assert result["mean"] == pytest.approx(np.mean([80, 5]))
    assert result["std"] == pytest.approx(np.std([80, 5], ddof=1))
    assert result.at_mean_energy == pytest.approx(1e6 / 12.5**2 / 500)
    assert (result.runs, result.off_curve) == (2, 0)


def test_the_curve_is_extrapolated_only_to_higher_energies(serial):
    result = stats.adjusted_speedup(make_runs([[0.0], [1000]], 10, "chains"), serial)
    np.testing.assert_allclose(result["mean"], [1e5, 0.1])
    assert result.off_curve.all()


def test_non_monotonic_points_are_merged():
    curve = stats.serial_cost(make_runs([[9], [4], [6], [1]], [[1], [10], [1000], [1e4]], "cooling"))
    assert curve.energy.values.tolist() == [1, 5, 9]
    np.testing.assert_allclose(curve, [1e4, 100, 1])
    with pytest.raises(dmeta.InputError, match="do not get better"):
        stats.serial_cost(make_runs([[1], [2]], [[1], [10]], "cooling"))
