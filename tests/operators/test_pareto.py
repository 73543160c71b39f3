"""Sorting, survival and the archive, against reference implementations."""

import moocore
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import dmeta
from dmeta.algorithms.abyss.reference_sets import compute_spea2_fitness
from dmeta.operators.archive import Archive, update_archive
from dmeta.operators.pareto import sort_by_rank_and_crowding
from dmeta.operators.sorting import sort_indices
from dmeta.operators.spacing import select_farthest_points
from dmeta.operators.survival import Population, select_survivors

seeds = st.integers(0, 2**32)


def compute_dominance_matrix(f, violation):
    pareto = (f[:, None] <= f).all(axis=2) & (f[:, None] < f).any(axis=2)
    return (violation[:, None] < violation) | ((violation[:, None] == violation) & pareto)


def compute_reference_ranks(f, violation):
    dominates, rank = compute_dominance_matrix(f, violation), np.full(len(f), -1)
    while (unranked := rank < 0).any():
        rank[unranked & ~dominates[unranked].any(axis=0)] = rank.max() + 1
    return rank


def compute_reference_crowding(f):
    crowding = np.zeros(len(f))
    for values in f.T:
        order = np.argsort(values)
        crowding[order[1:-1]] += (values[order[2:]] - values[order[:-2]]) / np.ptp(values)
        crowding[order[[0, -1]]] = np.inf
    return crowding


def sort_points(f, violation, selected_count):
    order, rank, crowding = np.empty(len(f), int), np.empty(len(f), int), np.empty(len(f))
    sort_by_rank_and_crowding(np.vstack([violation, f.T]).copy(), selected_count, order, rank, crowding, 0)
    return order, rank, crowding


def make_indexed_solutions(f, violation):
    return dmeta.Solutions(np.arange(len(f), dtype=float)[:, None].copy(), f, violation)


@given(seeds, st.integers(0, 300))
def test_sort_is_stable(seed, count):
    random = np.random.default_rng(seed)
    values, order = random.choice([-np.inf, np.inf, *range(20)], count), random.permutation(count)
    expected = order[np.argsort(values[order], kind="stable")]
    sort_indices(values, order)
    assert order.tolist() == expected.tolist()


@given(seeds, st.integers(1, 300), st.integers(2, 6), st.sampled_from([1, 3, 10, 10**6]), st.booleans())
def test_ranks_with_ties_constraints_and_failures(seed, count, objectives, levels, constrained):
    random = np.random.default_rng(seed)
    f = random.integers(levels, size=(count, objectives)).astype(float)
    violation = random.choice([0, 0, 0, 1, 2.5, np.inf], count) if constrained else np.zeros(count)
    f[violation == np.inf] = np.inf
    order, rank, crowding = sort_points(f, violation, count)
    assert rank.tolist() == compute_reference_ranks(f, violation).tolist()
    assert sorted(order) == list(range(count))
    assert (np.diff(rank[order]) >= 0).all()
    assert (crowding >= 0).all()


@pytest.mark.parametrize("objectives", [2, 3, 5])
def test_ranks_of_six_thousand_points(objectives):
    f = np.random.default_rng(0).random((6000, objectives))
    expected = moocore.pareto_rank(f)
    assert (sort_points(f, np.zeros(6000), 3000)[1] == expected - expected.min()).all()


def test_an_objective_without_range_adds_no_crowding():
    f = np.array([[0, 4, 7], [1, 3, 7], [4, 0, 7.0]])
    assert sort_points(f, np.zeros(3), 3)[2].tolist() == [np.inf, 2.0, np.inf]


@given(seeds, st.integers(2, 60), st.integers(2, 4))
def test_survivors_are_whole_fronts_and_then_the_least_crowded(seed, size, objectives):
    points = make_indexed_solutions(
        np.random.default_rng(seed).random((2 * size, objectives)), np.zeros(2 * size)
    )
    population = Population.from_members(
        dmeta.Solutions.blank(size, dmeta.Problem(sum, dmeta.Real(0, 1), objectives))
    )
    for rows in np.split(np.arange(2 * size), 2):
        select_survivors(population, points.take(rows))
    rank, crowding = compute_reference_ranks(points.f, points.violation), np.zeros(2 * size)
    for front in set(rank):
        crowding[rank == front] = compute_reference_crowding(points.f[rank == front])
    survivors = population.members.x[:, 0].astype(int)
    assert len(set(survivors)) == size
    assert sorted(zip(rank[survivors], -crowding[survivors])) == sorted(zip(rank, -crowding))[:size]
    assert (population.members.f == points.f[survivors]).all()
    assert population.crowding == pytest.approx(crowding[survivors])
    assert (population.origin == np.maximum(survivors - size, -1)).all()


@given(seeds, st.integers(8, 30), st.integers(2, 3))
def test_archive_follows_its_definition(seed, capacity, objectives):
    random = np.random.default_rng(seed)
    f = random.dirichlet(np.ones(objectives), 120) + random.exponential(0.03, (120, 1))
    points = make_indexed_solutions(f[random.integers(120, size=150)], random.choice([0, 1, 1, np.inf], 150))
    archive, archived, dominates = (
        Archive.allocate(capacity, dmeta.Real(0, 1), objectives),
        [],
        compute_dominance_matrix(*points[1:]),
    )
    for row, (point, violation) in enumerate(zip(*points[1:])):
        update_archive(archive, points, row)
        duplicates = [(points.f[i] == point).all() and points.violation[i] == violation for i in archived]
        if violation < np.inf and not dominates[archived, row].any() and not any(duplicates):
            archived = [i for i in archived if not dominates[row, i]] + [row]
            if len(archived) > capacity:
                del archived[compute_reference_crowding(points.f[archived]).argmin()]
        assert sorted(archive.get_solutions().x[:, 0]) == archived


def test_spea2_fitness():
    random = np.random.default_rng(0)
    pool, fitness = (
        make_indexed_solutions(random.random((40, 3)), random.choice([0.0, 0.0, 1.0], 40)),
        np.empty(40),
    )
    compute_spea2_fitness(pool, np.empty(40, int), fitness)
    dominates, distances = (
        compute_dominance_matrix(*pool[1:]),
        np.linalg.norm(pool.f[:, None] - pool.f, axis=2),
    )
    assert fitness == pytest.approx(dominates.sum(axis=1) @ dominates + 1 / (2 + np.sort(distances)[:, 1]))


def test_farthest_points_are_selected_first():
    points, order = np.array([[0.0], [10], [1], [5], [8], [9]]), np.arange(6)
    select_farthest_points(points, np.ones(1), order, 2, 4)
    assert order[:4].tolist() == [0, 1, 3, 4]
    assert sorted(order) == list(range(6))
