"""Decide which worker runs what. These functions do no I/O."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple


class WorkerResources(NamedTuple):
    host: str
    cpus: frozenset[int]  # the CPU affinity, which other workers of the host may share
    thread_count: int  # Dask's `nthreads`
    slurm_task: tuple[str, ...] = ()  # job and rank, which other workers of the host may share
    slurm_cpu_count: int = 0  # of that task; 0 outside Slurm


class JobRequirements(NamedTuple):
    """What a job of a `TaskPool` needs. An exclusive job shares no CPU, nor a worker whose GIL it needs."""

    thread_count: int = 1
    is_exclusive: bool = False
    releases_gil: bool = False


def assign_islands[Worker](
    island_count: int, current: Mapping[int, Worker], workers: Sequence[Worker]
) -> dict[int, Worker]:
    """Assign each island that is not in `current` to the one of `workers` with the fewest islands."""
    loads, assigned = Counter(current.values()), dict[int, Worker]()
    for index in range(island_count if workers else 0):
        if index not in current:
            assigned[index] = min(workers, key=loads.__getitem__)
            loads[assigned[index]] += 1
    return assigned


def select_islands_to_move[Worker](current: Mapping[int, Worker], workers: Sequence[Worker]) -> list[int]:
    """Return islands whose reassignment evens out the number of islands on `workers`."""
    loads, selected = Counter(current.values()), list[int]()
    for index, worker in current.items():
        if (
            worker in workers
            and loads[worker] > loads[least_loaded := min(workers, key=loads.__getitem__)] + 1
        ):
            loads[worker] -= 1
            loads[least_loaded] += 1
            selected.append(index)
    return selected


def compute_thread_count(worker: WorkerResources, all_workers: Iterable[WorkerResources | None]) -> int:
    """Return the threads of `worker`, or its share of its Slurm task's CPUs if that is more.

    None stands for a worker that is still starting, and may belong to the same task.
    """
    sharing_count = sum(
        other is None or (other.host, other.slurm_task) == (worker.host, worker.slurm_task)
        for other in all_workers
    )
    return max(worker.thread_count, worker.slurm_cpu_count // sharing_count)


def has_capacity(
    address: str,
    job: JobRequirements,
    running: Sequence[tuple[str, JobRequirements]],
    resources: Mapping[str, WorkerResources],
) -> bool:
    """Return whether the worker `address` can start `job` beside the `running` (address, job) pairs."""
    worker = resources[address]
    local = [other for location, other in running if location == address]
    needs_own_worker = _is_any_exclusive(job, *local) and not all(j.releases_gil for j in (job, *local))
    if local and (needs_own_worker or _count_threads(job, *local) > worker.thread_count):
        return False
    competing = [
        other
        for location, other in running
        if resources[location].host == worker.host and resources[location].cpus & worker.cpus
    ]
    if competing and _is_any_exclusive(job, *competing):
        return _count_threads(job, *competing) <= len(worker.cpus)
    return True


def _is_any_exclusive(*jobs: JobRequirements) -> bool:
    return any(job.is_exclusive for job in jobs)


def _count_threads(*jobs: JobRequirements) -> int:
    return sum(job.thread_count for job in jobs)
