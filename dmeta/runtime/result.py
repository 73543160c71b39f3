"""Convert a run's final state to an xarray Dataset."""

import contextlib
import copy
import functools
import json
import logging
import platform
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from dmeta import rng
from dmeta.errors import ClusterError, ObjectiveError
from dmeta.evaluation.base import Evaluator, make_objective_error
from dmeta.evaluation.cache import list_row_keys
from dmeta.least_squares.uncertainty import estimate_uncertainty
from dmeta.problem import Problem
from dmeta.runtime.config import RunConfig
from dmeta.runtime.island import Island
from dmeta.runtime.island_state import EVALUATION, FIRST_OBJECTIVE, ITERATION, SECONDS
from dmeta.runtime.status import select_best_solutions
from dmeta.schema import to_json_value
from dmeta.solutions import Solutions

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 1
REPORTED_COUNTERS = (
    "evaluations",
    "iterations",
    "received",
    "failures",
    "recoveries",
    "threads",
    "search_seconds",
)

#: `Problem.confirm`, or an equivalent that uses workers.
type Confirm = Callable[[np.ndarray, int], np.ndarray | None]

log = logging.getLogger("dmeta")


class RunResult(NamedTuple):
    """The contents of a result Dataset, whose construction takes longer than a short run."""

    variables: dict[str, Any]
    coordinates: dict[str, Any]
    attributes: dict[str, Any]
    maximize: tuple[bool, ...]

    def to_dataset(self) -> xarray.Dataset:
        import xarray

        labels = _build_coordinates(*((name, tuple(values)) for name, values in self.coordinates.items()))
        dataset = xarray.Dataset(self.variables, labels, self.attributes)
        return (
            dataset.assign_coords(maximize=("objective", list(self.maximize)))
            if any(self.maximize)
            else dataset
        )


@functools.lru_cache(maxsize=8)
def _build_coordinates(*labels: tuple[str, tuple[Any, ...]]) -> xarray.Coordinates:
    """Cached, because indexing the coordinates is most of the cost of a Dataset."""
    import xarray

    return xarray.Coordinates({name: list(values) for name, values in labels})


def build_run_result(
    config: RunConfig,
    islands: Sequence[Island],
    workers: Sequence[str],
    seconds: float,
    stop_reason: str,
    confirm: Confirm | None,
    evaluator: Evaluator | None = None,
) -> RunResult:
    """Without `confirm` nothing is evaluated. `evaluator` replaces the problem's outside the confirmation."""
    problem = config.problem
    solutions = select_best_solutions(islands)
    feasible = bool(len(solutions.x) and solutions.violation[0] == 0)
    variables = {
        **_build_solution_variables(config, islands, solutions, confirm, evaluator),
        **{
            name: ("island", np.array([island.counters[name] for island in islands]))
            for name in REPORTED_COUNTERS
        },
        "worker": ("island", np.array(workers)),
        **_build_history_variables(islands, seconds, problem.signs),
        **_build_report_variables(islands),
    }
    limits = {name: getattr(config, name) for name in ("target", "max_evaluations", "max_seconds", "threads")}
    if config.target is not None:
        limits["target"] = config.target * problem.signs.item(0)
    settings = {
        **config.describe(),
        "algorithms": [island.sized_algorithm.describe() for island in islands],
        **limits,
        "islands": config.island_count,
        "synchronous": config.is_synchronous,
    }
    attributes = {
        "problem": problem.name,
        "algorithm": ", ".join(dict.fromkeys(type(algorithm).__name__ for algorithm in config.algorithms)),
        "stop_reason": stop_reason,
        "feasible": int(feasible),
        "seconds": seconds,
        "seed": config.seed,
        "settings": json.dumps(settings, default=to_json_value),
        "versions": get_versions(),
        "format_version": FORMAT_VERSION,
    }
    for algorithm in {type(island.algorithm): island.algorithm for island in islands}.values():
        states = [island.state for island in islands if type(island.algorithm) is type(algorithm)]
        attributes |= algorithm.summarize(states, solutions)
    coordinates = {
        "variable": list(problem.space.names),
        "objective": list(problem.objective_names),
        "island": np.arange(config.island_count),
    }
    if problem.constraint_names:
        coordinates["constraint"] = list(problem.constraint_names)
    if "correlation" in variables:
        coordinates["other_variable"] = coordinates["variable"]
    if len(solutions.x) and not feasible:
        log.warning("No feasible solution was found; the minimum violation is %g.", solutions.violation[0])
    elif not feasible and any(island.counters["evaluations"] for island in islands):
        log.warning("No solution was found: every evaluation returned NaN or infinity, or failed.")
    return RunResult(variables, coordinates, attributes, problem.maximize)


@functools.cache
def get_versions() -> str:
    libraries = {name: sys.modules[name].__version__ for name in ("dmeta", "numpy", "numba")}
    return json.dumps({**libraries, "python": platform.python_version()})


def _build_solution_variables(
    config: RunConfig,
    islands: Sequence[Island],
    solutions: Solutions,
    confirm: Confirm | None,
    evaluator: Evaluator | None,
) -> dict[str, Any]:
    problem, x = config.problem, solutions.x
    scores = {"f": solutions.f}
    try:
        replicates = confirm(x, int(rng.stream(config.seed)[0])) if confirm and len(x) else None
    except ObjectiveError:
        raise
    except Exception as error:
        raise make_objective_error(error, x) from error
    if replicates is not None:
        valid = np.ma.masked_invalid(replicates * problem.signs)
        scores = {"f": valid.mean(axis=1).filled(np.inf), "f_search": solutions.f}
        if replicates.shape[1] > 1:
            scores["f_error"] = (valid.std(axis=1, ddof=1) / np.sqrt(valid.count(axis=1))).filled(np.nan)
    order = np.lexsort((*scores["f"].T[::-1], solutions.violation))
    variables = {
        **problem.space.build_result_variables(x[order]),
        **{
            name: (("solution", "objective"), table[order] * (1.0 if name == "f_error" else problem.signs))
            for name, table in scores.items()
        },
        "violation": ("solution", solutions.violation[order]),
    }
    if evaluator is not None and problem.needs_python:
        problem = copy.copy(problem)
        problem.evaluator = evaluator
    if problem.constraint_names:
        variables["g"] = (
            ("solution", "constraint"),
            _collect_constraints(problem, islands, x[order], bool(confirm)),
        )
    if problem.uses_least_squares and confirm and len(x):
        variables |= _build_fit_variables(problem, x[order[0]])
    if replicates is not None and problem.objectives > 1:
        import moocore

        variables["dominated"] = ("solution", ~moocore.is_nondominated(scores["f"][order], keep_weakly=True))
    return variables


def _collect_constraints(
    problem: Problem, islands: Sequence[Island], x: np.ndarray, may_evaluate: bool
) -> np.ndarray:
    """Return the constraint values of solutions. Those that no island has are evaluated again, or NaN."""
    keys = list_row_keys(x)
    values, is_missing = np.full((len(x), len(problem.constraint_names)), np.nan), np.ones(len(x), bool)
    for table in (island.constraint_table for island in islands):
        indices = {} if table is None else table.index_rows()
        if table is not None and (rows := [row for row, key in enumerate(keys) if key in indices]):
            values[rows], is_missing[rows] = table.values[[indices[keys[row]] for row in rows]], False
    if may_evaluate and is_missing.any():
        with contextlib.suppress(ObjectiveError, ClusterError):  # a failure must not discard the run
            values[is_missing] = problem.evaluate_outputs(x[is_missing], 0)[:, problem.objectives :]
    return values


def _build_fit_variables(problem: Problem, best: np.ndarray) -> dict[str, Any]:
    def compute_residuals(x: np.ndarray) -> np.ndarray:
        try:
            outputs = problem.evaluate_outputs(x, 0)
        except ObjectiveError, ClusterError:  # a failure next to the solution must not discard the run
            if len(x) > 1:
                return np.concatenate([compute_residuals(half) for half in np.array_split(x, 2)])
            return np.full((1, problem.residuals), np.nan)
        return np.where(np.isfinite(outputs[:, :1]), outputs[:, 1:], np.nan)

    errors, correlations = estimate_uncertainty(compute_residuals, problem.space, best)
    return {
        "standard_error": ("variable", errors),
        "correlation": (("variable", "other_variable"), correlations),
    }


def stack_padded(arrays: Sequence[np.ndarray | None]) -> np.ndarray:
    """Stack arrays, with NaN where one is missing or shorter than the others."""
    present = [array for array in arrays if array is not None]
    if len(present) == len(arrays) and len({array.shape for array in present}) == 1:
        return np.stack(present)
    stacked = np.full((len(arrays), *map(max, zip(*(array.shape for array in present)))), np.nan)
    for i, array in enumerate(arrays):
        if array is not None:
            stacked[i, ...][tuple(map(slice, array.shape))] = array
    return stacked


def _build_history_variables(islands: Sequence[Island], seconds: float, signs: np.ndarray) -> dict[str, Any]:
    def append_final_record(island: Island) -> np.ndarray:
        final, counters = island.history[-1:].copy(), island.counters
        final[:, :FIRST_OBJECTIVE] = (counters["iterations"], counters["evaluations"], seconds)
        return np.concatenate([island.history, final])

    history = stack_padded([append_final_record(island) for island in islands])
    axes = {"iterations": ITERATION, "evaluations": EVALUATION, "seconds": SECONDS}
    return {
        "history_f": (("island", "record", "objective"), history[:, :, FIRST_OBJECTIVE:] * signs),
        **{f"history_{name}": (("island", "record"), history[:, :, column]) for name, column in axes.items()},
    }


def _build_report_variables(islands: Sequence[Island]) -> dict[str, Any]:
    dimensions: dict[str, tuple[str, ...]] = {}
    values: dict[str, list[np.ndarray | None]] = {}
    for island in islands:
        for name, entry in island.algorithm.report(island.state).items():
            names, value = entry if isinstance(entry, tuple) else ((), entry)
            if name == "final_f":
                value = value * island.problem.signs[0]
            dimensions[name] = (names,) if isinstance(names, str) else tuple(names)
            values.setdefault(name, [None] * len(islands))[island.index] = np.asarray(value)
    variables: dict[str, Any] = {}
    for name, arrays in values.items():
        if dimensions[name] == (name,):  # labels of a dimension
            variables[name] = ((name,), next(array for array in arrays if array is not None))
        else:
            variables[name] = (("island", *dimensions[name]), stack_padded(arrays))
    return variables
