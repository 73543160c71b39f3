"""Watch the jobs of a Slurm cluster, report those that fail, and replace those that end."""

import asyncio
import contextlib
import functools
import logging
import math
import os
import re
import subprocess
import time
from pathlib import Path
from typing import Any, Self

from dask_jobqueue.slurm import SLURMJob
from distributed.deploy import ProcessInterface

from dmeta.cluster import dask_compat
from dmeta.errors import ClusterError

#: A job is not submitted again after this many consecutive failures.
MAX_FAILURES = 3
#: A job has failed if its worker was connected for less than this.
MIN_CONNECTED_SECONDS = 5.0
POLL_SECONDS = 0.5
MAX_QUERY_INTERVAL_SECONDS = 30.0
RESUBMIT_DELAY_SECONDS = 30.0  # after sbatch has refused a job
RECONNECT_TIMEOUT_SECONDS = 120.0  # for a job that runs on without its worker
DEMAND_SECONDS = 5.0
WARNING_INTERVAL_SECONDS = 60.0
COMMAND_TIMEOUT_SECONDS = 60.0
LOG_LINE_COUNT = 20
ENDED_STATES = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "COMPLETING", "DEADLINE", "FAILED", "NODE_FAIL"}
ENDED_STATES |= {"OUT_OF_MEMORY", "PREEMPTED", "TIMEOUT"}

log, scheduler_log = logging.getLogger("dmeta"), logging.getLogger("distributed.scheduler")


class ReplaceableJob(SLURMJob):
    """A worker's job, which can be submitted again. `job_id` is None while it has none."""

    job_id: str | None
    failure: str | None = None
    failure_count = 0
    resubmit_time = 0.0
    #: The first and the latest time at which its worker was connected.
    connected_period: tuple[float, float] | None = None

    @property
    def is_on_other_cluster(self) -> bool:
        """Whether squeue does not list it."""
        return bool(re.search(r"#SBATCH\s+(-M|--clusters?\b)", self.job_header))

    async def start(self) -> None:
        self.connected_period = None
        try:
            await super().start()
        except (RuntimeError, ValueError, OSError) as error:
            self.record_failure(f"sbatch did not accept the job: {str(error).split('stderr:')[-1].strip()}")
            self.resubmit_time = time.monotonic() + RESUBMIT_DELAY_SECONDS * self.failure_count
            await ProcessInterface.start(self)

    async def resubmit(self) -> None:
        async with self.lock:
            if self.status.name == "running":
                await self.start()

    async def cancel(self) -> None:
        with contextlib.suppress(OSError):
            await super().close()
        self.job_id = None

    async def close(self) -> None:
        async with self.lock:
            await self.cancel()
            await ProcessInterface.close(self)

    def record_failure(self, message: str) -> None:
        self.failure, self.failure_count = message, self.failure_count + 1

    async def read_log(self) -> str:
        """Return the path and the last lines of the job's standard error."""
        description = await _run_command("scontrol", "show", "job", str(self.job_id)) or ""
        match = re.search(r"StdErr=(.+)", description)
        path = Path(re.sub("%[jJ]", str(self.job_id), match[1] if match else "slurm-%j.out"))
        try:
            lines = (await asyncio.to_thread(path.read_text, errors="replace")).splitlines()
        except OSError as error:
            return f"Its log, {path}, cannot be read: {error.strerror}."
        if not lines:
            return f"Its log, {path}, is empty."
        return "\n".join([f"Its log, {path}, ends with:", *lines[-LOG_LINE_COUNT:]])


class JobMonitor:
    """Runs on the event loop of `cluster` during a `with` block."""

    def __init__(self, cluster: Any) -> None:
        self._cluster = cluster
        self._demand_time = self._query_time = self._warning_time = -math.inf
        self._change_time = time.monotonic()
        self._waiting_ids: set[str | None] = set()
        self._states: dict[str, str] = {}
        self._expects_workers = True

    def __enter__(self) -> Self:
        loop = dask_compat.get_event_loop(self._cluster)
        self._monitoring = asyncio.run_coroutine_threadsafe(self._monitor_jobs(), loop)
        scheduler_log.addFilter(_is_unexpected)
        return self

    def __exit__(self, *exception: object) -> None:
        self._monitoring.cancel()
        scheduler_log.removeFilter(_is_unexpected)

    @property
    def _jobs(self) -> list[ReplaceableJob]:
        return list(self._cluster.workers.values())

    @property
    def failure(self) -> str | None:
        """The latest failure, once no job is left to submit."""
        jobs = self._jobs
        if jobs and all(job.job_id is None and job.failure_count >= MAX_FAILURES for job in jobs):
            return f"Every Slurm job failed {MAX_FAILURES} times in a row. {jobs[-1].failure}"
        return None

    @property
    def expects_workers(self) -> bool:
        """Whether a job without a worker is queued, is starting or will be replaced."""
        return self._expects_workers

    def request_workers(self) -> None:
        """Have ended jobs replaced for the next seconds. An idle cluster does not renew its allocation."""
        self._demand_time = time.monotonic()

    def submit_jobs(self, job_count: int) -> None:
        """Submit the first jobs. Raise ClusterError if sbatch accepts none."""
        self._cluster.scale(jobs=job_count)
        self._cluster.sync(self._wait_for_submissions)
        refused = [job for job in self._jobs if job.job_id is None]
        if len(refused) == job_count:
            raise ClusterError(refused[0].failure)
        if refused:
            self._warn_of_failure(refused[0])

    def cancel_jobs(self) -> None:
        async def close_jobs() -> None:
            await self._wait_for_submissions()
            await asyncio.gather(*(job.close() for job in self._jobs))

        self._cluster.sync(close_jobs, callback_timeout=COMMAND_TIMEOUT_SECONDS)

    async def _wait_for_submissions(self) -> None:
        await self._cluster

    async def _monitor_jobs(self) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            now, scheduler = time.monotonic(), self._cluster.scheduler
            names = {str(worker.name) for worker in scheduler.workers.values()}
            names |= {name.rpartition("-")[0] for name in names}  # with `processes`, they have a suffix
            for job in self._jobs:
                if job.name in names:
                    job.connected_period = ((job.connected_period or [now])[0], now)
            waiting = [job for job in self._jobs if job.name not in names]
            self._expects_workers = any(job.job_id or job.failure_count < MAX_FAILURES for job in waiting)
            await self._check_waiting_jobs([job for job in waiting if job.job_id], now)
            has_demand = now - self._demand_time < DEMAND_SECONDS or bool(scheduler.tasks)
            for job in self._jobs:
                is_due = job.job_id is None and job.failure_count < MAX_FAILURES and now >= job.resubmit_time
                if is_due and (has_demand or job.failure_count):
                    await asyncio.shield(job.resubmit())  # else a job could be submitted but not recorded
                    if job.job_id is None:
                        self._warn_of_failure(job)

    async def _check_waiting_jobs(self, jobs: list[ReplaceableJob], now: float) -> None:
        """Query the jobs that have no worker, less often the longer nothing has changed."""
        if (waiting_ids := {job.job_id for job in jobs}) != self._waiting_ids:
            self._waiting_ids, self._change_time = waiting_ids, now
        interval = min(2 * POLL_SECONDS + (now - self._change_time) / 10, MAX_QUERY_INTERVAL_SECONDS)
        if not jobs or now - self._query_time < interval:
            return
        self._query_time = now
        output = await _run_command("squeue", "--noheader", "--all", "--me", "--states=all", "--format=%i %T")
        if output is None:
            return
        listed = dict(re.findall(r"(\S+) (\S+)", output))
        states = {str(job.job_id): listed.get(str(job.job_id), "") for job in jobs}
        if states != self._states:
            self._states, self._change_time = states, now
        for job in jobs:
            state, period = states.get(str(job.job_id)), job.connected_period
            is_stuck = state == "RUNNING" and period and now - period[1] > RECONNECT_TIMEOUT_SECONDS
            is_missing = state == "" and (period or not job.is_on_other_cluster)
            if is_missing or state in ENDED_STATES or is_stuck:
                await self._end_job(job, state or "not listed")
            elif state != "RUNNING" and period is not None:  # Slurm has requeued or suspended it
                job.connected_period = (period[0], now)

    async def _end_job(self, job: ReplaceableJob, state: str) -> None:
        period = job.connected_period
        if period is not None and period[1] - period[0] >= MIN_CONNECTED_SECONDS:
            job.failure_count = 0
            await job.cancel()
        else:
            cause = f"ended ({state}) {'just after' if period else 'before'} its worker connected"
            job.record_failure(f"The Slurm job {job.job_id} {cause}. {await job.read_log()}")
            await job.cancel()
            self._warn_of_failure(job)

    def _warn_of_failure(self, job: ReplaceableJob) -> None:
        if self.failure or time.monotonic() - self._warning_time > WARNING_INTERVAL_SECONDS:
            self._warning_time = time.monotonic()
            log.warning("%s\nA job is given up after %d failures in a row.", job.failure, MAX_FAILURES)


def _is_unexpected(record: logging.LogRecord) -> bool:
    """Dask logs an error for each call that is in progress when a job reaches its time limit."""
    return not str(record.msg).startswith("broadcast to")


async def _run_command(*command: str) -> str | None:
    """Return the output of a Slurm query, or None if it fails, as it does while the controller is busy."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("SQUEUE_")}
    options = {"capture_output": True, "text": True, "errors": "replace", "env": environment}
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        run = functools.partial(subprocess.run, command, check=True, timeout=COMMAND_TIMEOUT_SECONDS)
        return (await asyncio.to_thread(run, **options)).stdout
    return None
