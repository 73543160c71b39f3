"""AbYSS, the archive-based hybrid scatter search.

The published loops are unrolled into a queue, which holds either a pool or the children of one round. Its
rows are evaluated and then improved, `batch_size` at a time. The queue is refilled when it is exhausted.
"""

import dataclasses
from copy import deepcopy
from typing import NamedTuple

import numpy as np

from dmeta import rng
from dmeta.algorithms import history
from dmeta.algorithms.abyss.reference_sets import References, ReferenceSet, rebuild_sets, update_sets
from dmeta.algorithms.base import Algorithm
from dmeta.errors import require_count, require_flag
from dmeta.jit import copy, kernel, record
from dmeta.operators.archive import Archive, compute_archive_crowding, update_archive
from dmeta.operators.external import ExternalPopulation, append_point
from dmeta.operators.pareto import compare_dominance
from dmeta.operators.sorting import sort_indices
from dmeta.operators.variation import Box, cross_sbx, get_operator_settings, mutate_polynomial
from dmeta.problem import Problem
from dmeta.solutions import Solutions, copy_row
from dmeta.spaces import Real

BIN_COUNT = 4
# An insertion costs time in proportion to the archive's size, and a restart needs only a few of its points.
MAX_ARCHIVE_SIZE = 1000


class AbYSSState(NamedTuple):
    archive: Archive
    references: References
    queue: Solutions
    bin_counts: np.ndarray  # (variable, bin of its range): the number of generated points in that bin
    box: Box
    rng: np.ndarray
    scalars: np.ndarray
    external: ExternalPopulation


@kernel
def _generate_point(state: AbYSSState, x: np.ndarray) -> None:
    """Sample a point, favouring the least used bins of each variable's range."""
    box, total = state.box, state.scalars[0].generated_count
    for j in range(len(x)):
        bin_counts, bin_index = state.bin_counts[j], 0
        if total == 0:
            bin_index = rng.below(state.rng, BIN_COUNT)
        else:
            draw = rng.below(state.rng, (BIN_COUNT - 1) * total)
            while draw >= total - bin_counts[bin_index]:
                draw -= total - bin_counts[bin_index]
                bin_index += 1
        bin_counts[bin_index] += 1
        value = box.start_lower[j] + box.width[j] * (bin_index + rng.uniform(state.rng)) / BIN_COUNT
        x[j] = min(value, box.upper[j])
    state.scalars[0].generated_count += 1


@kernel(allocates=True)
def _copy_least_crowded(archive: Archive, count: int, queue: Solutions) -> None:
    slots = np.empty(archive.size[0], np.int64)
    copy(archive.sorted_slots[0, : len(slots)], slots)
    compute_archive_crowding(archive)
    sort_indices(archive.crowding, slots)
    for row in range(count):
        copy(archive.x[slots[-1 - row]], queue.x[row])
        for k in range(len(archive.f)):
            queue.f[row, k] = archive.f[k, slots[-1 - row]]
        queue.violation[row] = archive.violation[0]


@kernel
def _enqueue_pool(state: AbYSSState) -> None:
    """Enqueue archive points, which are not improved again, then the fittest set, then new points."""
    scalars, fittest = state.scalars[0], state.references.fittest
    max_archived = min(scalars.pool_size // 2, scalars.pool_size - fittest.size[0]) if scalars.started else 0
    archived_count = min(max_archived, state.archive.size[0])
    _copy_least_crowded(state.archive, archived_count, state.queue)
    for i in range(fittest.size[0]):
        copy_row(fittest.members, i, state.queue, archived_count + i)
    # The first batch must be a full one.
    scalars.size = scalars.pool_size if scalars.started else max(scalars.pool_size, scalars.batch_size)
    scalars.evaluated_count, scalars.is_pool = archived_count + fittest.size[0], True
    # Improving the fittest once more would make a batch too small for SIMD evaluation.
    scalars.improved_count = scalars.evaluated_count if scalars.batched else archived_count
    for row in range(scalars.evaluated_count, scalars.size):
        _generate_point(state, state.queue.x[row])
    scalars.restarts += scalars.started


@kernel
def _recombine_parents(state: AbYSSState, parent_a: np.ndarray, parent_b: np.ndarray) -> None:
    scalars, x = state.scalars[0], state.queue.x
    cross_sbx(state.rng, state.box, parent_a, parent_b, x[scalars.size], x[scalars.size + 1], scalars)
    scalars.size += 2


@kernel
def _enqueue_children(state: AbYSSState) -> None:
    """Recombine each new member with the first member of its set."""
    scalars, archive = state.scalars[0], state.archive
    fittest, diverse = state.references.fittest, state.references.diverse
    scalars.size, scalars.evaluated_count, scalars.improved_count, scalars.is_pool = 0, 0, 0, False
    for reference_set in (fittest, diverse):
        for i in range(1, reference_set.size[0]):
            if reference_set.is_new[0] or reference_set.is_new[i]:
                _recombine_parents(state, reference_set.members.x[0], reference_set.members.x[i])
                reference_set.is_new[0] = reference_set.is_new[i] = False
    padded_size = -(-scalars.size // scalars.batch_size) * scalars.batch_size
    while scalars.size < padded_size:
        parent_a = fittest.members.x[rng.below(state.rng, fittest.size[0])]
        if archive.size[0]:
            parent_b = archive.x[archive.sorted_slots[0, rng.below(state.rng, archive.size[0])]]
        else:
            parent_b = diverse.members.x[rng.below(state.rng, diverse.size[0])]
        _recombine_parents(state, parent_a, parent_b)
        for row in range(scalars.size - 2, scalars.size):
            mutate_polynomial(state.rng, state.box, state.queue.x[row], scalars)
    scalars.size = padded_size


@kernel
def _finish_improvement(state: AbYSSState, count: int) -> None:
    """Mark the next `count` rows as improved, and update the reference sets if they are children."""
    scalars = state.scalars[0]
    for row in range(scalars.improved_count, scalars.improved_count + count):
        if not scalars.is_pool and update_sets(state.references, state.queue, row):
            update_archive(state.archive, state.queue, row)
    scalars.improved_count += count
    scalars.round = 0


@kernel
def ask(state: AbYSSState, x: np.ndarray, progress: float) -> int:
    scalars = state.scalars[0]
    while scalars.improved_count == scalars.size:
        if scalars.is_pool:
            rebuild_sets(state.references, state.queue, scalars.size)
        _enqueue_children(state)
        if scalars.size == 0:
            _enqueue_pool(state)
        if scalars.rounds == 0:
            scalars.improved_count = scalars.evaluated_count
    is_evaluating = scalars.evaluated_count < scalars.size
    first = scalars.evaluated_count if is_evaluating else scalars.improved_count
    count = min(scalars.batch_size, scalars.size - first) if scalars.started else scalars.size
    for row in range(count):
        copy(state.queue.x[first + row], x[row])
        if not is_evaluating:
            mutate_polynomial(state.rng, state.box, x[row], scalars)
    return count


@kernel
def tell(state: AbYSSState, scored: Solutions, progress: float) -> None:
    scalars, queue, count = state.scalars[0], state.queue, len(scored.x)
    scalars.started = True
    for row in range(count):
        append_point(state.external, scored, row)
    if scalars.evaluated_count < scalars.size:
        for row in range(count):
            copy_row(scored, row, queue, scalars.evaluated_count + row)
        scalars.evaluated_count += count
    else:
        for row in range(count):
            queue_row = scalars.improved_count + row
            comparison = compare_dominance(scored, row, queue, queue_row)
            if comparison > 0:
                copy_row(scored, row, queue, queue_row)
            elif comparison == 0:
                update_archive(state.archive, scored, row)
        scalars.round += 1
    if scalars.round == scalars.rounds:
        _finish_improvement(state, count)


@kernel
def _archive_points(archive: Archive, points: Solutions) -> None:
    for row in range(len(points.x)):
        update_archive(archive, points, row)


@kernel
def absorb(state: AbYSSState, migrants: Solutions) -> None:
    _archive_points(state.archive, migrants)
    for row in range(len(migrants.x)):
        append_point(state.external, migrants, row)


@dataclasses.dataclass(frozen=True)
class AbYSS(Algorithm):
    """Scatter search with an archive of `population` non-dominated points.

    From a pool it selects the `reference_set_1` fittest points and the `reference_set_2` most distant, and
    recombines them until neither set changes; then it refills the pool and restarts. A `pool_size` of None is
    the sum of both sizes. Each new point is mutated `improvement_rounds` times, and replaced by a mutant that
    dominates it. The operator settings are those of `NSGA2`. The result has the number of `restarts`.

    As published, points are evaluated one at a time. With `batched`, each round of children is padded to a
    multiple of `population` by recombining the fittest with archive points: a different algorithm, which can
    use threads and SIMD.

    With integer variables or a `population` above 1,000, every evaluated point is a candidate for the result,
    and the archive that restarts draw from holds at most 1,000 points. `published=True` disables both. None
    means False, except that a stored run keeps its own value.
    """

    population: int = 100
    pool_size: int | None = None
    reference_set_1: int = 10
    reference_set_2: int = 10
    improvement_rounds: int = 1
    crossover_probability: float = 1.0
    crossover_index: float = 20.0
    mutation_probability: float | None = None
    mutation_index: float = 20.0
    batched: bool = False
    published: bool | None = None

    spaces = (Real,)
    multi_objective = True
    migrations = history.ABYSS
    ask = staticmethod(ask)
    tell = staticmethod(tell)
    absorb = staticmethod(absorb)

    def __post_init__(self) -> None:
        require_count("population", self.population, 2)
        require_count("improvement_rounds", self.improvement_rounds, 0)
        min_pool_size = require_count("reference_set_1", self.reference_set_1, 2)
        min_pool_size += require_count("reference_set_2", self.reference_set_2)
        require_count("pool_size, to fill both reference sets,", self._pool_size, min_pool_size)
        require_flag("published", self.published)
        get_operator_settings(self)

    @property
    def _pool_size(self) -> int:
        return self.reference_set_1 + self.reference_set_2 if self.pool_size is None else self.pool_size

    @property
    def _archive_size(self) -> int:
        return int(self.population if self.published else min(self.population, MAX_ARCHIVE_SIZE))

    def batch_size(self, problem: Problem) -> int:
        return int(max(self._pool_size, self.population if self.batched else 1))

    def patience(self, problem: Problem) -> float:
        return problem.patience or max(super().patience(problem), 250 * self.population)

    def start(self, problem: Problem, seed: int, island: int, islands: int) -> AbYSSState:
        box, pool = Box.from_space(problem.space), int(self._pool_size)
        width = int(self.population) if self.batched else 1
        references = References(
            ReferenceSet.allocate(int(self.reference_set_1), problem),
            ReferenceSet.allocate(int(self.reference_set_2), problem),
            last_distance=np.zeros(1),
            scale=1.0 / np.where(box.width > 0, box.width, 1.0),
        )
        scalars = record(
            **get_operator_settings(self, problem.space.size),
            **dict.fromkeys(
                ("size", "evaluated_count", "improved_count", "round", "generated_count", "restarts"), 0
            ),
            pool_size=pool,
            batch_size=width,
            rounds=int(self.improvement_rounds),
            batched=bool(self.batched),
            is_pool=False,
            started=False,
        )
        queue = Solutions.blank(2 * pool + width, problem)
        bin_counts = np.zeros((len(box.width), BIN_COUNT), np.int64)
        size, space = int(self.population), problem.space
        has_external = not self.published and (self._archive_size < size or space.coding.integer.any())
        archive = Archive.allocate(self._archive_size, space, problem.objectives)
        external = ExternalPopulation.allocate(size if has_external else 0, space, problem.objectives)
        return AbYSSState(archive, references, queue, bin_counts, box, rng.stream(seed), scalars, external)

    def front(self, state: AbYSSState) -> Solutions:
        if self._archive_size < self.population:
            return state.external.select_front()
        # The published result is the archive alone, which may lack the best points found last.
        archive, fittest = deepcopy(state.archive), state.references.fittest
        pending = state.queue.take(slice(state.scalars[0]["evaluated_count"]))
        _archive_points(archive, Solutions.join([fittest.members.take(slice(fittest.size[0])), pending]))
        return state.external.complete_front(archive.get_solutions())

    def report(self, state: AbYSSState) -> dict[str, int]:
        return {"restarts": int(state.scalars[0]["restarts"])}
