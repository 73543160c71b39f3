"""Bernoulli samples have the requested probabilities and are independent."""

import numpy as np
import pytest
from scipy import stats

from dmeta_automaton import PARAMETERS
from dmeta_automaton.bernoulli import (
    LATTICES_PER_ELEMENT,
    ROUND_COUNT,
    STREAM_COUNT,
    VISITS_PER_CHUNK,
    create_sampler,
    sample_chunk,
    set_probabilities,
)

ELEMENT_COUNT = 3
LATTICE_COUNT = ELEMENT_COUNT * LATTICES_PER_ELEMENT


def sample_events(probabilities, chunk_count):
    """Return the sampled bits as (event, visit, lattice)."""
    sampler = create_sampler(np.uint64(11), 0, ELEMENT_COUNT)
    for lattice_index, row in enumerate(np.broadcast_to(probabilities, (LATTICE_COUNT, 10))):
        set_probabilities(sampler, lattice_index, np.array(row, float))
    words = []
    for _ in range(chunk_count):
        sample_chunk(sampler)
        words.append(sampler.samples.reshape(10, -1)[:, : VISITS_PER_CHUNK * ELEMENT_COUNT].copy())
    bits = np.unpackbits(np.hstack(words).view(np.uint8), axis=1, bitorder="little")
    return bits.reshape(10, -1, LATTICE_COUNT)


def assert_binomial(successes, trials, probability):
    low, high = stats.binom.interval(1 - 1e-6, trials, probability)
    assert ((low <= successes) & (successes <= high)).all()


def test_rare_and_certain_events_have_their_frequencies():
    probabilities = np.array([0, 1, 2**-16, 2**-12, 66 / 2**16, 2**-8, 0.5, 1 - 2**-16, 3 / 2**10, 1 - 2**-9])
    samples = sample_events(probabilities, 500)
    assert_binomial(samples.sum(axis=(1, 2)), samples[0].size, probabilities)


def test_each_lattice_has_its_own_probabilities():
    probabilities = np.random.default_rng(0).integers(2**16, size=(LATTICE_COUNT, 10)) / 2**16
    samples = sample_events(probabilities, 100)
    assert_binomial(samples.sum(axis=1).T, samples.shape[1], probabilities)


def test_a_cached_sample_determines_only_one_event():
    # At this probability only the low half of the digits can give 1. Reusing it would double the pairs.
    samples = (
        sample_events(2**-9, 800)[[0, 9]].reshape(2, -1, ROUND_COUNT, STREAM_COUNT, LATTICE_COUNT).sum(axis=2)
    )
    assert_binomial(
        (samples >= 2).sum(axis=(1, 2, 3)), samples[0].size, stats.binom.sf(1, ROUND_COUNT, 2**-9)
    )


@pytest.mark.parametrize(("transition", "dissociation"), [("ES_to_EP", "break_ES"), ("EP_to_ES", "break_EP")])
def test_transitions_and_dissociations_are_independent(transition, dissociation):
    samples = sample_events(0.25, 20)
    both = samples[PARAMETERS.index(transition)] & samples[PARAMETERS.index(dissociation)]
    assert_binomial(both.sum(), both.size, 0.25**2)


def test_lattices_and_visits_are_uncorrelated():
    samples = sample_events(0.5, 100)[0].astype(float)
    for series in (
        samples,
        samples.reshape(-1, VISITS_PER_CHUNK, LATTICE_COUNT).transpose(0, 2, 1).reshape(-1, VISITS_PER_CHUNK),
    ):
        correlation = np.corrcoef(series.T) - np.eye(series.shape[1])
        assert abs(correlation).max() < 5.5 / np.sqrt(len(series))
