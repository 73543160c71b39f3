import itertools
from collections import Counter

import numpy as np
import pytest
from scipy import stats

from dmeta import rng


def draw_samples(function, *arguments, count=20_000):
    stream = rng.stream(1)
    return np.array([function(stream, *arguments) for _ in range(count)])


def test_the_stream_is_splitmix64():
    def splitmix64(state):
        while True:
            state = z = (state + 0x9E3779B97F4A7C15) % 2**64
            z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9 % 2**64
            z = (z ^ z >> 27) * 0x94D049BB133111EB % 2**64
            yield z ^ z >> 31

    for key in (0, 2**64 - 1):
        stream, expected = np.array([key], np.uint64), list(itertools.islice(splitmix64(key), 50))
        assert [rng.bits(stream) for _ in expected] == expected
        assert [rng.mix(np.uint64(key), counter + 1) for counter in range(50)] == expected
    assert rng.mix(np.uint64(0), 1) == 0xE220A8397B1DCDAF


def test_neighbouring_seeds_give_independent_streams():
    seeds = [(seed, *rest) for seed in range(500) for rest in ((), (0,), (0, 0), (0, 1), (1, 0))]
    first_draws = np.array([rng.uniform(rng.stream(*seed)) for seed in seeds])
    assert len(set(first_draws)) == len(seeds)
    assert stats.kstest(first_draws, "uniform").pvalue > 1e-3
    assert stats.pearsonr(first_draws[1:], first_draws[:-1]).pvalue > 1e-3


@pytest.mark.parametrize(("function", "distribution"), [(rng.uniform, "uniform"), (rng.normal, "norm")])
def test_real_draws_follow_their_distribution(function, distribution):
    assert stats.kstest(draw_samples(function), distribution).pvalue > 1e-3


def test_a_unit_draw_never_reaches_one():
    assert (rng.to_unit(np.uint64(0)), rng.to_unit(np.uint64(2**64 - 1))) == (0, 1 - 2**-53)


def test_integers_are_equally_likely():
    counts = np.bincount(draw_samples(rng.below, 7))
    assert len(counts) == 7
    assert stats.chisquare(counts).pvalue > 1e-3


def test_permutations_are_equally_likely():
    def draw_permutation(stream):
        items = np.arange(4)
        rng.shuffle(stream, items)
        return items

    counts = Counter(map(tuple, draw_samples(draw_permutation, count=5000)))
    assert len(counts) == 24
    assert stats.chisquare(list(counts.values())).pvalue > 1e-3
