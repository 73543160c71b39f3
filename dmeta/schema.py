"""Migrations of stored state, which let a checkpoint or study of an earlier release continue."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

#: The arrays of a state by path, such as `population.x`.
type NamedArrays = dict[str, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Migration:
    """One change to the stored state or the settings of an algorithm or a local search.

    A class lists its migrations, oldest first. A file records how many existed when it was written, and
    the later ones are applied when it is read.

    Args:
        renamed: New names by old name, for the fields of NamedTuples and of records.
        added_settings: For each new setting, the value that gives the earlier behaviour. A setting that is
            None in the call takes this value when it resumes a run that has it.
        convert: `convert(stored, initial)` returns the arrays after any other change. `stored` is already
            renamed, and `initial` holds the arrays of a newly started state.
    """

    renamed: Mapping[str, str] = dataclasses.field(default_factory=dict)
    added_settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    convert: Callable[[NamedArrays, NamedArrays], NamedArrays] | None = None


def migrate_arrays(stored: NamedArrays, initial: NamedArrays, migrations: Sequence[Migration]) -> NamedArrays:
    """Apply `migrations` in order to the arrays of one state."""
    for migration in migrations:
        stored = {
            _rename_path(path, migration.renamed): _rename_fields(array, migration.renamed)
            for path, array in stored.items()
        }
        if migration.convert is not None:
            stored = migration.convert(stored, initial)
    return stored


def migrate_settings(stored: Mapping[str, Any], migrations: Sequence[Migration]) -> dict[str, Any]:
    """Add to the `stored` settings of an algorithm those that `migrations` introduced."""
    added = {name: value for migration in migrations for name, value in migration.added_settings.items()}
    return added | dict(stored)


def to_json_value(value: Any) -> Any:
    """Convert a setting to a JSON value that is the same in every process."""
    return value.tolist() if hasattr(value, "tolist") else getattr(value, "__qualname__", str(value))


def _rename_path(path: str, renamed: Mapping[str, str]) -> str:
    return ".".join(renamed.get(part, part) for part in path.split("."))


def _rename_fields(array: np.ndarray, renamed: Mapping[str, str]) -> np.ndarray:
    if array.dtype.names is None:
        return array
    fields = [(renamed.get(name, name), array.dtype[name]) for name in array.dtype.names]
    return array.astype(np.dtype(fields, align=True))  # NumPy converts records by field position
