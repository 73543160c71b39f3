"""The search that `find_interventions` and `design_experiments` use where they cannot be exact."""

from collections.abc import Callable

import numpy as np

import dmeta

ALGORITHM_SETTINGS = {"population": 200, "elite": 20, "pressure": 2.0, "mutations": 1.5}
MAX_EVALUATIONS = 20_000


def search_bits(
    function: Callable[[np.ndarray], np.ndarray], initial: np.ndarray, seed: int, target: float | None = None
) -> np.ndarray:
    """Return the best row of bits found for the batch objective `function`, from the rows `initial`."""
    result = dmeta.minimize(
        dmeta.Problem(function, dmeta.Binary(initial.shape[1]), batch=True),
        dmeta.Genetic(**ALGORITHM_SETTINGS),  # type: ignore[arg-type]
        initial=initial,
        seed=seed,
        target=target,
        max_evaluations=MAX_EVALUATIONS,
    )
    if result.attrs["stop_reason"] == "interrupted":
        raise KeyboardInterrupt
    return result.x.values[0]
