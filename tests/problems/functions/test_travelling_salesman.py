import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import dmeta
from dmeta_functions import tsp


def make_distances(size, is_symmetric, seed):
    """Random distances with ties and zeros, which need not satisfy the triangle inequality."""
    distances = np.random.default_rng(seed).integers(0, 20, (size, size)) / 10
    return distances + distances.T if is_symmetric else distances


def compute_lengths(distances, tours):
    return distances[tours, np.roll(tours, -1, axis=-1)].sum(axis=-1)


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize("size", [2, 3, 4, 5, 8])
def test_the_tour_is_the_shortest_of_all(size, is_symmetric):
    distances = make_distances(size, is_symmetric, size)
    shortest = compute_lengths(distances, np.array([*itertools.permutations(range(size))])).min()
    result = dmeta.minimize(tsp(distances), max_evaluations=500, seed=1, threads=1)
    assert sorted(result["x"][0]) == list(range(size))
    assert result["f"].item() == pytest.approx(shortest)
    assert compute_lengths(distances, result["x"].values[0]) == pytest.approx(shortest)


@given(st.integers(2, 40), st.booleans(), st.integers(0, 1000))
def test_local_search_shortens_a_valid_tour_and_reports_its_length(size, is_symmetric, seed):
    distances = make_distances(size, is_symmetric, seed)
    problem, tour = tsp(distances), np.random.default_rng(seed).permutation(size)
    memory, f = problem.improve_memory(), problem.evaluate(tour)[0]
    for call_count in range(1000):
        previous_length, previous_tour = f[0], tour.copy()
        _, is_finished = problem.improve(
            problem.data, memory, tour, f, dmeta.rng.stream(0), not call_count, 1
        )
        assert sorted(tour) == list(range(size))
        assert f[0] == pytest.approx(compute_lengths(distances, tour))
        assert f[0] < previous_length - 0.05 or (tour == previous_tour).all()
        if is_finished:
            break
    assert is_finished


def test_a_planted_asymmetric_cycle_is_found_in_its_direction():
    generator = np.random.default_rng(0)
    distances, cycle = generator.uniform(1, 10, (60, 60)), generator.permutation(60)
    distances[cycle, np.roll(cycle, -1)] = 1
    result = dmeta.minimize(tsp(distances), target=60, max_evaluations=5000, seed=1, threads=1)
    tour = result["x"].values[0]
    np.testing.assert_array_equal(np.roll(tour, -tour.tolist().index(cycle[0])), cycle)


def test_a_resumed_search_equals_an_uninterrupted_one(tmp_path):
    problem, options = tsp(make_distances(70, True, 0)), {"seed": 1, "threads": 1}
    for budget in (25, 26, 150, 400):
        resumed = dmeta.minimize(problem, max_evaluations=budget, checkpoint=tmp_path / "run", **options)
    expected = dmeta.minimize(problem, max_evaluations=400, **options)
    assert resumed[["x", "f", "iterations"]].equals(expected[["x", "f", "iterations"]])
    with pytest.raises(dmeta.InputError, match="another problem"):
        dmeta.minimize(tsp(make_distances(70, True, 1)), checkpoint=tmp_path / "run", **options)


def test_reaches_the_published_optimum_of_kroa100(public_data):
    points = np.loadtxt(public_data / "search/tsplib/kroA100.tsp", skiprows=6, max_rows=100)[:, 1:]
    result = dmeta.minimize(tsp(cdist(points, points).round()), target=21_282, seed=1, threads=1)
    assert result["f"].item() == 21_282


@pytest.mark.parametrize(
    ("distances", "message"),
    [
        (np.zeros((5, 2)), "For coordinates"),
        ([], "square matrix"),
        ([[0, 1], [1]], "matrix of numbers"),
        ([[0, np.inf], [1, 0]], r"distances\[0, 1\] is inf"),
        ([[np.nan, 1], [-1, 0]], r"distances\[1, 0\] is -1"),
    ],
)
def test_invalid_distances_are_reported(distances, message):
    with pytest.raises(dmeta.InputError, match=message):
        tsp(distances)
