"""Parse `--algorithm` and `--set`."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any

import dmeta
from dmeta.algorithms import ALGORITHM_NAMES
from dmeta.algorithms.defaults import select_algorithm_by_settings
from dmeta.errors import InputError, suggest


def _normalise_name(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def choose_algorithm(name: str | None, settings: Sequence[str], problem: Any, stored: Any = None) -> Any:
    """Apply the NAME=VALUE `settings` to the algorithm `name`, else to `stored`, else to the default."""
    keys = [setting.partition("=")[0].strip().replace("-", "_") for setting in settings]
    own_types = {_normalise_name(each.__name__): each for each in problem.algorithm_types}
    if name is None:
        algorithm = stored or select_algorithm_by_settings(problem, keys)
    elif _normalise_name(name) in own_types:
        algorithm = own_types[_normalise_name(name)]()
    else:
        class_names = {
            _normalise_name(spelling): pair[1] for pair in ALGORITHM_NAMES.items() for spelling in pair
        }
        if _normalise_name(name) not in class_names:
            hint = suggest(name, ALGORITHM_NAMES) or f" Choose from {', '.join(ALGORITHM_NAMES)}."
            raise InputError(f"There is no algorithm {name!r}.{hint}")
        algorithm = getattr(dmeta, class_names[_normalise_name(name)])()
    fields = [field.name for field in dataclasses.fields(algorithm)]
    changes = {}
    for key, setting in zip(keys, settings):
        _, separator, text = setting.partition("=")
        if not separator:
            raise InputError(f"--set takes NAME=VALUE, not {setting!r}.")
        if key not in fields:
            hint = suggest(key, fields) or f" It has {', '.join(fields)}."
            raise InputError(f"{type(algorithm).__name__} has no setting {key!r}.{hint}")
        changes[key] = _parse_value(key, text.strip(), getattr(algorithm, key))
    return dataclasses.replace(algorithm, **changes)


def _parse_value(key: str, text: str, default: Any) -> Any:
    try:
        value = json.loads(text.lower().replace("none", "null"))
    except ValueError:
        value = text
    if isinstance(default, bool) and value not in (True, False):
        raise InputError(f"{key} must be true or false, not {text!r}.")
    if isinstance(value, str):
        try:
            return float(text)  # such as ".5", which JSON lacks
        except ValueError:
            pass
    return value
