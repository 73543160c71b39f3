"""Synchronous exchange. It happens at fixed evaluation counts, so results do not depend on the workers."""

from collections import defaultdict
from collections.abc import Sequence

from dmeta.runtime import island_state
from dmeta.runtime.config import UNLIMITED, RunConfig
from dmeta.runtime.island import Island
from dmeta.runtime.migration import select_migrants
from dmeta.solutions import Solutions

# A round on a cluster costs milliseconds, and the evaluation time is unknown. Rounds therefore start
# short and grow with the run, which makes their cost negligible for fast objectives.
FIRST_ROUND_BATCHES = 10
ROUND_GROWTH_DIVISOR = 8
MAX_ROUND_LENGTH = 1_000_000


def compute_round_end(config: RunConfig, round_end: int) -> int:
    """Return the evaluations per island at which the round after `round_end` ends."""
    if config.exchange_every is not None:
        return round_end + config.exchange_every
    batch = max(algorithm.batch_size(config.problem) for algorithm in config.algorithms)
    return round_end + batch * max(
        FIRST_ROUND_BATCHES, min(round_end // ROUND_GROWTH_DIVISOR, MAX_ROUND_LENGTH) // batch
    )


def initialize_round(config: RunConfig, islands: Sequence[Island]) -> None:
    """Set where the current round ends. A resumed run keeps its own."""
    first = config.algorithms[0]
    only_pools = first.pools(config.problem) and all(algorithm == first for algorithm in config.algorithms)
    round_end = int(islands[0].counters["round_end_count"])
    if not config.is_synchronous or config.island_count == 1 or only_pools:
        round_end = UNLIMITED
    elif round_end == UNLIMITED:
        round_end = compute_round_end(config, max(int(island.counters["evaluations"]) for island in islands))
    for island in islands:
        island.counters["round_end_count"] = round_end


def end_round(config: RunConfig, islands: Sequence[Island], elapsed: float) -> None:
    """Call `pool` for the paused islands or, if there are none, exchange migrants."""
    if _run_pool_steps(islands):
        return
    round_end = int(islands[0].counters["round_end_count"])
    exchange_migrants(config, islands, round_end, elapsed)
    next_end = compute_round_end(config, round_end)
    for island in islands:
        island.counters["round_end_count"] = next_end


def _run_pool_steps(islands: Sequence[Island]) -> bool:
    has_pooled = False
    waiting = [island for island in islands if island.stop_reason is None]
    while waiting:
        algorithm = waiting[0].algorithm
        group = [island for island in waiting if island.algorithm == algorithm]
        waiting = [island for island in waiting if island.algorithm != algorithm]
        if algorithm.pool is not None and all(island.is_paused for island in group):
            algorithm.pool([island.state for island in group])
            for island in group:
                island.counters["status"] = island_state.RUNNING
            has_pooled = True
    return has_pooled


def exchange_migrants(config: RunConfig, islands: Sequence[Island], turn: int, elapsed: float) -> None:
    # Rotating the order keeps `select_migrants` from always dropping the same senders.
    offset = turn % len(islands) if config.problem.objectives > 1 else 0
    senders = [*islands[offset:], *islands[:offset]] if config.topology.is_connected else []
    pending = {i.index: migrants for i in senders if (migrants := i.take_emigrants()) is not None}
    if config.topology.links is None:
        pending = select_migrants(pending, config.problem.objectives)
    arrivals = defaultdict(list)
    for sender, migrants in pending.items():
        for receiver in config.topology.get_receivers(sender):
            arrivals[receiver].append(migrants)
    for receiver, parts in arrivals.items():
        islands[receiver].absorb(Solutions.join(parts), elapsed)
