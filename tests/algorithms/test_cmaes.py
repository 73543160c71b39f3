"""CMA-ES against the equations of Hansen's tutorial, and on the problems that each of its features is for."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import dmeta
from dmeta.algorithms.cmaes.distribution import MEAN
from dmeta.algorithms.cmaes.parameters import tabulate_parameters
from dmeta.operators import bounds


def run_search(function, space, algorithm=None, **options):
    problem = dmeta.Problem(function, space, batch=True)
    return dmeta.minimize(problem, algorithm or dmeta.CMAES(), seed=1, **options)


def make_ellipsoid(n, is_rotated):
    rotation = np.linalg.qr(np.random.default_rng(1).normal(size=(n, n)))[0] if is_rotated else np.eye(n)
    return lambda x: ((x - 1) @ rotation) ** 2 @ np.logspace(0, 6, n)


def expand_band(band):
    n = len(band)
    return sum(np.diag(band[: n - k, k], k) for k in range(n))


def test_parameters_equal_the_published_defaults_for_ten_variables():
    (parameters,), weights = tabulate_parameters(10, 10, 1, False)
    np.testing.assert_allclose(weights[:5], [0.4563, 0.2708, 0.1622, 0.0852, 0.0255], atol=1e-4)
    rates = [parameters[name] for name in ("c_sigma", "c_c", "c_1", "c_mu")]
    np.testing.assert_allclose(rates, [0.2844, 0.2950, 0.01528, 0.02355], rtol=1e-3)
    assert parameters["covariance_decay"] == pytest.approx(1)


def test_generations_follow_the_tutorial():
    n, function = 5, make_ellipsoid(5, True)
    problem = dmeta.Problem(function, dmeta.Real(-np.inf, np.inf, start=([0] * n, 1)), batch=True)
    algorithm = dmeta.CMAES(restart=False)
    state, x = algorithm.start(problem, 1, 0, 1), np.zeros((algorithm.batch_size(problem), n))
    p, weights = state.parameters[0], state.weights
    positive = weights.clip(0)
    mu_eff, covariance, sigma, sigma_path, path = 1 / (positive @ positive), np.eye(n), 0.2, 0, 0
    for generation in range(1, 21):
        algorithm.ask(state, x, 0.0)
        mean, factor = state.vectors[MEAN].copy(), np.linalg.cholesky(covariance)
        np.testing.assert_allclose(expand_band(state.factor), factor.T, atol=1e-9)
        algorithm.tell(state, dmeta.Solutions(x, function(x)[:, None], np.zeros(len(x))), 0.0)
        y = (x[function(x).argsort()] - mean) / sigma
        z = np.linalg.solve(factor, y.T).T
        np.testing.assert_allclose(state.vectors[MEAN], mean + sigma * positive @ y)
        sigma_path += (
            np.sqrt(p["c_sigma"] * (2 - p["c_sigma"]) * mu_eff) * positive @ z - p["c_sigma"] * sigma_path
        )
        ratio = np.linalg.norm(sigma_path) / p["expected_norm"]
        h = ratio / np.sqrt(1 - (1 - p["c_sigma"]) ** (2 * generation)) < 1.4 + 2 / (n + 1)
        path += h * np.sqrt(p["c_c"] * (2 - p["c_c"]) * mu_eff) * positive @ y - p["c_c"] * path
        active = np.where(weights > 0, weights, weights * n / (z**2).sum(axis=1))
        covariance *= 1 - p["c_1"] - p["c_mu"] * weights.sum()
        covariance += p["c_1"] * np.outer(path, path) + p["c_mu"] * (y.T * active) @ y
        sigma *= np.exp(p["step_size_rate"] * (ratio - 1))
        assert state.scalars["sigma"] == pytest.approx(sigma)


def test_active_update_solves_a_rotated_ellipsoid_as_fast_as_pycma():
    # pycma needs about 4,100 evaluations.
    problem = dmeta.Problem(make_ellipsoid(10, True), dmeta.Real([-5] * 10, 5), batch=True)
    results = [dmeta.minimize(problem, dmeta.CMAES(), target=1e-8, seed=seed) for seed in range(1, 6)]
    assert np.median([result["evaluations"].item() for result in results]) < 4700


def test_diagonal_form_is_selected_for_hundreds_of_variables_and_learns_their_scales():
    space = dmeta.Real([-5] * 150, 5)
    assert dmeta.CMAES().start(dmeta.Problem(sum, space), 1, 0, 1).covariance.shape == (150, 1)
    result = run_search(make_ellipsoid(150, False), space, target=1e-8, max_evaluations=100_000)
    assert result.attrs["stop_reason"] == "target"


def test_converges_to_a_corner_of_the_bounds():
    result = run_search(lambda x: x.sum(axis=1), dmeta.Real([0] * 10, 1), target=1e-10, max_evaluations=3000)
    assert result.attrs["stop_reason"] == "target"


def test_integer_variables_keep_moving_while_real_ones_converge():
    space = dmeta.Real([-50] * 10, 50, integer=[True] * 5 + [False] * 5)
    algorithm = dmeta.CMAES(restart=False)
    result = run_search(make_ellipsoid(10, False), space, algorithm, target=1e-8, max_evaluations=20_000)
    assert result.attrs["stop_reason"] == "target"


def test_restarts_solve_a_multimodal_function():
    def rastrigin(x):
        return ((x - 1) ** 2 + 20 * np.sin(np.pi * x) ** 2).sum(axis=1)

    single, restarted = (
        run_search(rastrigin, dmeta.Real([-5] * 5, 5), dmeta.CMAES(restart=restart), max_evaluations=60_000)
        for restart in (False, True)
    )
    assert (single.attrs["stop_reason"], single["restarts"].item()) == ("converged", 0)
    assert single["f"].item() > 0.9 > 1e-8 > restarted["f"].item()


def test_initial_solution_near_the_optimum_is_refined():
    initial = np.full(20, 0.01 / np.sqrt(20))
    options = {"initial": initial, "max_evaluations": 2000}
    assert run_search(lambda x: (x**2).sum(axis=1), dmeta.Real([-5] * 20, 5), **options)["f"].item() < 1e-9


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.floats(-100, 100), st.floats(1e-3, 100), st.floats(-1e4, 1e4))
def test_bound_mapping_is_inside_the_bounds_and_invertible(lower, width, value):
    table = bounds.tabulate_bounds(dmeta.Real([lower], [lower + width]))
    inside = bounds.map_into_bounds(table, 0, value)
    assert lower <= inside <= lower + width
    assert bounds.map_into_bounds(table, 0, bounds.map_from_bounds(table, 0, inside)) == pytest.approx(inside)


@pytest.mark.parametrize("setting", [{"population": 3}, {"step_size": 0}, {"step_size": "wide"}])
def test_invalid_setting_is_named(setting):
    with pytest.raises(dmeta.InputError, match=next(iter(setting))):
        dmeta.CMAES(**setting)
