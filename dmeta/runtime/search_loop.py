"""An island's inner loop: ask, evaluate, improve, tell. The same source runs compiled or as Python."""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable

from dmeta import rng
from dmeta.algorithms.base import PAUSE
from dmeta.evaluation.base import sum_violations
from dmeta.evaluation.threads import evaluate_rows, evaluate_rows_in_threads
from dmeta.jit import copy, kernel
from dmeta.runtime.front_progress import reset_front_progress, update_front_progress
from dmeta.runtime.island_state import (
    EVALUATION,
    FINISHED,
    FIRST_OBJECTIVE,
    HISTORY_CAPACITY,
    HISTORY_RESOLUTION,
    ITERATION,
    PAUSED,
    PHASE_DONE,
    PHASE_RUNNING,
    PHASE_STARTING,
    PHASE_UNDECIDED,
    RUNNING,
    SECONDS,
    IslandState,
)
from dmeta.solutions import Solutions, copy_row, find_best_row

# The extremes of a converged front keep improving slightly. Only this fraction of their total counts.
FRONT_RESOLUTION = 1e-3


@kernel
def update_best(run_state: IslandState, candidates: Solutions, row: int) -> None:
    """Update the best solution, `last_improvement_count` and the history with one row of `candidates`."""
    counters, best, violation = run_state.counters[0], run_state.best, candidates.violation[row]
    if violation > best.violation[0] or violation == np.inf:
        return
    front, first_f = run_state.front_progress, run_state.reference_solution.f[0]
    is_improved = is_significant = violation < best.violation[0]
    if is_improved:
        is_significant = violation < best.violation[0] * (1.0 - 1e-9)
        copy_row(candidates, row, best, 0)
        reset_front_progress(front, candidates.f[row])
    for j in range(best.f.shape[1]):
        if candidates.f[row, j] < best.f[0, j]:
            # The absolute term lets a run stall while it converges to zero.
            reference = first_f[j]
            threshold = counters.resolution * abs(best.f[0, j]) + 1e-15 * min(abs(reference), 1.0)
            if best.f.shape[1] > 1:
                threshold = max(threshold, FRONT_RESOLUTION * abs(reference - best.f[0, j]))
            is_significant |= best.f[0, j] - candidates.f[row, j] > threshold
            best.f[0, j] = candidates.f[row, j]
            is_improved = True
    if len(front.costs) and update_front_progress(
        front, candidates.f[row], best.f[0], first_f, counters.evaluations
    ):
        counters.last_improvement_count = counters.evaluations
    if not is_improved:
        return
    copy(candidates.x[row], best.x[0])
    counters.improvements += 1
    if is_significant:
        counters.last_improvement_count = counters.evaluations
    if best.violation[0] == 0:
        bucket = int(math.log(counters.evaluations + 1) / HISTORY_RESOLUTION)
        if bucket != counters.history_bucket and counters.history_length < HISTORY_CAPACITY:
            counters.history_bucket = bucket
            counters.history_length += 1
        entry = run_state.history[counters.history_length - 1]
        entry[ITERATION], entry[EVALUATION] = counters.iterations, counters.evaluations
        entry[SECONDS] = np.nan
        copy(best.f[0], entry[FIRST_OBJECTIVE:])


@kernel
def record_evaluations(run_state: IslandState, limits_array: np.ndarray, start: int, stop: int) -> None:
    """Count evaluated rows in order, up to the first that reaches the target."""
    counters, limits, batch = run_state.counters[0], limits_array[0], run_state.batch
    outputs, objectives = run_state.objective_outputs, batch.f.shape[1]
    for row in range(start, stop):
        violation = sum_violations(outputs[row], objectives, limits.inequalities, limits.tolerance)
        has_failed = violation == np.inf
        for j in range(objectives):
            batch.f[row, j] = np.inf if has_failed else outputs[row, j]
        batch.violation[row] = violation
        counters.failures += has_failed
        counters.evaluations += 1
        counters.evaluated_row_count += 1
        if run_state.reference_solution.violation[0] == np.inf:
            copy_row(batch, row, run_state.reference_solution, 0)
        update_best(run_state, batch, row)
        if violation == 0 and batch.f[row, 0] <= limits.target:
            return


@register_jitable(_nrt=False)
def is_target_reached(run_state: IslandState, limits: Any) -> bool:
    return run_state.best.f[0, 0] <= limits["target"] and run_state.best.violation[0] == 0


@register_jitable(_nrt=False)
def compute_stall_threshold(counters: Any, limits: Any) -> int:
    """Return the evaluation count at which the island stops with the reason "stalled"."""
    last_improvement = counters["last_improvement_count"]
    return last_improvement + max(limits["stall_limit"], last_improvement * limits["is_stall_enabled"])


@register_jitable(_nrt=False)
def compute_progress(counters: Any, limits: Any) -> float:
    return min(limits["progress_offset"] + limits["progress_slope"] * counters["evaluations"], 1.0)


@register_jitable(_nrt=False)
def open_batch(ask: Any, state: Any, run_state: IslandState, limits: Any) -> None:
    counters = run_state.counters[0]
    size = ask(state, run_state.batch.x, compute_progress(counters, limits))
    if size <= PAUSE:
        counters["status"] = PAUSED if size == PAUSE else FINISHED
        return
    if size > len(run_state.batch.x):
        raise ValueError("The algorithm asked for more rows than its batch_size.")
    counters["batch_size"], counters["evaluated_row_count"], counters["initial_row_count"] = size, 0, 0
    counters["local_search_phase"] = PHASE_UNDECIDED
    counters["batch_seed"] = rng.bits(run_state.rng)
    if counters["iterations"] == 0:
        counters["initial_row_count"] = min(size, len(run_state.initial))
        for row in range(counters["initial_row_count"]):
            copy(run_state.initial[row], run_state.batch.x[row])


@register_jitable(_nrt=False)
def continue_local_search(
    improve: Any, data: Any, memory: Any, run_state: IslandState, allowance: int
) -> None:
    counters, batch = run_state.counters[0], run_state.batch
    row, is_first_call = counters["local_search_row"], bool(counters["local_search_phase"] == PHASE_STARTING)
    used, is_done = improve(data, memory, batch.x[row], batch.f[row], run_state.rng, is_first_call, allowance)
    counters["local_search_phase"] = PHASE_DONE if is_done else PHASE_RUNNING
    counters["evaluations"] += used
    counters["local_search_count"] += used
    update_best(run_state, batch, row)


@kernel
def advance_search(
    ask: Any,
    build: Any,
    refines: Any,
    tell: Any,
    state: Any,
    batch_kernel: Any,
    improve: Any,
    data: Any,
    memory: Any,
    coding: Any,
    decoded: np.ndarray,
    run_state: IslandState,
    limits_array: np.ndarray,
    thread_config: Any,
) -> None:
    """Search up to about `quota_end_count` evaluations, and never past `max_count`, a stall or the target.

    The quota has no effect on the result. With `thread_config=None` no threaded code is compiled.
    """
    counters, limits, batch = run_state.counters[0], limits_array[0], run_state.batch
    while counters["status"] == RUNNING:
        size, start, count = counters["batch_size"], counters["evaluated_row_count"], counters["evaluations"]
        if size and start == size:
            evaluated = Solutions(batch.x[:size], batch.f[:size], batch.violation[:size])
            if improve is not None and counters["local_search_phase"] == PHASE_UNDECIDED:
                counters["local_search_row"] = find_best_row(evaluated)
                is_due = batch.violation[counters["local_search_row"]] == 0
                if refines is not None:
                    is_due = is_due and refines(state)
                counters["local_search_phase"] = PHASE_STARTING if is_due else PHASE_DONE
            phase = counters["local_search_phase"]
            if phase == PHASE_UNDECIDED or phase == PHASE_DONE:  # noqa: SIM109
                tell(state, evaluated, compute_progress(counters, limits))
                counters["batch_size"] = 0
                counters["iterations"] += 1
                continue
        remaining = min(limits["max_count"], compute_stall_threshold(counters, limits)) - count
        quota = limits["quota_end_count"] - count
        if remaining <= 0 or quota <= 0 or is_target_reached(run_state, limits):
            return
        if not size:
            open_batch(ask, state, run_state, limits)
        elif start < size:
            stop = limits["stop_row"] = min(size, start + min(remaining, max(quota, limits["min_row_count"])))
            x, outputs = batch.x[:size], run_state.objective_outputs[:size]
            rows = (x, counters["initial_row_count"], coding, decoded[:size], outputs, counters["batch_seed"])
            if thread_config is None:
                evaluate_rows(build, state, batch_kernel, data, rows, start, stop)
            else:
                evaluate_rows_in_threads(build, state, batch_kernel, data, rows, start, stop, thread_config)
            # An evaluator that returns early has lowered `stop_row`.
            record_evaluations(run_state, limits_array, start, limits["stop_row"])
        elif improve is not None:
            continue_local_search(improve, data, memory, run_state, min(remaining, quota))
