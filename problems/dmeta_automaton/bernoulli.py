"""Bernoulli samples for lattices in bit planes: each bit is set with the probability of its lattice.

If the first 0 in a sequence of random bits is bit k, binary digit k of p is 1 with probability p.
One random vector has a bit for every lattice, so a digit costs one AND and one XOR.

Samples do not depend on the state of the lattices, so they are drawn for many visits in advance, in full
vectors for any lattice count. The cost is proportional to the number of elements (uint32) in use, and the
samples of an element do not depend on the other elements.
"""

from typing import Any, NamedTuple

import numpy as np
from numba import config
from numba.core import codegen

from dmeta.jit import kernel
from dmeta.jit.simd import (
    allocate_aligned,
    any_nonzero,
    load_rows,
    load_rows_like,
    mask_nonzero,
    rotate_left,
    store_rows,
)
from dmeta.rng import mix
from dmeta_automaton.rule import EVENT_COUNT, PRECISION, quantise_probability

LATTICES_PER_ELEMENT = 32
#: The random streams of each element, which serve its visits in round-robin order.
STREAM_COUNT = 16
ROUND_COUNT = 8
VISITS_PER_CHUNK = ROUND_COUNT * STREAM_COUNT

_CPU_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
# The largest vector width at which twelve vectors fit in the registers.
_WIDTH = 16 if "+avx512f" in _CPU_FEATURES else 8
# A visit needs at most one binding event (join or break), so these share a generator. The transitions, which
# are the last events and can be needed in the same visit, have a second one.
_TRANSITION_COUNT = 2
_BINDING_COUNT = EVENT_COUNT - _TRANSITION_COUNT
_HALF_PRECISION = PRECISION // 2
# A vector holds _WIDTH streams. Each vector has one block of digits and one block of generator states.
_DIGIT_STRIDE = EVENT_COUNT * _WIDTH
_DIGIT_BLOCK_SIZE = (PRECISION + 1) * _DIGIT_STRIDE
_STATE_WORDS = 3
_STATE_BLOCK_SIZE = 2 * _STATE_WORDS * _WIDTH


class Sampler(NamedTuple):
    """Generators and their output, at `samples[event * stride + visit * element_count + element]`."""

    element_count: int
    digits: np.ndarray
    generators: np.ndarray
    samples: np.ndarray
    stride: int


@kernel(allocates=True)
def create_sampler(key: np.uint64, first_element: int, element_count: int) -> Sampler:
    """Seed the streams of `element_count` elements. All probabilities are initially 0."""
    block_count = element_count * STREAM_COUNT // _WIDTH
    generators = allocate_aligned(block_count * _STATE_BLOCK_SIZE, np.uint32)
    for element in range(element_count):
        for stream in range(STREAM_COUNT):
            block, lane = divmod(stream * element_count + element, _WIDTH)
            stream_key = mix(key, (first_element + element) * STREAM_COUNT + stream)
            for word in range(2 * _STATE_WORDS):
                generators[block * _STATE_BLOCK_SIZE + word * _WIDTH + lane] = mix(stream_key, word)
    # The padding allows a full vector load at the last visit.
    stride = VISITS_PER_CHUNK * element_count + STREAM_COUNT
    digits = allocate_aligned(block_count * _DIGIT_BLOCK_SIZE, np.uint32)
    samples = allocate_aligned(EVENT_COUNT * stride, np.uint32)
    return Sampler(element_count, digits, generators, samples, stride)


@kernel
def set_probabilities(sampler: Sampler, lattice_index: int, probabilities: np.ndarray) -> None:
    """Write the digits of one lattice, least significant first, each XORed with the next higher digit."""
    element, bit = divmod(lattice_index, LATTICES_PER_ELEMENT)
    for event in range(EVENT_COUNT):
        level = quantise_probability(probabilities[event])
        # An extra digit is the result when all random bits are 1. It is set only for a probability of 1.
        digits = level << 1 if level < 2**PRECISION else 2 ** (PRECISION + 1) - 1
        differences = digits ^ digits >> 1
        for stream in range(STREAM_COUNT):
            block, lane = divmod(stream * sampler.element_count + element, _WIDTH)
            offset = block * _DIGIT_BLOCK_SIZE + event * _WIDTH + lane
            for digit in range(PRECISION + 1):
                sampler.digits[offset + digit * _DIGIT_STRIDE] |= (differences >> digit & 1) << bit


@kernel(forceinline=True)
def _sample_bernoulli_bits(digits: np.ndarray, offset: int, result: Any, generator: Any) -> Any:
    """Process half of the digits, given the `result` of the less significant ones.

    Return the new result, the mask of lattices whose random bits were all 1, and the generator state.
    """
    x, y, z = generator
    all_ones = x
    for digit in range(_HALF_PRECISION):
        result = load_rows_like(digits, offset + digit * _DIGIT_STRIDE, _WIDTH, result) ^ (x & result)
        all_ones = all_ones & x
        x, y, z = z * 3323815723, rotate_left(y - x, 6), rotate_left(z - y, 22)  # Overton's RomuTrio32
    return result, all_ones, (x, y, z)


@kernel(forceinline=True)
def _sample_round(sampler: Sampler, offset: int, output_offset: int, state: Any) -> Any:
    """Sample the events whose digits start at `offset`, into `sampler.samples` at `output_offset`.

    The low half of the digits determines one sample in 256, so its result is `cached` until a lattice first
    uses it. It is then `consumed` and is sampled again on demand: no random bit determines two events.
    """
    cached, consumed, generator = state
    high_offset = offset + (_HALF_PRECISION + 1) * _DIGIT_STRIDE
    result, uses_low_half, generator = _sample_bernoulli_bits(sampler.digits, high_offset, cached, generator)
    stale = uses_low_half & consumed
    if any_nonzero(stale):
        certain = load_rows_like(sampler.digits, offset, _WIDTH, cached)
        fresh, _, advanced = _sample_bernoulli_bits(
            sampler.digits, offset + _DIGIT_STRIDE, certain, generator
        )
        result = result ^ (stale & (fresh ^ cached))
        # Only the affected streams advance, so that an element's samples do not depend on other elements.
        generator = generator ^ (mask_nonzero(stale) & (generator ^ advanced))
    store_rows(sampler.samples, output_offset, sampler.stride, result)
    return cached, consumed | uses_low_half, generator


@kernel(forceinline=True)
def _load_state(sampler: Sampler, offset: int, certain: Any, generator_offset: int) -> Any:
    generator = load_rows(sampler.generators, generator_offset, _WIDTH, _STATE_WORDS, _WIDTH)
    cached, mask, generator = _sample_bernoulli_bits(
        sampler.digits, offset + _DIGIT_STRIDE, certain, generator
    )
    return cached, mask & ~mask, generator


@kernel
def sample_chunk(sampler: Sampler) -> None:
    """Fill `sampler.samples` for the next VISITS_PER_CHUNK visits."""
    round_size = STREAM_COUNT * sampler.element_count
    for block in range(round_size // _WIDTH):
        binding_offset, binding_generator = block * _DIGIT_BLOCK_SIZE, block * _STATE_BLOCK_SIZE
        transition_offset = binding_offset + _BINDING_COUNT * _WIDTH
        transition_generator = binding_generator + _STATE_BLOCK_SIZE // 2
        binding_certain = load_rows(sampler.digits, binding_offset, _WIDTH, _BINDING_COUNT, _WIDTH)
        transition_certain = load_rows(sampler.digits, transition_offset, _WIDTH, _TRANSITION_COUNT, _WIDTH)
        binding = _load_state(sampler, binding_offset, binding_certain, binding_generator)
        transition = _load_state(sampler, transition_offset, transition_certain, transition_generator)
        # One loop for both generators, so that the latency of each overlaps with the other's instructions.
        for round_index in range(ROUND_COUNT):
            output_offset = round_index * round_size + block * _WIDTH
            binding = _sample_round(sampler, binding_offset, output_offset, binding)
            output_offset += _BINDING_COUNT * sampler.stride
            transition = _sample_round(sampler, transition_offset, output_offset, transition)
        store_rows(sampler.generators, binding_generator, _WIDTH, binding[2])
        store_rows(sampler.generators, transition_generator, _WIDTH, transition[2])
