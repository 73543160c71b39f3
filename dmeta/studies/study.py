"""`study`: a grid of configurations times runs, as one Dataset."""

import contextlib
import json
import logging
import os
import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
import xarray

from dmeta.errors import ClusterError, DmetaError
from dmeta.files import claiming
from dmeta.progress import Progress
from dmeta.runtime.config import validate_seed
from dmeta.runtime.result import get_versions
from dmeta.stats.runs import get_score_signs
from dmeta.storage.study import FORMAT_VERSION, Record, StoreWriteError, StudyWriter, read_journal, read_study
from dmeta.studies.design import Design, Job, make_design
from dmeta.studies.record import run_job
from dmeta.studies.resume import merge_descriptions, update_signatures
from dmeta.studies.run_checkpoints import RunCheckpoints
from dmeta.studies.table import Table

log = logging.getLogger("dmeta")


def study(
    problems: Any,
    algorithms: Any = None,
    *,
    runs: int = 10,
    vary: Mapping[str, Sequence[Any]] | None = None,
    budgets: Sequence[int] | None = None,
    seed: int | None = None,
    client: Any = None,
    spread: Literal["runs", "islands"] = "runs",
    store: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    **settings: Any,
) -> xarray.Dataset:
    """Run every combination of problems, algorithms and varied settings `runs` times.

    Args:
        problems: One problem, a list, or a dict from name to problem. A list or dict becomes a dimension.
        algorithms: Likewise. None is the algorithm in `store`, or else each problem's default.
        runs: Independent runs of each configuration, along the dimension `run`.
        vary: Values for settings of `minimize` or of the algorithms. Each becomes a dimension.
        budgets: Values of `max_evaluations`, as the dimension `budget`. They are recorded from one run
            unless the algorithm plans by its budget.
        seed: With a run's labels, it gives that run's seed. None draws one, or takes the store's.
        client: A `distributed.Client` to distribute the runs over.
        spread: "runs" assigns each run, with all its islands, to one worker. "islands" executes one run
            at a time on the whole cluster, to measure scaling.
        store: A netCDF file that stores each run when it ends. Stored runs are not repeated.
        progress: As for `minimize`.
        **settings: Fixed settings of `minimize`. One may be a dict with an entry for each problem.

    A run that fails is marked `failed` and does not stop the others. Ctrl-C returns the finished runs.
    If the cluster is lost or `store` cannot be written, they are the `result` of the DmetaError.

    >>> import dmeta
    >>> ones = dmeta.Problem(lambda x: -x.sum(), dmeta.Binary(8))
    >>> study(ones, dmeta.AntColony(), runs=3, vary={"ants": [4, 8]}, target=-8).hit.sizes
    Frozen({'ants': 2, 'run': 3})
    """
    display = Progress(progress)
    path = None if store is None else Path(store).expanduser()
    with contextlib.nullcontext() if path is None else claiming(path):
        stored = read_study(path) if path is not None and path.exists() else None
        description = None if stored is None else json.loads(stored.attrs["design"])
        design = make_design(problems, algorithms, runs, vary or {}, budgets, spread, settings, description)
        runner = _StudyRunner(design, None if seed is None else validate_seed(seed), path, stored, client)
        error: DmetaError | None = None
        try:
            runner.run_jobs(client, display)
        except KeyboardInterrupt:
            log.warning("The study was interrupted. `finished` marks the runs that had ended.")
        except (ClusterError, StoreWriteError) as raised:
            error = raised
        try:
            runner.save_study()
        except StoreWriteError as raised:
            error = error or raised
    result = _assign_names(runner.build_dataset().isel(runner.table.get_label_indices(design.grid)), design)
    for dimension, argument in (("problem", problems), ("algorithm", algorithms)):
        if not isinstance(argument, Mapping | Sequence):
            result = result.squeeze(dimension)
    if error is not None:
        error.result = result
        raise error
    if failure_count := int(result["failed"].sum()):
        example = result["error"].values[result["failed"].values][0]
        log.warning("%d run(s) failed; see the study's `error`. The first: %s", failure_count, example)
    return result


class _StudyRunner:
    """Runs the unfinished jobs of a design, and adds their records to the table and the store."""

    def __init__(
        self, design: Design, seed: int | None, path: Path | None, stored: xarray.Dataset | None, client: Any
    ) -> None:
        self.design = design
        self.writer = None if path is None else StudyWriter(path)
        if path is not None and stored is not None:
            design.seed = int(stored.attrs["seed"]) if seed is None else seed
            self.description = merge_descriptions(stored, design, path)
            self.table = Table(design.grid, stored)
            self.table.replay_records(read_journal(path))
        else:
            design.seed = secrets.randbits(63) if seed is None else seed
            self.description, self.table = design.describe(), Table(design.grid)
        self.checkpoints: RunCheckpoints | None = None
        if path is not None:
            update_signatures(self.description, self.table.to_dataset(), design, path, client)
            self.checkpoints = RunCheckpoints(Path(f"{path}.runs"), self.description["signatures"])
            if not path.exists():
                self.checkpoints.delete_files()  # those of a deleted store
        self.jobs = list(design.iterate_jobs(self.table.is_finished))

    def run_jobs(self, client: Any, display: Progress) -> None:
        self.save_study()
        ended_count, total = 0, sum(len(job.budgets) for job in self.jobs)
        records = _generate_records(self.design, self.jobs, client, self.checkpoints)
        with display, contextlib.closing(records):
            for record in records:
                if record is not None:
                    ended_count += 1
                    self._store_record(record)
                display.update(lambda count=ended_count: (count / total, f"{count:,} of {total:,} runs"))  # type: ignore[misc]

    def _store_record(self, record: Record) -> None:
        self.table.add_record(record)
        if self.writer is not None:
            self.writer.append_record(record)
            if self.checkpoints is not None and not record.variables["failed"][1]:
                self.checkpoints.delete_files(record.cell)
            if self.writer.is_write_due:
                try:
                    self.save_study()
                except StoreWriteError as error:
                    log.warning("%s The study continues.", error)

    def build_dataset(self) -> xarray.Dataset:
        """Return all runs, including those of earlier calls."""
        return _confirm_hits(
            _assign_directions(self.table.to_dataset(), self.description), self.description
        ).assign_attrs(
            seed=self.design.seed,
            design=json.dumps(self.description),
            versions=get_versions(),
            format_version=FORMAT_VERSION,
        )

    def save_study(self) -> None:
        if self.writer is not None:
            dataset = self.build_dataset()
            has_all_problems = set(self.table.grid["problem"]) == set(self.design.problems)
            self.writer.write_study(_assign_names(dataset, self.design) if has_all_problems else dataset)


def _assign_directions(runs: xarray.Dataset, description: dict[str, Any]) -> xarray.Dataset:
    """Add the coordinate `maximize` if a problem maximises. Only for fronts does it vary by objective."""
    rows = [description["problems"][label].get("maximize", []) for label in runs["problem"].values]
    if not any(rows):
        return runs
    count = runs.sizes.get("objective", 1)
    flags = np.array([[*row, *[False] * count][:count] for row in rows])
    return runs.assign_coords(
        maximize=(("problem", "objective"), flags) if count > 1 else ("problem", flags[:, 0])
    )


def _confirm_hits(runs: xarray.Dataset, description: dict[str, Any]) -> xarray.Dataset:
    """Base `hit` on the confirmed value where there is one: a search may stop on a single noisy draw."""
    if "f_search" not in runs:
        return runs
    targets = [description["problems"][label].get("target") for label in runs["problem"].values]
    target = runs["target"] if "target" in runs.dims else xarray.Variable("problem", np.array(targets, float))
    signs = get_score_signs(runs)
    is_confirmed = runs["f_search"].notnull().any(["solution", "objective"])
    return runs.assign(hit=(runs["best"] * signs <= target * signs).where(is_confirmed, runs["hit"]))


def _generate_records(
    design: Design, jobs: Sequence[Job], client: Any, checkpoints: RunCheckpoints | None
) -> Any:
    if client is None or design.spread_islands:
        return (
            record for job in jobs for record in run_job(design, job, None, client, checkpoints=checkpoints)
        )
    from dmeta.studies.scheduling import run_jobs_on_cluster

    return run_jobs_on_cluster(design, jobs, client, checkpoints)


def _assign_names(study: xarray.Dataset, design: Design) -> xarray.Dataset:
    """Label the variables and the objectives, if all problems have the same names for them."""
    problems = design.problems.values()
    names = {
        "variable": {p.space.names for p in problems},
        "other_variable": {p.space.names for p in problems},
        "objective": {p.objective_names for p in problems},
        "constraint": {p.constraint_names for p in problems},
    }
    for dimension, choices in names.items():
        if dimension in study.dims:
            study = study.isel({dimension: slice(max(map(len, choices)))})
            if len(choices) == 1 and study.sizes[dimension] == len(*choices):
                study = study.assign_coords({dimension: list(*choices)})
    return study
