"""Track a cluster's workers without blocking the caller."""

import asyncio
import contextlib
import logging
import os
import socket
import time
from typing import Any

import dask.config
from dask.utils import parse_timedelta

from dmeta.cluster import dask_compat
from dmeta.cluster.placement import WorkerResources
from dmeta.errors import ClusterError, InputError

DEFAULT_TIMEOUTS = {"silence": "10s", "worker-timeout": "20s", "queue-timeout": "2 days"}
MIN_POLL_SECONDS = 0.25
WORKER_STATUSES_PER_SECOND = 100
WARNING_DELAY_SECONDS = 2.0
# A longer interval between two updates means that this process was suspended.
SUSPENSION_SECONDS = 5.0

log = logging.getLogger("dmeta")


def get_timeout(name: str) -> float:
    """Return the Dask configuration value `dmeta.<name>` in seconds."""
    return parse_timedelta(dask.config.get(f"dmeta.{name}", DEFAULT_TIMEOUTS[name]))


def get_worker_resources(dask_worker: Any) -> WorkerResources:
    """Describe the worker in this process."""
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return WorkerResources(
        socket.gethostname(),
        frozenset(cpus),
        dask_compat.get_thread_count(dask_worker),
        (os.environ.get("SLURM_JOB_ID", ""), os.environ.get("SLURM_PROCID", "")),
        int(os.environ.get("SLURM_CPUS_PER_TASK", 0)),
    )


class WorkerRegistry:
    """Polls the scheduler on the client's event loop until it is closed."""

    def __init__(self, client: Any) -> None:
        if getattr(client, "status", None) != "running" or client.asynchronous:
            raise InputError(f"client must be a running, synchronous distributed.Client, not {client!r}.")
        self.client = client
        self.workers: dict[str, dask_compat.WorkerStatus] = {}
        self._started_jobs: set[str] = set()
        self._last_reply_time = self._last_busy_time = self._last_update_time = time.monotonic()
        self._has_warned = False
        self._job_monitor = getattr(client.cluster, "job_monitor", None)  # of `slurm_cluster`
        self._polling = asyncio.run_coroutine_threadsafe(
            self._poll_scheduler(), dask_compat.get_event_loop(client)
        )

    async def _poll_scheduler(self) -> None:
        while True:
            with contextlib.suppress(OSError, AttributeError, RuntimeError):
                self.workers = await dask_compat.fetch_worker_statuses(self.client)
                self._last_reply_time = time.monotonic()
                self._started_jobs |= set(getattr(self.client.cluster, "observed", ()))
            if self._job_monitor is not None:
                self._job_monitor.request_workers()
            await asyncio.sleep(max(MIN_POLL_SECONDS, len(self.workers) / WORKER_STATUSES_PER_SECOND))

    @property
    def is_scheduler_responsive(self) -> bool:
        reply_age = time.monotonic() - self._last_reply_time
        return self.client.status == "running" and reply_age < get_timeout("silence")

    def describe_paused_workers(self) -> str:
        """Return a sentence to append to a message, or "" if no worker is paused."""
        count = sum(status.is_paused for status in self.workers.values())
        return f" Dask has paused {count} worker(s) near their memory_limit." if count else ""

    def update_idle_timeout(self, is_busy: bool) -> str | None:
        """Return the stop reason once `is_busy` has been False for `dmeta.worker-timeout`."""
        now, is_responsive = time.monotonic(), self.is_scheduler_responsive
        if is_busy or now - self._last_update_time > SUSPENSION_SECONDS:
            self._last_busy_time, self._has_warned = now, False
        self._last_update_time, idle_seconds = now, now - self._last_busy_time
        if idle_seconds > WARNING_DELAY_SECONDS and is_responsive and not self._has_warned:
            log.warning("Waiting for workers.%s", self.describe_paused_workers())
            self._has_warned = True
        timeout = get_timeout(
            "queue-timeout" if is_responsive and self._has_queued_jobs() else "worker-timeout"
        )
        if idle_seconds <= timeout and self.client.status != "closed":
            return None
        return "workers_lost" if is_responsive else "scheduler_lost"

    def _has_queued_jobs(self) -> bool:
        """Raise ClusterError if the Slurm jobs have all failed before any served this run."""
        if (monitor := self._job_monitor) is None:
            return bool(set(getattr(self.client.cluster, "plan", ())) - self._started_jobs)
        if monitor.failure and not self._started_jobs and not self.workers:
            raise ClusterError(monitor.failure)
        return monitor.expects_workers

    def close(self) -> None:
        self._polling.cancel()
