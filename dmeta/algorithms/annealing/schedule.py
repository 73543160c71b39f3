"""Exponential cooling, at a given rate or at a rate planned to fit the available steps."""

import math

from dmeta.algorithms.annealing.chains import AnnealingState
from dmeta.jit import kernel
from dmeta.solutions import find_best_row

#: A planned anneal cools by at least this factor before its quench.
MIN_COOLING_FACTOR = 1e-3
#: The target temperature is that at which thermal fluctuation adds this fraction to the energy.
THERMAL_FRACTION = 1e-2
#: The last steps cool by a further factor, to converge within the current basin.
QUENCH_FRACTION, QUENCH_FACTOR = 0.1, 1e-8
REPLAN_INTERVAL = 8
#: Without a budget, T falls by a factor e in this many sweeps: summed over chains, and per chain.
TOTAL_SWEEPS_PER_E_FOLD, MIN_SWEEPS_PER_E_FOLD = 300, 30
#: Move sizes shrink no faster than if T fell by a factor e in this many sweeps.
MOVE_SWEEPS_PER_E_FOLD = 3


@kernel
def begin_cooling(state: AnnealingState) -> None:
    scalars, config, sweep_steps = state.scalars[0], state.config[0], len(state.free_variables)
    scalars.step = scalars.since_resampling = 0
    scalars.start_progress = scalars.planned_progress = scalars.progress
    for chain in state.chains:
        chain.last_change_step = 0
    if config.cooling > 0:
        scalars.cooling = min(scalars.total_chains * config.cooling, 0.5)  # lambda_P = P lambda_S
    elif config.length < 0 and math.isnan(scalars.progress):
        scalars.cooling = (
            min(scalars.total_chains / TOTAL_SWEEPS_PER_E_FOLD, 1 / MIN_SWEEPS_PER_E_FOLD) / sweep_steps
        )
    else:
        scalars.cooling = 0.0


@kernel(forceinline=True)
def _plan_cooling_rate(state: AnnealingState, fraction_done: float) -> None:
    """Set the rate that reaches the target temperature at the last step. The target tracks the energy."""
    scalars = state.scalars[0]
    energy = abs(state.current.f[find_best_row(state.current), 0])
    target = min(
        max(THERMAL_FRACTION * energy / len(state.free_variables), 1e-6 * scalars.temperature),
        MIN_COOLING_FACTOR * scalars.start_temperature,
    )
    if fraction_done > 1 - QUENCH_FRACTION:
        target *= QUENCH_FACTOR
    steps_left = scalars.step / fraction_done * max(1 - fraction_done, 0.02)
    scalars.cooling = min(1 - min(target / scalars.temperature, 1.0) ** (1 / steps_left), 0.5)


@kernel(forceinline=True)
def update_temperature(state: AnnealingState) -> None:
    """T <- (1 - lambda) T."""
    scalars, config = state.scalars[0], state.config[0]
    if config.cooling == 0:
        if scalars.step % REPLAN_INTERVAL == 1:
            if config.length > 0:
                _plan_cooling_rate(state, scalars.step / config.length)
            # Under a time limit, `progress` changes only between time slices.
            elif scalars.progress > scalars.start_progress and scalars.progress != scalars.planned_progress:
                scalars.planned_progress = scalars.progress
                _plan_cooling_rate(
                    state, (scalars.progress - scalars.start_progress) / (1 - scalars.start_progress)
                )
        if not config.binary:
            # Near a minimum the optimal move is proportional to sqrt(T). Feedback lags on a short budget.
            shrink_rate = min(scalars.cooling, 1 / (MOVE_SWEEPS_PER_E_FOLD * len(state.free_variables))) / 2
            scalars.move_scale = max(scalars.move_scale * (1 - shrink_rate), 1e-100)
    scalars.temperature = max(scalars.temperature * (1 - scalars.cooling), 1e-250)
