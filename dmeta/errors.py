"""The exceptions that dmeta raises, and the validators that several modules share."""

import difflib
import numbers
from collections.abc import Iterable
from typing import Any


class DmetaError(Exception):
    """Base of dmeta's exceptions. One that ends a search has the best solutions so far as its `result`."""

    result: Any = None


class InputError(DmetaError, ValueError):
    """A file, setting or argument is invalid. The message says what to change."""


class ClusterError(DmetaError):
    """The cluster cannot run the search."""


class ObjectiveError(DmetaError):
    """An evaluation failed. `solution` is its input.

    `status` is "failed" for an exception, "timeout", or "lost" if the objective ended its process.
    """

    def __init__(self, message: str, solution: Any = None, status: str = "failed") -> None:
        super().__init__(message)
        self.solution, self.status = solution, status


def suggest(name: str, known: Iterable[str]) -> str:
    """Return " Did you mean ...?" with the close matches of a mistyped name, or an empty string."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=3)
    return f" Did you mean {' or '.join(repr(by_lower_case[match]) for match in matches)}?" if matches else ""


def require_count(name: str, value: Any, least: int = 1) -> int:
    """Return `value` as an int. Raise InputError unless it is an integer >= `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or value % 1 != 0 or value < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")
    return int(value)  # type: ignore[call-overload]


def require_between(name: str, value: Any, low: float, high: float) -> float:
    """Return `value` as a float. Raise InputError unless it is in [low, high]."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise InputError(f"{name} must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def require_flag(name: str, value: Any) -> None:
    """Raise InputError unless `value` is True, False or None."""
    if value not in (True, False, None):
        raise InputError(f"{name} must be True or False, not {value!r}.")
