"""`Problem(residuals=m)`: the refinement, and the standard errors."""

import runpy
from pathlib import Path

import numba
import numpy as np
import pytest
import xarray
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta.least_squares.uncertainty import estimate_uncertainty
from dmeta.studies.aggregation import pool_runs

NIST = runpy.run_path(str(Path(__file__).parents[2] / "experiments" / "benchmarks" / "nist.py"))
TIMES = np.linspace(0, 5, 12)
NOISE = 0.02 * np.cos(7 * TIMES**2)
MEASURED = 2.5 * np.exp(-0.8 * TIMES) + NOISE
SPACE = dmeta.Real([0, 1e-3], [10, 10], names=["amount", "rate"], log=[False, True])
SEARCH_VARIABLES = [
    "x",
    "f",
    "evaluations",
    "iterations",
    "history_f",
    "history_evaluations",
    "standard_error",
]


def compute_residuals(x):
    return x[0] * np.exp(-x[1] * TIMES) - MEASURED


def fit_decay(function=compute_residuals, space=SPACE, algorithm=None, max_evaluations=400, **options):
    problem = dmeta.Problem(function, space, residuals=len(TIMES), **options)
    return dmeta.minimize(problem, algorithm, seed=1, max_evaluations=max_evaluations, threads=1)


@pytest.fixture(scope="module")
def expected():
    from scipy.optimize import curve_fit

    def model(times, amount, rate):
        return amount * np.exp(-rate * times)

    x, covariance = curve_fit(model, TIMES, MEASURED, xtol=1e-14, ftol=1e-14)
    errors = np.sqrt(np.diag(covariance))
    return {"x": x[None], "standard_error": errors, "correlation": covariance / np.outer(errors, errors)}


@pytest.mark.parametrize("name", NIST["MODELS"])
def test_the_certified_values_of_nist_are_reproduced(name, public_data):
    fit = NIST["read_regression_set"](public_data / "search" / "nist" / f"{name}.dat")
    problem = dmeta.Problem(fit.compute_residuals, fit.space, residuals=fit.residual_count)
    result = dmeta.minimize(problem, seed=1, max_evaluations=20_000, target=fit.sum_of_squares * (1 + 1e-8))
    assert result.attrs["stop_reason"] == "target"
    # Sorted, because the terms of some models can be exchanged.
    np.testing.assert_allclose(np.sort(result["x"][0]), np.sort(fit.parameters), rtol=1e-3)
    np.testing.assert_allclose(np.sort(result["standard_error"]), np.sort(fit.standard_errors), rtol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"function": numba.njit(compute_residuals)},
        {"function": lambda x: compute_residuals(x.T[:, :, None]), "batch": True},
        {"algorithm": dmeta.DifferentialEvolution()},
        {"algorithm": dmeta.Annealing(sweeps=2)},
    ],
    ids=["python", "jitted", "batch", "evolution", "annealing"],
)
def test_a_fit_matches_scipy(options, expected):
    result = fit_decay(**options)
    assert result.f.item() == pytest.approx((compute_residuals(expected["x"][0]) ** 2).sum(), rel=1e-9)
    for name, values in expected.items():
        np.testing.assert_allclose(result[name], values, rtol=1e-4, err_msg=name)


def test_every_call_is_counted_and_within_the_bounds():
    calls, space = [], dmeta.Real([0, 1], [2, 5])  # the minimum has amount = 2 or rate = 1
    result = fit_decay(lambda x: calls.append(x) or compute_residuals(x), space)
    assert result["evaluations"].item() == 400
    assert len(calls) == 400 + 1 + 3 * space.size  # the standard errors
    assert space.contains(np.array(calls))
    assert result["x"].values.tolist() == [[2, 1]]


def test_a_run_resumes_exactly_at_any_evaluation(tmp_path):
    problem = dmeta.Problem(compute_residuals, SPACE, residuals=len(TIMES))
    for budget in (*range(1, 60, 3), 150):
        resumed = dmeta.minimize(problem, seed=1, max_evaluations=budget, checkpoint=tmp_path / "fit.npz")
    xarray.testing.assert_equal(resumed[SEARCH_VARIABLES], fit_decay(max_evaluations=150)[SEARCH_VARIABLES])


def test_rounded_residuals_are_fitted(expected):
    result = fit_decay(lambda x: compute_residuals(x).round(5), max_evaluations=1000)
    np.testing.assert_allclose(result["x"], expected["x"], rtol=1e-3)
    np.testing.assert_allclose(result["standard_error"], expected["standard_error"], rtol=0.02)


def test_bounds_may_exceed_the_fit_by_orders_of_magnitude(expected):
    result = fit_decay(space=dmeta.Real([0, 0], 1e6), max_evaluations=1500)
    np.testing.assert_allclose(result["x"], expected["x"], rtol=1e-4)


def test_a_fit_selects_among_categories(expected):
    def compute_form_residuals(amount, rate, form):
        return (
            amount * {"inverse": 1 / (1 + rate * TIMES), "exponential": np.exp(-rate * TIMES)}[form]
            - MEASURED
        )

    parts = {
        "amount": dmeta.Real(0, 9),
        "rate": dmeta.Real(0, 9),
        "form": dmeta.Categorical(["inverse", "exponential"]),
    }
    result = fit_decay(compute_form_residuals, dmeta.Mixed(parts), max_evaluations=800, by_name=True)
    np.testing.assert_allclose(result["standard_error"], [*expected["standard_error"], np.nan], rtol=1e-4)


def test_failures_next_to_the_fit_are_avoided(expected):
    def solve_model(x):
        if x[1] > 1.000001 * expected["x"][0, 1]:
            raise ArithmeticError
        return compute_residuals(x)

    result = fit_decay(solve_model, on_error="rank_last")
    assert result["failures"].item() > 0
    np.testing.assert_allclose(result["standard_error"], expected["standard_error"], rtol=1e-3)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_undetermined_variables_have_infinite_errors(dtype, expected):
    """The amount is a product of two variables. The others are unused, fixed and an integer."""
    space = dmeta.Real([0.1, 0.1, 0, 0, 1, 0], [5, 5, 5, 1, 1, 3], integer=[0, 0, 0, 0, 0, 1])
    result = fit_decay(lambda x: compute_residuals([x[0] * x[1], x[2]]).astype(dtype), space, None, 1000)
    errors = [np.inf, np.inf, expected["standard_error"][1], np.inf, 0, np.nan]
    np.testing.assert_allclose(result["standard_error"], errors, rtol=1e-3)
    assert result["correlation"].count() == 1


@given(st.integers(0, 2**32), st.integers(1, 5), st.integers(1, 8))
def test_the_errors_of_a_linear_model_follow_the_textbook(seed, n, m):
    generator = np.random.default_rng(seed)
    units = 10.0 ** generator.integers(-6, 7, n)
    design, measured = generator.normal(size=(m, n)), generator.normal(size=m)
    x, sum_of_squares, *_ = np.linalg.lstsq(design, measured)
    space = dmeta.Real(-1e3 * units, 1e3 * units)
    errors, _ = estimate_uncertainty(lambda rows: rows / units @ design.T - measured, space, x * units)
    variances = np.diag(np.linalg.inv(design.T @ design)) * sum_of_squares / (m - n) if m > n else np.inf
    np.testing.assert_allclose(errors, np.sqrt(variances) * units, rtol=1e-5)


def test_a_study_keeps_the_errors(expected, tmp_path):
    problem = dmeta.Problem(compute_residuals, SPACE, residuals=len(TIMES))
    for runs in (1, 2):
        study = dmeta.study(problem, runs=runs, max_evaluations=200, seed=1, store=tmp_path / "fits.nc")
    correlation = pool_runs(study)["correlation"].sel(variable="rate", other_variable="amount")
    assert correlation.item() == pytest.approx(expected["correlation"][0, 1], rel=1e-4)
