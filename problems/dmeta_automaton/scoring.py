"""Select the engine for a batch of parameter rows, and compute the objectives."""

from typing import NamedTuple

import numpy as np

from dmeta.jit import kernel
from dmeta.rng import mix
from dmeta_automaton.bernoulli import LATTICES_PER_ELEMENT
from dmeta_automaton.planes import LATTICES_PER_PASS, run_pass
from dmeta_automaton.rule import P
from dmeta_automaton.schedule import Model, Outputs
from dmeta_automaton.single import TransitionTable, run_single_lattice

#: The number of sweeps at each end of a run from which the objectives are computed.
WINDOW_SWEEPS = 100
#: Batches of at most this size run faster sequentially than in bit planes.
MAX_SINGLE_LATTICE_ROWS = 3


class ProblemData(NamedTuple):
    """The data that `score_rows` reads. `target` is the target count of free P."""

    model: Model
    table: TransitionTable
    target: float


@kernel(allocates=True)
def _slice_outputs(outputs: Outputs, start: int, stop: int) -> Outputs:
    return Outputs(outputs.codes, outputs.counts[start:stop], outputs.lattices[start:stop])


@kernel(allocates=True)
def simulate_rows(
    data: ProblemData, x: np.ndarray, start: int, stop: int, seed: np.uint64, outputs: Outputs
) -> None:
    """Simulate rows `start` to `stop` of the batch `x`. Row `start` is written to row 0 of `outputs`."""
    if len(x) <= MAX_SINGLE_LATTICE_ROWS:
        for row in range(start, stop):
            row_outputs = _slice_outputs(outputs, row - start, row - start + 1)
            run_single_lattice(data.model, data.table, x[row], mix(seed, row), row_outputs)
        return
    # Lattices that share a visiting order are weakly correlated, so each group of rows has its own order.
    # A short remainder is merged into the last group, so that threads can split a population at any row.
    last_group = max(round(len(x) / LATTICES_PER_PASS) - 1, 0)
    pass_start = start
    while pass_start < stop:
        group = min(pass_start // LATTICES_PER_PASS, last_group)
        aligned_start = pass_start - pass_start % LATTICES_PER_ELEMENT
        pass_stop = (group * LATTICES_PER_PASS if group < last_group else aligned_start) + LATTICES_PER_PASS
        pass_stop = min(pass_stop, stop)
        pass_outputs = _slice_outputs(outputs, pass_start - start, pass_stop - start)
        run_pass(data.model, x, pass_start, pass_stop, mix(seed, group), pass_outputs)
        pass_start = pass_stop


@kernel
def compute_objectives(
    product_counts: np.ndarray, observed_sweeps: np.ndarray, target: float
) -> tuple[float, float]:
    """Return `initial_rate` and `target_miss` from the count of free P after each observed sweep."""
    last_sweep = observed_sweeps[-1]
    moment, sum_of_squares, final_sum = 0.0, 0.0, 0.0
    for i in range(len(observed_sweeps)):
        if observed_sweeps[i] <= WINDOW_SWEEPS:
            moment += observed_sweeps[i] * product_counts[i]
            sum_of_squares += observed_sweeps[i] * observed_sweeps[i]
        if observed_sweeps[i] > max(last_sweep - WINDOW_SWEEPS, 0):
            final_sum += product_counts[i]
    return moment / sum_of_squares, abs(target - final_sum / min(WINDOW_SWEEPS, last_sweep))


@kernel(allocates=True)
def score_rows(
    data: ProblemData, x: np.ndarray, out: np.ndarray, start: int, stop: int, seed: np.uint64
) -> None:
    observed_sweeps, row_count = data.model.observed_sweeps, max(stop - start, 0)
    codes = np.empty(1, np.uint8)
    codes[0] = P
    counts = np.empty((row_count, 1, len(observed_sweeps)), np.int32)
    simulate_rows(data, x, start, stop, seed, Outputs(codes, counts, np.empty((row_count, 0), np.uint8)))
    for row in range(start, stop):
        out[row, 0], out[row, 1] = compute_objectives(counts[row - start, 0], observed_sweeps, data.target)
