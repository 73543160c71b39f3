"""Array utilities for kernels."""

from typing import Any

import numpy as np

from dmeta.jit.compiler import kernel


def record(**fields: Any) -> np.ndarray:
    """Hold named scalars in a one-element array, which kernels can modify and checkpoints can store."""
    layout = np.dtype([(name, np.asarray(value).dtype) for name, value in fields.items()], align=True)
    return np.array([tuple(fields.values())], dtype=layout)


@kernel(forceinline=True)
def copy(source: np.ndarray, target: np.ndarray) -> None:
    """Copy a vector. Slice assignment takes seconds to compile, and allocates."""
    for i in range(len(source)):
        target[i] = source[i]
