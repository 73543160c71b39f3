"""Check that a stored study can be extended with a design."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import xarray

from dmeta.algorithms import select_default_algorithm
from dmeta.algorithms.base import Algorithm
from dmeta.algorithms.defaults import select_population_algorithm
from dmeta.errors import InputError
from dmeta.optimize import select_check_evaluator
from dmeta.problem import Problem
from dmeta.runtime.tasks import replace_evaluator
from dmeta.schema import migrate_settings
from dmeta.solutions import Solutions
from dmeta.storage.schema import select_migrations
from dmeta.storage.signature import build_signature, find_first_difference, find_problem_change
from dmeta.storage.study import read_study
from dmeta.studies.design import Design, format_algorithm_key, restore_study_algorithms


def merge_descriptions(stored: xarray.Dataset, design: Design, path: Path) -> dict[str, Any]:
    """Return the union of the stored description and `design.describe()`.

    Raise InputError if they define a label differently.
    """
    previous, current = json.loads(stored.attrs["design"]), design.describe()
    _migrate_algorithms(previous, design)
    for label, problem in design.problems.items():
        if (
            label in previous["problems"]
            and previous["problems"][label]["fingerprint"] != problem.fingerprint()
        ):
            raise _make_mismatch_error(path, f"different data or bounds for {label!r}", problem.resume_hint)
    pairs = [(stored.attrs["seed"].item(), design.seed, "seed"), (previous["study"], current["study"], "")]
    for section in ("problems", "algorithms"):
        labels = [label for label in current[section] if label in previous[section]]
        pairs += [(previous[section][label], current[section][label], section) for label in labels]
    for pair in pairs:
        if difference := find_first_difference(*pair):
            raise _make_mismatch_error(path, difference)
    return previous | {section: previous.get(section, {}) | entries for section, entries in current.items()}


def find_stored_algorithm(path: Path, problem: Problem) -> Algorithm | None:
    """Return the algorithm of `problem` in the study at `path`. Of several, a default class is preferred."""
    stored = read_study(path)
    description = json.loads(stored.attrs["design"])
    if description["problems"].get(problem.name, {}).get("fingerprint") != problem.fingerprint():
        return None
    defaults = (select_default_algorithm(problem), select_population_algorithm(problem))
    for label in (*(type(default).__name__ for default in defaults), *stored["algorithm"].values):
        if restored := restore_study_algorithms(
            description, format_algorithm_key(label, problem.name), problem
        ):
            return restored[0]
    return None


def update_signatures(
    description: dict[str, Any], runs: xarray.Dataset, design: Design, path: Path, client: Any
) -> None:
    """Add each problem's signature to `description`. Raise InputError if it differs from that of `runs`."""
    signatures = description.setdefault("signatures", {})
    for label, problem in design.problems.items():
        config = design.build_config(
            {name: labels[0] for name, labels in design.grid.items()} | {"problem": label}
        )
        problem = replace_evaluator(problem, select_check_evaluator(config, client))
        problem_runs = runs.sel(problem=label)
        if not problem_runs["finished"].any():  # the objective may have been corrected after failed runs
            signatures.pop(label, None)
        elif change := find_problem_change(
            problem, signatures.get(label), _select_solutions(problem_runs, problem)
        ):
            raise _make_mismatch_error(path, f"{change} (problem {label!r})")
        if label not in signatures:
            signatures[label] = build_signature(problem)


def _make_mismatch_error(path: Path, difference: str, hint: str = "") -> InputError:
    message = f"{path} holds a study with {difference}. It was left untouched; choose another store. {hint}"
    return InputError(message.strip())


def _migrate_algorithms(description: dict[str, Any], design: Design) -> None:
    """Add to the stored algorithms in `description` the settings that later schema versions introduced."""
    for label, algorithms in design.algorithms.items():
        entries = description["algorithms"].get(label, [])
        versions = description.get("schema_versions", {}).get(label, [1] * len(entries))
        for index, (settings, algorithm, version) in enumerate(zip(entries, algorithms, versions)):
            if settings["name"] == type(algorithm).__name__:
                entries[index] = migrate_settings(settings, select_migrations(algorithm.migrations, version))


def _select_solutions(runs: xarray.Dataset, problem: Problem) -> Solutions:
    """Select the best and the worst stored solution. The best alone may be an optimum of two objectives."""
    violation = runs["violation"].values.ravel()
    x = runs["x"].values.reshape(len(violation), runs.sizes["variable"])[:, : problem.space.size]
    f = runs.get("f_search", runs["f"]).fillna(runs["f"]).values[..., : problem.objectives]
    f = f.reshape(len(violation), problem.objectives) * problem.signs
    # The values from a local search may differ from a new evaluation.
    rows = np.flatnonzero(np.isfinite(f[:, 0]) & np.isfinite(violation) & (problem.improve is None))
    rows = rows[np.lexsort((f[rows, 0], violation[rows]))]
    return Solutions(x, f, violation).take(np.union1d(rows[:1], rows[-1:]))
