"""Random numbers for kernels: SplitMix64, whose state is a single word."""

import math

import numpy as np

from dmeta.jit import kernel

_GOLDEN_GAMMA = np.uint64(0x9E3779B97F4A7C15)


def stream(*seed: int) -> np.ndarray:
    """Create a stream. Different seeds, or different tuples of them, produce independent streams."""
    return np.random.SeedSequence(seed[0], spawn_key=seed[1:]).generate_state(1, np.uint64)


@kernel
def mix(key: np.uint64, counter: int) -> np.uint64:
    """Return word number `counter` of the stream `key`, so that rows can draw in any order."""
    z = np.uint64(key) + np.uint64(counter) * _GOLDEN_GAMMA
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def bits(rng: np.ndarray) -> np.uint64:
    """Draw 64 random bits."""
    rng[0] += _GOLDEN_GAMMA
    return mix(rng[0], np.int64(0))


@kernel
def to_unit(word: np.uint64) -> float:
    """Convert a random word to a number in [0, 1)."""
    return np.int64(word >> np.uint64(11)) * 2.0**-53


@kernel
def uniform(rng: np.ndarray) -> float:
    """Draw from [0, 1)."""
    return to_unit(bits(rng))


@kernel
def below(rng: np.ndarray, n: int) -> int:
    """Draw an integer from 0 to n - 1."""
    return int(uniform(rng) * n)


@kernel
def normal(rng: np.ndarray) -> float:
    """Draw from the standard normal distribution."""
    return math.sqrt(-2.0 * math.log(1.0 - uniform(rng))) * math.cos(2.0 * math.pi * uniform(rng))


@kernel
def shuffle(rng: np.ndarray, items: np.ndarray) -> None:
    """Permute a vector in place, uniformly at random."""
    for i in range(len(items) - 1, 0, -1):
        j = below(rng, i + 1)
        items[i], items[j] = items[j], items[i]
