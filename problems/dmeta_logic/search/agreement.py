"""The state that both engines of the default search share: the best model and the searches' results."""

from typing import Any, NamedTuple

import numpy as np

from dmeta.jit import kernel, record

#: A search agrees with the best score if it ends within this fraction of it.
AGREEMENT_TOLERANCE = 1e-4
MAX_RECORDED_SEARCHES = 1024


class RewiringState(NamedTuple):
    status: np.ndarray
    best: np.ndarray
    search_scores: np.ndarray
    """The lowest final scores of this island's independent searches, in ascending order."""
    engine: Any


def create_state(engine: Any, variable_count: int, required_count: int, island_count: int) -> RewiringState:
    status = record(
        best_score=np.inf,
        round_count=0,
        search_count=0,
        required_count=required_count,
        # The searches of all islands that agreed at the last `pool`.
        pooled_count=0,
        has_peers=island_count > 1,
        is_pool_due=False,
    )
    scores = np.full(MAX_RECORDED_SEARCHES, np.inf)
    return RewiringState(status, np.zeros(variable_count, np.uint8), scores, engine)


@kernel
def record_search(status: np.ndarray, scores: np.ndarray, score: float) -> None:
    """Insert the final `score` of an independent search into `scores`."""
    status[0].search_count += 1
    for i in range(len(scores)):
        scores[i], score = min(scores[i], score), max(scores[i], score)


def count_agreeing(states: list[RewiringState], best_score: float) -> int:
    """Return the number of searches that ended at `best_score`."""
    bound = best_score * (1 + AGREEMENT_TOLERANCE)
    return (
        sum(int(state.search_scores.searchsorted(bound, "right")) for state in states)
        if bound < np.inf
        else 0
    )
