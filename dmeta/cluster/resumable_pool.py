"""A task pool whose jobs continue from their latest state after losing a worker."""

import asyncio
import concurrent.futures
import functools
import time
import uuid
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dmeta.cluster import dask_compat
from dmeta.cluster.messages import deserialize_message, serialize_message
from dmeta.cluster.task_pool import JobResult, TaskPool

MIN_FETCH_SECONDS = 1.0
FETCHES_PER_SECOND = 20  # from all workers together

# On a worker: the states that the driver has not fetched, by pool id and job index.
_published_states: dict[tuple[bytes, int], Any] = {}


class JobContext(NamedTuple):
    """What a job on a worker knows of its pool."""

    pool_id: bytes
    job_index: int
    state: Any
    has_lost_workers: bool

    def publish_state(self, state: Any) -> None:
        """Offer `state` to the driver. Call this only after progress, since it resets the retry limit."""
        _published_states[self.pool_id, self.job_index] = state


class ResumableTaskPool(TaskPool):
    """Calls `function(job, context)`. States travel through the driver, so no shared disk is required.

    `load_state(job)` returns a job's first state, and `save_state(state)` receives each later one.
    """

    def __init__(
        self,
        client: Any,
        function: Callable[[Any, JobContext], Any],
        jobs: Sequence[Any],
        get_requirements: Callable[[Any], Any],
        load_state: Callable[[Any], Any],
        save_state: Callable[[Any], None],
    ) -> None:
        super().__init__(client, functools.partial(_run_job, function), jobs, get_requirements)
        self._load_state, self._save_state = load_state, save_state
        self._id = uuid.uuid4().bytes
        self._states: dict[int, Any] = {}
        self._fetched_states: deque[tuple[int, Any]] = deque()
        self._state_requests: dict[str, concurrent.futures.Future[None]] = {}
        self._next_fetch_time = time.monotonic() + MIN_FETCH_SECONDS

    def __exit__(self, *exception: object) -> None:
        for request in self._state_requests.values():
            request.cancel()
        super().__exit__(*exception)

    def poll_results(self) -> list[JobResult]:
        while self._fetched_states:
            index, state = self._fetched_states.popleft()
            if index in self._unfinished:
                self._states[index] = state
                self._retry_policy.record_progress(index)
                self._save_state(state)
        if time.monotonic() >= self._next_fetch_time:
            self._request_states({batch.address for batch in self._running.values()})
        results = super().poll_results()
        for result in results:
            self._states.pop(result.job_index, None)
        return results

    def _prepare_job(self, index: int) -> Any:
        job = self._jobs[index]
        state = self._states[index] if index in self._states else self._load_state(job)
        return job, JobContext(self._id, index, state, self._retry_policy.has_losses)

    def _request_states(self, addresses: set[str]) -> None:
        self._next_fetch_time = time.monotonic() + max(MIN_FETCH_SECONDS, len(addresses) / FETCHES_PER_SECOND)
        loop = dask_compat.get_event_loop(self._client)
        for address in addresses:
            if address not in self._state_requests or self._state_requests[address].done():
                coroutine = self._fetch_states(address)
                self._state_requests[address] = asyncio.run_coroutine_threadsafe(coroutine, loop)

    async def _fetch_states(self, address: str) -> None:
        replies = await self._client.run(_take_states, self._id, workers=[address], on_error="ignore")
        if address in replies:
            self._fetched_states.extend(deserialize_message(replies[address]))


def _run_job(function: Callable[[Any, JobContext], Any], arguments: tuple[Any, JobContext]) -> Any:
    job, context = arguments
    try:
        return function(job, context)
    finally:
        _published_states.pop((context.pool_id, context.job_index), None)


def _take_states(pool_id: bytes) -> bytes:
    keys = [key for key in list(_published_states) if key[0] == pool_id]
    states = [(key[1], _published_states.pop(key, None)) for key in keys]
    return serialize_message([(index, state) for index, state in states if state is not None])
