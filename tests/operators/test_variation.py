"""The operators, against the distributions that their formulas imply."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import dmeta
from dmeta import rng
from dmeta.operators import variation
from dmeta.operators.power import power

SIZE = 20_000


def make_settings(**changes):
    return dmeta.jit.record(**variation.get_operator_settings(dmeta.NSGA2(**changes)))[0]


def make_box(lower=0.0, upper=1.0):
    return variation.Box.from_space(dmeta.Real(np.full(SIZE, lower), upper, start=(0, 1)))


@given(st.floats(1e-12, 1e12), st.floats(-21, 21))
def test_power_matches_builtin(base, exponent):
    assert power(base, exponent) == pytest.approx(base**exponent, rel=1e-8, abs=0)


@pytest.mark.parametrize(("index", "lower", "upper"), [(20, 0, 1), (0.5, 0, 1), (2, -np.inf, np.inf)])
def test_crossover_follows_the_bounded_sbx_distribution(index, lower, upper):
    parent_a, parent_b, child_a, child_b = (
        np.full(SIZE, 0.1),
        np.full(SIZE, 0.5),
        np.empty(SIZE),
        np.empty(SIZE),
    )
    settings = make_settings(crossover_probability=1, crossover_index=index)
    variation.cross_sbx(rng.stream(1), make_box(lower, upper), parent_a, parent_b, child_a, child_b, settings)
    mixed = child_a != parent_a
    assert (child_b[~mixed] == 0.5).all()
    assert [mixed.mean(), (child_a > child_b)[mixed].mean()] == pytest.approx([0.5, 0.5], abs=0.02)

    def compute_quantile(spread, bound_distance):
        quantile = np.where(spread <= 1, spread ** (index + 1), 2 - spread ** -(index + 1))
        return quantile / (2 - (1 + bound_distance / 0.2) ** -(index + 1))

    low, high = np.sort([child_a[mixed], child_b[mixed]], axis=0)
    draws = compute_quantile((0.3 - low) / 0.2, 0.1 - lower)
    assert draws == pytest.approx(compute_quantile((high - 0.3) / 0.2, upper - 0.5), abs=1e-6)
    assert stats.kstest(draws, "uniform").pvalue > 0.001


@pytest.mark.parametrize(("probability", "other"), [(0, 0.5), (1, 0.1)])
def test_crossover_copies_when_off_or_when_parents_agree(probability, other):
    children, settings = np.empty((2, SIZE)), make_settings(crossover_probability=probability)
    variation.cross_sbx(
        rng.stream(1), make_box(), np.full(SIZE, 0.1), np.full(SIZE, other), *children, settings
    )
    assert ([0.1, other] == children.T).all()


@pytest.mark.parametrize("probability", [0.3, 1])
def test_mutation_follows_the_polynomial_distribution(probability):
    x = np.full(SIZE, 0.2)
    variation.mutate_polynomial(
        rng.stream(2), make_box(), x, make_settings(mutation_probability=probability, mutation_index=3)
    )
    assert (x != 0.2).mean() == pytest.approx(probability, abs=0.015)
    u = np.random.default_rng(0).random(SIZE)
    down = (2 * u + (1 - 2 * u) * 0.8**4) ** 0.25 - 1
    up = 1 - abs(2 - 2 * u + (2 * u - 1) * 0.2**4) ** 0.25
    assert stats.ks_2samp(x[x != 0.2], 0.2 + np.where(u <= 0.5, down, up)).pvalue > 0.001


@pytest.mark.parametrize(
    ("rate", "weight", "repair_fraction", "moved_count", "value"),
    [(1, 0.5, 0, SIZE, 0.7), (0, 0.5, 0, 1, 0.7), (0.25, 2, 0, SIZE / 4, 1), (1, 2, 0.5, SIZE, 0.7)],
)
def test_differential_step(rate, weight, repair_fraction, moved_count, value):
    parents, child = tuple(np.full(SIZE, v) for v in (0.4, 0.5, 0.8, 0.3)), np.empty(SIZE)
    variation.apply_differential_step(
        rng.stream(3), make_box(), parents, child, float(rate), float(weight), float(repair_fraction)
    )
    assert (child != 0.4).sum() == pytest.approx(moved_count, rel=0.04)
    assert np.allclose(child[child != 0.4], value)


def test_bits_are_swapped_and_flipped_at_their_rates():
    parent_a, parent_b, child_a, child_b = (np.full(SIZE, bit, np.uint8) for bit in (0, 1, 0, 0))
    settings = make_settings(crossover_probability=1, mutation_probability=0.1)
    variation.cross_bits(rng.stream(4), parent_a, parent_b, child_a, child_b, settings)
    assert (child_a + child_b == 1).all()
    variation.flip_bits(rng.stream(5), parent_b, settings)
    assert [child_a.mean(), parent_b.mean()] == pytest.approx([0.5, 0.9], abs=0.015)
