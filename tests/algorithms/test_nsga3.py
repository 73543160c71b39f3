"""NSGA-III and its two selections, against reference implementations and known fronts."""

import json

import moocore
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta.operators.spacing import generate_reference_directions
from dmeta_functions import DTLZ

seeds = st.integers(0, 2**32)


def select_survivors(f, algorithm):
    """Return the rows of `f` that survive in an empty population."""
    state = algorithm.start(dmeta.Problem(sum, dmeta.Real(0, 1), f.shape[1]), 1, 0, 1)
    algorithm.absorb(state, dmeta.Solutions(np.arange(len(f))[:, None] * 1.0, f, np.zeros(len(f))))
    return algorithm.front(state).x[:, 0].astype(int)


@given(seeds, st.integers(6, 40), st.integers(2, 6))
def test_default_selection_discards_the_highest_shifted_density(seed, size, objectives):
    f = np.random.default_rng(seed).dirichlet(np.ones(objectives), 2 * size) ** 0.5
    points = (f - f.min(axis=0)) / np.ptp(f, axis=0)
    distances = np.linalg.norm((points - points[:, None]).clip(0), axis=2)
    np.fill_diagonal(distances, np.inf)
    distances[np.unique((points + 1e-3 * points.sum(axis=1, keepdims=True)).argmin(axis=0))] *= 1e3
    expected = list(range(len(f)))
    while len(expected) > size:
        del expected[(distances[np.ix_(expected, expected)] ** -3).sum(axis=1).argmax()]
    assert sorted(select_survivors(f * 10.0 ** np.arange(objectives), dmeta.NSGA3(size))) == expected


@given(seeds, st.sampled_from([(15, 3), (35, 5), (44, 8)]))
def test_published_selection_keeps_the_point_on_each_reference_direction(seed, shape):
    random, directions = np.random.default_rng(seed), generate_reference_directions(*shape)
    points = np.vstack([directions, random.dirichlet(np.full(shape[1], 3), 60)])
    order = random.permutation(len(points))
    f = points[order] * random.uniform(1, 10, shape[1]) - 3
    assert sorted(order[select_survivors(f, dmeta.NSGA3(shape[0], published=True))]) == list(range(shape[0]))


@pytest.mark.parametrize(
    ("count", "objectives", "inner_count"),
    [(91, 3, 55), (210, 5, 5), (156, 8, 36), (275, 10, 55), (135, 15, 15)],
)
def test_reference_directions_are_those_of_deb_and_jain(count, objectives, inner_count):
    directions = generate_reference_directions(count, objectives)
    assert np.unique(directions, axis=0).shape == (count, objectives)
    assert directions.sum(axis=1) == pytest.approx(1)
    assert (directions > 0).all(axis=1).sum() == inner_count


# pymoo's NSGA-III reaches 0.023, 0.114, 0.088 and 0.175.
@pytest.mark.parametrize(
    ("number", "objectives", "max_igd_plus"), [(2, 3, 0.023), (1, 5, 0.114), (2, 5, 0.088), (2, 8, 0.175)]
)
def test_default_beats_the_igd_plus_of_pymoo(number, objectives, max_igd_plus):
    problem = DTLZ(number, objectives)
    front, result = problem.true_front(), dmeta.minimize(problem, max_evaluations=20_000, seed=1, threads=1)
    assert result.attrs["algorithm"] == "NSGA3"
    assert moocore.igd_plus(result["f"].values / front.max(), front / front.max()) < max_igd_plus


@pytest.mark.parametrize("algorithm", [dmeta.NSGA2(20), dmeta.NSGA3(20)])
def test_steady_state_converges_with_more_pending_solutions_than_members(algorithm):
    problem, random, pending = DTLZ(2), np.random.default_rng(0), []
    state, tag = algorithm.start(problem, 1, 0, 1), np.zeros(4)
    for _ in range(2000):
        pending.append(np.empty(problem.space.size))
        assert algorithm.ask_solution(state, pending[-1], tag, np.nan) == 1
        if len(pending) > 30:
            x = pending.pop(random.integers(30))[None]
            algorithm.tell_solution(
                state, dmeta.Solutions(x, problem.evaluate(x).copy(), np.zeros(1)), tag, np.nan
            )
    assert np.median(np.linalg.norm(algorithm.front(state).f, axis=1)) < 1.1


@pytest.mark.parametrize(
    ("stored", "given", "name", "value"),
    [
        (dmeta.MOEAD(20, published=True), dmeta.MOEAD(20), "published", True),
        (dmeta.MOEAD(20), dmeta.MOEAD(20), "published", None),
        (dmeta.AbYSS(20, published=True), dmeta.AbYSS(20), "published", True),
        (dmeta.NSGA2(100), dmeta.NSGA2(), "population", 100),
    ],
)
def test_an_automatic_setting_continues_a_run_with_the_released_default(stored, given, name, value, tmp_path):
    problem, options = DTLZ(2), {"seed": 1, "threads": 1}
    for algorithm, budget in ((stored, 200), (given, 300), (given, 400)):
        result = dmeta.minimize(
            problem, algorithm, max_evaluations=budget, checkpoint=tmp_path / "run", **options
        )
    assert json.loads(result.attrs["settings"])["algorithms"][0][name] == value
    assert result["x"].equals(dmeta.minimize(problem, stored, max_evaluations=400, **options)["x"])
    options["max_evaluations"] = 300
    for algorithm, runs in ((stored, 1), (given, 2)):
        study = dmeta.study(problem, algorithm, runs=runs, store=tmp_path / "study.nc", **options)
    assert study["f"].equals(dmeta.study(problem, stored, runs=2, **options)["f"])
