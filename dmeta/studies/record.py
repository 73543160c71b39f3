"""Run one job of a study, and reduce each result to a record."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from dmeta.errors import ClusterError
from dmeta.optimize import select_executor
from dmeta.runtime.result import RunResult
from dmeta.runtime.run import Run
from dmeta.storage.study import Record
from dmeta.studies.design import Design, Job, add_budget_label
from dmeta.studies.run_checkpoints import RunCheckpoints


def run_job(
    design: Design,
    job: Job,
    threads: int | None,
    client: Any = None,
    is_cancelled: Callable[[], bool] = lambda: False,
    checkpoints: RunCheckpoints | None = None,
) -> Iterator[Record]:
    """Yield a record for each budget of `job`. `threads` applies if the study does not set it.

    Raise KeyboardInterrupt if the run is interrupted, and ClusterError if it loses its cluster.
    """
    run: Run | None = None
    for index, budget in enumerate(job.budgets):
        cell = add_budget_label(job.cell, budget)
        try:
            config = design.build_config(cell, threads)
            checkpoint = None if checkpoints is None else checkpoints.open_checkpoint(cell)
            resumed = None if checkpoint is None else checkpoint.resume_run(config, client)
            run = resumed or (Run.start(config) if run is None else run.extend_budget(budget))
            result = run.execute(select_executor(client), False, checkpoint, is_cancelled)
        except Exception as error:
            has_crashed_workers = run is not None and any(i.counters["recoveries"] for i in run.islands)
            if isinstance(error, ClusterError) and not has_crashed_workers:
                raise  # it would fail every other run too
            yield from make_failure_records(
                Job(job.cell, job.budgets[index:]), f"{type(error).__name__}: {error}"
            )
            return
        stop_reason = result.attributes["stop_reason"]
        if stop_reason in ("interrupted", "terminated"):
            raise KeyboardInterrupt
        if stop_reason in ("workers_lost", "scheduler_lost"):
            raise ClusterError(f"The study stopped early ({stop_reason.replace('_', ' ')}).")
        yield Record(cell, _extract_variables(result, run))


def make_failure_records(job: Job, message: str) -> list[Record]:
    variables = {"failed": ((), True), "error": ((), message), "stop_reason": ((), "error")}
    return [Record(add_budget_label(job.cell, budget), dict(variables)) for budget in job.budgets]


def _extract_variables(result: RunResult, run: Run) -> dict[str, Any]:
    variables = {
        name: ((dims,) if isinstance(dims, str) else dims, values)
        for name, (dims, values) in result.variables.items()
        if name not in ("worker", "threads", "recoveries")
    }
    attributes, f = result.attributes, variables["f"][1]
    evaluations = variables["evaluations"][1]
    at_target = [island.stop_reason == "target" for island in run.islands]
    scalars = {
        **{
            name: variables[name][1].sum()
            for name in ("evaluations", "received", "failures", "search_seconds")
        },
        **{name: attributes[name] for name in ("seconds", "seed", "stop_reason")},
        "iterations": variables["iterations"][1].max(),
        "island_evaluations": evaluations[at_target].min() if any(at_target) else evaluations.max(),
        "best": f[0, 0] if attributes["feasible"] and f.shape[1] == 1 else np.nan,
        "feasible": bool(attributes["feasible"]),
        "hit": any(at_target),
        "finished": True,
        "failed": False,
        "error": "",
    }
    return (
        variables
        | _merge_histories(variables, run.config.problem.signs)
        | {name: ((), value) for name, value in scalars.items()}
    )


def _merge_histories(variables: dict[str, Any], signs: np.ndarray) -> dict[str, Any]:
    """Merge the histories of the islands, assuming that all evaluate at the same rate."""
    f, counts = variables["history_f"][1] * signs, variables["history_evaluations"][1]
    islands, total = len(counts), variables["evaluations"][1].sum()
    order = np.argsort(counts, axis=None, kind="stable")[: np.isfinite(counts).sum()]
    best = np.minimum.accumulate(f.reshape(-1, f.shape[2])[order])
    is_retained = np.ones(len(best), bool)
    is_retained[1:-1] = (best[1:-1] < best[:-2]).any(axis=1)
    # Every history ends at the run's final time, even if its island stopped early: take the suffix minimum.
    seconds = np.minimum.accumulate(variables["history_seconds"][1].ravel()[order][::-1])[::-1]
    axes = {
        "history_evaluations": np.minimum(counts.ravel()[order] * islands, total),
        "history_iterations": np.maximum.accumulate(variables["history_iterations"][1].ravel()[order]),
        "history_seconds": seconds,
    }
    merged = {name: (("record",), values[is_retained]) for name, values in axes.items()}
    return merged | {"history_f": (("record", "objective"), best[is_retained] * signs)}
