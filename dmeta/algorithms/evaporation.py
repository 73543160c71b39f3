"""The adaptive evaporation rate of the ant colonies (González et al. 2022)."""

from typing import Any

from dmeta.jit import kernel

EVAPORATION_STEP = 0.1


@kernel
def compute_evaporation(scalars: Any) -> float:
    if not scalars.adaptive:
        return scalars.evaporation
    fifths_stalled = 5 * scalars.stall_count // scalars.restart
    return max(
        scalars.evaporation - EVAPORATION_STEP * fifths_stalled, min(scalars.evaporation, EVAPORATION_STEP)
    )
