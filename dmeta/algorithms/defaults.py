"""Resolve an unnamed algorithm from a stored run, or from the settings that a call names."""

import dataclasses
import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import dmeta
from dmeta.algorithms import select_default_algorithm
from dmeta.algorithms.base import Algorithm
from dmeta.errors import InputError, suggest
from dmeta.problem import Problem
from dmeta.schema import migrate_settings, to_json_value


def get_setting_names(algorithm: Algorithm) -> list[str]:
    return [field.name for field in dataclasses.fields(algorithm)]


def select_population_algorithm(problem: Problem) -> Algorithm:
    """Return the population method for `problem`. Format version 1 was written with these as the defaults."""
    if problem.objectives > 1:
        return dmeta.NSGA2()
    has_trails = isinstance(problem.space, dmeta.AntColony.spaces)
    return dmeta.AntColony() if has_trails else dmeta.DifferentialEvolution()


def select_algorithm_by_settings(problem: Problem, setting_names: Collection[str]) -> Algorithm:
    """Return the default algorithm, or the population method if that has more of `setting_names`."""
    candidates = [select_default_algorithm(problem)]
    if isinstance(problem.space, (fallback := select_population_algorithm(problem)).spaces):
        candidates.append(fallback)

    def count_matches(algorithm: Algorithm) -> tuple[int, int]:
        names = get_setting_names(algorithm)  # near matches decide whose settings an error suggests
        return len({*setting_names} & {*names}), sum(bool(suggest(name, names)) for name in setting_names)

    return max(candidates, key=count_matches)


def restore_algorithm(
    description: Mapping[str, Any], problem: Problem, schema_version: int = 1
) -> Algorithm | None:
    """Return the algorithm of a stored `Algorithm.describe()`, or None if it cannot be recreated.

    The name selects one of dmeta's classes or the class of `problem.default_algorithm()`. Nothing that the
    description names is imported. Settings added after `schema_version` get their migration's value.
    """
    name, algorithm = str(description.get("name")), problem.default_algorithm()
    if not isinstance(algorithm, Algorithm) or type(algorithm).__name__ != name:
        algorithm_type = getattr(dmeta, name) if name in dir(dmeta) else None
        if not isinstance(algorithm_type, type) or Algorithm not in algorithm_type.__mro__[1:]:
            return None
        algorithm = algorithm_type()
    # JSON changes the types of some values, so an unchanged setting keeps its object.
    current = json.loads(json.dumps(algorithm.describe(), default=to_json_value))
    stored = migrate_settings(description, algorithm.migrations[max(schema_version, 1) - 1 :])
    changes = {
        key: tuple(value) if isinstance(value, list) else value
        for key, value in stored.items()
        if key not in current or current[key] != value
    }
    try:
        return dataclasses.replace(algorithm, **changes)
    except InputError, TypeError, ValueError:
        return None


def continue_stored_settings(
    algorithms: Sequence[Any], descriptions: Sequence[Mapping[str, Any]]
) -> list[Any]:
    """Give each setting that is None its migration's value, if the stored description has that behaviour.

    A default can thus become None, for automatic, and the call that stored a run still continues it.
    """
    continued = list(algorithms)
    for index, (algorithm, stored) in enumerate(zip(algorithms, descriptions)):
        if isinstance(algorithm, Algorithm) and stored.get("name") == type(algorithm).__name__:
            changes = {
                name: value
                for name, value in migrate_settings({}, algorithm.migrations).items()
                if getattr(algorithm, name, False) is None and stored.get(name, value) == value
            }
            continued[index] = dataclasses.replace(algorithm, **changes)
    return continued
