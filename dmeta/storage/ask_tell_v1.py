"""Migrate an `AskTell` pickled in format version 1, which refers to internal classes by module path.

`dmeta.runtime` imports this module, so it imports nothing heavy at the top level.
"""

import importlib
import sys
from types import ModuleType
from typing import Any

import dmeta


class _StoredObject:
    """Receives the attributes of an instance whose class no longer exists."""


def register_modules() -> None:
    """Make the removed modules that such a pickle names importable."""
    for name in ("dmeta.runtime.ask_tell", "dmeta.runtime.plan"):
        sys.modules[name] = module = ModuleType(name)
        module.__getattr__ = _find_class  # type: ignore[method-assign]


def _find_class(name: str) -> type:
    if name in ("Plan", "_Answers"):
        return _StoredObject
    if name != "AskTell":
        raise AttributeError(name)
    # pickle looks up `AskTell` before its contents. These two modules have become packages.
    for algorithm in ("AbYSS", "Annealing"):
        package = importlib.import_module(f"dmeta.algorithms.{algorithm.lower()}")
        setattr(package, algorithm, getattr(dmeta, algorithm))
    return dmeta.AskTell


def migrate_state(state: tuple[Any, ...]) -> dict[str, Any]:
    """Convert the pickled tuple to the dict of format version 2."""
    import numpy as np

    snapshot, plan, pending_count, seconds = state
    problem, space, (algorithm,) = plan.problem, plan.problem.space, plan.algorithms
    if isinstance(space, dmeta.Real):  # version 1 has the start box only in search coordinates
        box = np.array([space.start_lower, space.start_upper])
        box = np.exp(box, out=box, where=space.log) + np.outer([0.5, -0.5], space.integer)
        low, high = np.clip(box, space.lower, space.upper)
        space.start = (np.minimum(low, high), high)
    return {
        "format_version": 2,
        "space": space.get_constructor(),
        "algorithm": (type(algorithm), vars(algorithm)),
        "outputs": {
            "objectives": problem.objective_names,
            "inequalities": problem.inequalities,
            "equalities": problem.equalities,
        },
        "limits": {"seed": plan.seed, "max_evaluations": plan.max_evaluations},
        "initial": plan.initial,
        "schema_versions": {},
        "snapshot": snapshot,
        "pending_count": pending_count,
        "seconds": seconds,
    }
