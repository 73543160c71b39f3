"""Run a study's jobs on a cluster's workers."""

import copy
import dataclasses
import functools
import logging
import uuid
from collections.abc import Generator, Mapping, Sequence
from pathlib import Path
from typing import Any

from numba.extending import is_jitted

from dmeta.cluster.dask_compat import get_thread_count, get_worker, make_cancellation_check
from dmeta.cluster.placement import JobRequirements
from dmeta.cluster.resumable_pool import JobContext, ResumableTaskPool
from dmeta.evaluation.process import SUPPORTS_CHILD_PROCESSES
from dmeta.problem import Problem
from dmeta.storage.study import Cell, Record
from dmeta.studies.design import Design, Job, add_budget_label
from dmeta.studies.record import make_failure_records, run_job
from dmeta.studies.run_checkpoints import CheckpointFiles, RunCheckpoints

# A faster objective loses more in calling a child process than it gains from running in parallel.
FAST_EVALUATION_SECONDS = 50e-6

log = logging.getLogger("dmeta")


def run_jobs_on_cluster(
    design: Design, jobs: Sequence[Job], client: Any, checkpoints: RunCheckpoints | None
) -> Generator[Record | None]:
    """Yield records as runs finish, and None at intervals, so that the caller can show progress."""
    runner = _JobRunner(design, {} if checkpoints is None else checkpoints.signatures)
    releases_gil = all(is_jitted(entry.ask) for listed in design.algorithms.values() for entry in listed)
    warn_once = functools.cache(log.warning)

    def get_requirements(job: Job) -> JobRequirements:
        """A run whose duration is measured or limited has exclusive use of its CPUs."""
        is_timed = any(design.get_setting(job.cell, name) is not None for name in ("max_seconds", "target"))
        thread_count = design.get_setting(job.cell, "threads") or 1
        return JobRequirements(thread_count, is_timed, releases_gil and SUPPORTS_CHILD_PROCESSES)

    def load_state(job: Job) -> CheckpointFiles:
        return {} if checkpoints is None else checkpoints.read_files(_list_cells(job))

    def save_state(files: CheckpointFiles) -> None:
        if checkpoints is not None:
            try:
                checkpoints.write_files(files)
            except OSError as error:
                warn_once(
                    "Cannot write to %s: %s. The study continues.", checkpoints.directory, error.strerror
                )

    with ResumableTaskPool(client, runner.run_job, jobs, get_requirements, load_state, save_state) as pool:
        while not pool.is_finished:
            for index, records, error in pool.poll_results():
                yield from records if error is None else make_failure_records(jobs[index], str(error))
            yield None


def _list_cells(job: Job) -> list[Cell]:
    return [add_budget_label(job.cell, budget) for budget in job.budgets]


@dataclasses.dataclass
class _JobRunner:
    """A worker's copy of the study, which all its jobs share."""

    design: Design
    signatures: Mapping[str, Any]
    _isolated_problems: dict[str, Problem] = dataclasses.field(default_factory=dict)
    _fast_labels: set[str] = dataclasses.field(default_factory=set)

    def run_job(self, job: Job, context: JobContext) -> list[Record]:
        design, label = self.design, job.cell["problem"]
        if self._needs_child_process(job, context):
            design = dataclasses.replace(design, problems={label: self._get_isolated_problem(label)})
        checkpoints = RunCheckpoints(Path(get_worker().local_directory, uuid.uuid4().hex), self.signatures)
        read_files = functools.partial(copy.copy(checkpoints).read_files, _list_cells(job))
        checkpoints.on_save = lambda: context.publish_state(read_files())
        try:
            checkpoints.write_files(context.state)
            records = list(run_job(design, job, 1, None, make_cancellation_check(), checkpoints))
        finally:
            checkpoints.delete_files()
        values = {name: value for name, (_, value) in records[-1].variables.items()}
        if (
            not values["failed"]
            and values["search_seconds"] < FAST_EVALUATION_SECONDS * values["evaluations"]
        ):
            self._fast_labels.add(label)
        return records

    def _needs_child_process(self, job: Job, context: JobContext) -> bool:
        """Return whether a Python objective may have to be ended, may crash, or would compete for the GIL."""
        problem = self.design.problems[label := job.cell["problem"]]
        is_timed = self.design.get_setting(job.cell, "target") is not None
        return (problem.needs_python and SUPPORTS_CHILD_PROCESSES) and (
            problem.timeout is not None
            or self.design.get_setting(job.cell, "max_seconds") is not None
            or context.has_lost_workers
            or (get_thread_count(get_worker()) > 1 and (is_timed or label not in self._fast_labels))
        )

    def _get_isolated_problem(self, label: str) -> Problem:
        if label not in self._isolated_problems:
            problem = copy.copy(self.design.problems[label])
            problem.evaluator = evaluator = problem.build_process_evaluator()
            evaluator.delays_close = True
            self._isolated_problems[label] = problem
        return self._isolated_problems[label]
