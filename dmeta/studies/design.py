"""The design of a study: its grid of labels, and the run configuration of each cell."""

import dataclasses
import hashlib
import itertools
import json
import numbers
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dmeta.algorithms.base import Algorithm
from dmeta.algorithms.defaults import (
    continue_stored_settings,
    get_setting_names,
    restore_algorithm,
    select_algorithm_by_settings,
)
from dmeta.errors import InputError, require_count, suggest
from dmeta.problem import Problem
from dmeta.runtime.config import RunConfig, build_run_config
from dmeta.schema import to_json_value
from dmeta.storage.study import Cell

RUN_SETTINGS = (
    "islands",
    "threads",
    "synchronous",
    "topology",
    "exchange_every",
    "target",
    "max_evaluations",
    "max_seconds",
    "initial",
)


class Job(NamedTuple):
    """One run, whose result is recorded at each of `budgets`."""

    cell: Cell  # without a budget
    budgets: tuple[int | None, ...]


@dataclasses.dataclass
class Design:
    problems: dict[str, Problem]
    algorithms: dict[str, list[Algorithm]]  # of the islands, by `format_algorithm_key`
    settings: dict[str, Any]
    grid: dict[str, list[Any]]  # labels, by dimension
    spread_islands: bool
    seed: int = 0

    def iterate_jobs(self, is_finished: Callable[[Cell], bool]) -> Iterator[Job]:
        """Yield the unfinished runs by increasing run number, so that a partial study is balanced."""
        names = [name for name in self.grid if name not in ("run", "budget")]
        configurations = [
            dict(zip(names, labels)) for labels in itertools.product(*(self.grid[n] for n in names))
        ]
        # This also validates every configuration before the first run.
        configs = [self.build_config(configuration | {"run": 0}) for configuration in configurations]
        for run in self.grid["run"]:
            for configuration, config in zip(configurations, configs):
                cell = configuration | {"run": run}
                budgets = sorted(
                    b for b in self.grid.get("budget", [None]) if not is_finished(add_budget_label(cell, b))
                )
                if any(algorithm.plans_by_budget() for algorithm in config.algorithms):
                    yield from (Job(cell, (budget,)) for budget in budgets)
                elif budgets:
                    yield Job(cell, tuple(budgets))

    def get_setting(self, cell: Cell, name: str) -> Any:
        value = cell.get(name, self.settings.get(name))
        return value[cell["problem"]] if isinstance(value, dict) else value

    def build_config(self, cell: Cell, threads: int | None = None) -> RunConfig:
        """Build the run of `cell`. Its seed depends only on its labels, so the grid may change."""
        labels = {name: _canonicalise_label(label) for name, label in cell.items() if name != "budget"}
        digest = hashlib.sha256(json.dumps([self.seed, labels], sort_keys=True).encode()).digest()
        options = {
            name: value for name in RUN_SETTINGS if (value := self.get_setting(cell, name)) is not None
        }
        options.setdefault("threads", threads)
        if "budget" in cell:
            options["max_evaluations"] = cell["budget"]
        options["synchronous"] = options.get("synchronous") or not self.spread_islands
        problem = self.problems[cell["problem"]]
        algorithms = [
            dataclasses.replace(
                algorithm, **{name: cell[name] for name in get_setting_names(algorithm) if name in cell}
            )
            for algorithm in self.algorithms[format_algorithm_key(cell["algorithm"], cell["problem"])]
        ]
        return build_run_config(problem, algorithms, seed=int.from_bytes(digest[:8]) >> 1, **options)

    def describe(self) -> dict[str, Any]:
        """Return the definition of each label as JSON data. A store is extended only if these match."""
        fixed = [name for name in self.settings if name != "threads"]
        algorithms = self.algorithms.items()
        description = {
            "study": {
                "dimensions": sorted(self.grid),
                "spread": "islands" if self.spread_islands else "runs",
            },
            "problems": {
                label: {
                    "fingerprint": problem.fingerprint(),
                    **({"maximize": problem.maximize} if any(problem.maximize) else {}),
                    **{name: _describe_setting(self.get_setting({"problem": label}, name)) for name in fixed},
                }
                for label, problem in self.problems.items()
            },
            "algorithms": {label: [a.describe() for a in listed] for label, listed in algorithms},
            "schema_versions": {
                label: [1 + len(a.migrations) for a in listed] for label, listed in algorithms
            },
        }
        return json.loads(json.dumps(description, default=to_json_value))


def format_algorithm_key(algorithm_label: str, problem_label: str) -> str:
    return f"{algorithm_label} on {problem_label}"


def restore_study_algorithms(
    description: dict[str, Any], key: str, problem: Problem
) -> list[Algorithm | None]:
    """Return the islands' algorithms under `key` in a stored `Design.describe()`; see `restore_algorithm`."""
    entries = description["algorithms"].get(key, [])
    versions = description.get("schema_versions", {}).get(key, [1] * len(entries))
    return [restore_algorithm(entry, problem, version) for entry, version in zip(entries, versions)]


def add_budget_label(cell: Cell, budget: int | None) -> Cell:
    return cell if budget is None else cell | {"budget": budget}


def _canonicalise_label(label: Any) -> Any:
    """Map 1, 1.0 and True to the same label, as a Dataset does."""
    return float(label) if isinstance(label, numbers.Real) else label


def _describe_setting(value: Any) -> Any:
    if hasattr(value, "adjacency"):
        return sorted(map(str, value.edges))
    return _canonicalise_label(value["x"].values if hasattr(value, "data_vars") else value)


def _collect_setting_names(algorithms: dict[str, list[Algorithm]]) -> set[str]:
    return {name for listed in algorithms.values() for entry in listed for name in get_setting_names(entry)}


def _resolve_algorithms(
    algorithms: dict[str, Any],
    problems: dict[str, Problem],
    stored_description: dict[str, Any] | None,
    setting_names: Collection[str],
) -> dict[str, list[Algorithm]]:
    """Convert each algorithm, list of algorithms or None to a validated list for each problem."""
    resolved = {}
    for (label, argument), (problem_label, problem) in itertools.product(
        algorithms.items(), problems.items()
    ):
        key = format_algorithm_key(label, problem_label)
        entries = list(argument) if isinstance(argument, list | tuple) else [argument]
        if isinstance(problem, Problem) and any(entry is None for entry in entries):
            stored = restore_study_algorithms(stored_description, key, problem) if stored_description else []
            default = select_algorithm_by_settings(problem, setting_names)
            entries = [
                (stored_entry or default) if entry is None else entry
                for entry, stored_entry in zip(entries, [*stored, *[None] * len(entries)])
            ]
        if stored_description:
            entries = continue_stored_settings(entries, stored_description["algorithms"].get(key, []))
        resolved[key] = list(build_run_config(problem, entries).algorithms)
    return resolved


def _assign_labels(parameter: str, argument: Any, get_label: Callable[[Any], str]) -> dict[str, Any]:
    if isinstance(argument, Mapping):
        by_label = {str(name): item for name, item in argument.items()}
    else:
        items = list(argument) if isinstance(argument, Sequence) else [argument]
        by_label = {get_label(item): item for item in items}
        if len(by_label) < len(items):
            raise InputError(
                f"Two {parameter} have the same name. Pass a dict with a distinct name for each."
            )
    if not by_label:
        raise InputError(f"{parameter} must not be empty.")
    return by_label


def _validate_labels(name: str, values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values):
        raise InputError(f"{name} must be varied over a list of values, not {values!r}.")
    labels = [value.item() if isinstance(value, np.generic) else value for value in values]
    if not (all(isinstance(v, str) for v in labels) or all(isinstance(v, numbers.Real) for v in labels)):
        raise InputError(
            f"The values of {name} label a dimension, so they must be all numbers or all strings."
        )
    if not labels or len(set(labels)) < len(labels):
        raise InputError(f"{name} requires one or more distinct values, got {labels}.")
    return labels


def make_design(
    problems: Any,
    algorithms: Any,
    runs: int,
    vary: Mapping[str, Any],
    budgets: Any,
    spread: str,
    settings: dict[str, Any],
    stored_description: dict[str, Any] | None = None,
) -> Design:
    """Validate the arguments of `study`. Unnamed algorithms are taken from `stored_description`."""
    problems = _assign_labels("problems", problems, lambda problem: getattr(problem, "name", ""))
    algorithms = _assign_labels(
        "algorithms", algorithms, lambda a: "default" if a is None else type(a).__name__
    )
    if spread not in ("runs", "islands"):
        raise InputError(f"spread must be 'runs' or 'islands', not {spread!r}.")
    resolved = _resolve_algorithms(algorithms, problems, stored_description, ())
    if unknown_names := set(vary) - set(RUN_SETTINGS) - _collect_setting_names(resolved):
        resolved = _resolve_algorithms(algorithms, problems, stored_description, unknown_names)
    parameters = _collect_setting_names(resolved)
    for names, known in ((settings, RUN_SETTINGS), (vary, (*RUN_SETTINGS, *parameters))):
        for name in set(names) - set(known):
            raise InputError(f"A study has no setting {name!r}.{suggest(name, known)}")
    settings = {name: value for name, value in settings.items() if value is not None}
    for name in settings.keys() & vary.keys():
        raise InputError(f"{name} is both fixed and varied.")
    for name, value in settings.items():
        if isinstance(value, dict) and (missing := problems.keys() - value.keys()):
            raise InputError(f"{name} has no entry for the problem {missing.pop()!r}.")
    grid = {"problem": list(problems), "algorithm": list(algorithms)}
    grid |= {name: _validate_labels(name, values) for name, values in vary.items()}
    if budgets is not None:
        if "max_evaluations" in settings | dict(vary):
            raise InputError("Give budgets or max_evaluations, not both.")
        grid["budget"] = [
            require_count("A budget", budget) for budget in _validate_labels("budgets", budgets)
        ]
    grid["run"] = list(range(require_count("runs", runs)))
    return Design(problems, resolved, settings, grid, spread == "islands")
