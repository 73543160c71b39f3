"""Run independent jobs on a cluster's workers."""

import asyncio
import concurrent.futures
import functools
import queue
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from dmeta.cluster import dask_compat
from dmeta.cluster.entry import WorkerInterrupt, make_portable_error, submit_task
from dmeta.cluster.membership import WorkerRegistry, get_timeout, get_worker_resources
from dmeta.cluster.messages import deserialize_user_code, serialize_user_code
from dmeta.cluster.placement import JobRequirements, WorkerResources, has_capacity
from dmeta.cluster.retry import HeartbeatMonitor, RetryPolicy
from dmeta.errors import ClusterError, DmetaError

# A task costs the cluster milliseconds, so short jobs are sent in batches of about this duration.
BATCH_SECONDS = 0.5
MAX_BATCH_GROWTH = 8


class JobResult(NamedTuple):
    """The return value of the job `job_index`, or its exception."""

    job_index: int
    value: Any = None
    error: DmetaError | None = None


class _Batch(NamedTuple):
    job_indices: list[int]
    address: str
    requirements: JobRequirements


class TaskPool:
    """Call `function(job)` for each of `jobs` on the workers of `client`, and survive lost workers.

    Use it in a `with` block and iterate over it. Each job gives one result, in order of completion, with
    the fields `job_index`, `value` and `error`. `error` is a `DmetaError` if the job raised an exception or
    kept losing its worker. A job can run more than once. Iteration raises `ClusterError` if the cluster is
    lost. `get_requirements(job)` returns the job's thread count, and whether it needs its CPUs exclusively.
    """

    def __init__(
        self,
        client: Any,
        function: Callable[[Any], Any],
        jobs: Sequence[Any],
        get_requirements: Callable[[Any], tuple[int, bool] | JobRequirements] | None = None,
    ) -> None:
        self._client, self._jobs = client, jobs
        self._get_requirements = get_requirements or (lambda job: JobRequirements())
        self._serialized_function = serialize_user_code(function)
        self._unfinished, self._pending = set(range(len(jobs))), deque(range(len(jobs)))
        self._running: dict[Any, _Batch] = {}  # by future
        self._duplicated: set[Any] = set()  # futures whose jobs are pending again
        self._completed: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self._resource_requests: dict[str, concurrent.futures.Future[None]] = {}
        self._resources: dict[str, WorkerResources] = {}
        self._heartbeat_times: dict[str, float] = {}
        self._retry_policy, self._heartbeats = RetryPolicy(), HeartbeatMonitor(get_timeout("silence"))
        self._batch_size = 1
        self._registry = WorkerRegistry(client)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._registry.close()
        for request in self._resource_requests.values():
            request.cancel()
        for future in self._running:
            future.release()

    def __iter__(self) -> Iterator[JobResult]:
        while not self.is_finished:
            yield from self.poll_results()

    @property
    def is_finished(self) -> bool:
        """Whether the result of every job has been returned."""
        return not self._unfinished

    def poll_results(self) -> list[JobResult]:
        """Wait at most 0.1 s, and return the new results."""
        workers, results = self._registry.workers, list[JobResult]()
        # A silent worker that the scheduler lists may be in an objective that holds the GIL.
        may_be_busy = any(status.is_executing or not status.is_paused for status in workers.values())
        if reason := self._registry.update_idle_timeout(
            may_be_busy and self._registry.is_scheduler_responsive
        ):
            paused = self._registry.describe_paused_workers()
            raise ClusterError(f"The jobs stopped early ({reason.replace('_', ' ')}).{paused}")
        available = self._get_available_workers(workers)
        for future, batch in list(self._running.items()):
            if batch.address not in workers:
                results += self._retry_batch(future)
            elif batch.address not in available and future not in self._duplicated:
                # The worker may recover, so its task keeps running and the first result counts.
                self._duplicated.add(future)
                self._pending.extend(batch.job_indices)
        self._submit_batches(available)
        try:
            future = self._completed.get(timeout=0.1 if self._running else 0.01)
        except queue.Empty:
            return results
        if future in self._running:
            results += self._collect_batch(future)
            self._submit_batches(available)
        return results

    def _get_available_workers(self, workers: dict[str, dask_compat.WorkerStatus]) -> list[str]:
        now, loop = time.monotonic(), dask_compat.get_event_loop(self._client)
        for address, status in workers.items():
            if self._heartbeat_times.get(address) != status.heartbeat_time:
                self._heartbeat_times[address] = status.heartbeat_time
                self._heartbeats.record_heartbeat(address, now)
                request = self._resource_requests.get(address)
                if address not in self._resources and (request is None or request.done()):
                    coroutine = _fetch_resources(self._client, address, self._resources)
                    self._resource_requests[address] = asyncio.run_coroutine_threadsafe(coroutine, loop)
        return [
            address
            for address, status in workers.items()
            if address in self._resources
            and not status.is_paused
            and self._heartbeats.is_responsive(address, now)
        ]

    def _submit_batches(self, addresses: Sequence[str]) -> None:
        for address in addresses:
            while (requirements := self._peek_requirements()) and has_capacity(
                address,
                requirements,
                [
                    (batch.address, batch.requirements)
                    for batch in self._running.values()
                    if batch.address in addresses
                ],
                self._resources,
            ):
                # Batches shrink toward the end, so that the workers finish together.
                size = min(self._batch_size, 1 + len(self._pending) // (2 * len(addresses)))
                indices = [self._pending.popleft()]
                # A retried job runs alone on its worker, which isolates one that crashes its worker.
                while len(indices) < size and self._peek_requirements() == requirements:
                    if any(map(self._retry_policy.is_retry, (indices[0], self._pending[0]))):
                        break
                    indices.append(self._pending.popleft())
                jobs = serialize_user_code([(index, self._prepare_job(index)) for index in indices])
                key = f"dmeta-jobs-{uuid.uuid4().hex}"
                future = submit_task(
                    self._client, _run_batch, self._serialized_function, jobs, key=key, worker=address
                )
                self._running[future] = _Batch(indices, address, requirements)
                future.add_done_callback(self._completed.put)

    def _prepare_job(self, index: int) -> Any:
        return self._jobs[index]

    def _peek_requirements(self) -> JobRequirements | None:
        """Return the requirements of the next pending job, or None if there is none."""
        while self._pending and self._pending[0] not in self._unfinished:
            self._pending.popleft()
        if not self._pending:
            return None
        index = self._pending[0]
        requirements = JobRequirements(*self._get_requirements(self._jobs[index]))
        if self._retry_policy.is_retry(index):
            return JobRequirements(requirements.thread_count, is_exclusive=True)
        return requirements

    def _collect_batch(self, future: Any) -> list[JobResult]:
        try:
            serialized_results, seconds = future.result(timeout=self._heartbeats.timeout)
        except WorkerInterrupt:
            raise KeyboardInterrupt from None
        except DmetaError:
            raise
        except Exception:
            return self._retry_batch(future)
        results = deserialize_user_code(serialized_results)
        size = min(BATCH_SECONDS * len(results) / seconds, MAX_BATCH_GROWTH * self._batch_size)
        self._batch_size = max(1, int(size))
        return self._finish_batch(future, results)

    def _retry_batch(self, future: Any) -> list[JobResult]:
        failures = []
        for index in self._running[future].job_indices:
            try:
                self._retry_policy.record_loss(index, "The run")
            except ClusterError as error:
                failures.append(JobResult(index, error=error.with_traceback(None)))
        return self._finish_batch(future, failures)

    def _finish_batch(self, future: Any, results: list[JobResult]) -> list[JobResult]:
        """Return those of `results` that are new, and queue the other jobs of the batch again."""
        results = [result for result in results if result.job_index in self._unfinished]
        self._unfinished -= {result.job_index for result in results}
        batch = self._running.pop(future)
        if future not in self._duplicated:
            self._pending.extendleft(reversed(batch.job_indices))
        self._duplicated.discard(future)
        future.release()
        return results


async def _fetch_resources(client: Any, address: str, resources: dict[str, WorkerResources]) -> None:
    replies = await client.run(_serialize_resources, workers=[address], on_error="ignore")
    if address in replies:
        resources[address] = deserialize_user_code(replies[address])


def _serialize_resources(dask_worker: Any) -> bytes:
    return serialize_user_code(get_worker_resources(dask_worker))


_load_function = functools.lru_cache(maxsize=1)(deserialize_user_code)


def _run_batch(serialized_function: bytes, serialized_jobs: bytes) -> tuple[bytes, float]:
    """Run jobs for at most about twice `BATCH_SECONDS`. Return their results and the seconds taken."""
    function, is_cancelled = _load_function(serialized_function), dask_compat.make_cancellation_check()
    start_time, results = time.perf_counter(), []
    for index, job in deserialize_user_code(serialized_jobs):
        try:
            results.append(JobResult(index, function(job)))
        except KeyboardInterrupt:
            raise
        except BaseException as error:
            results.append(JobResult(index, error=make_portable_error(error)))
        if is_cancelled() or time.perf_counter() - start_time > 2 * BATCH_SECONDS:
            break
    return serialize_user_code(results), time.perf_counter() - start_time
