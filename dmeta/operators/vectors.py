"""Vector arithmetic for kernels. Array expressions and `np.linalg` take seconds to compile, and allocate."""

import numpy as np

from dmeta.jit import kernel


@kernel
def add_scaled(
    target: np.ndarray, target_start: int, source: np.ndarray, source_start: int, count: int, factor: float
) -> None:
    """Add `factor` times `count` elements of `source` to as many of `target`."""
    for k in range(count):
        # Unsigned indices avoid numba's negative-index check, which prevents vectorisation.
        target[np.uint64(target_start + k)] += factor * source[np.uint64(source_start + k)]


@kernel
def compute_dot_product(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total
