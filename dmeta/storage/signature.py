"""Detect a changed problem when a checkpoint or a study resumes.

`Problem.fingerprint` covers the name, the bounds and the output counts. The signature adds the start box and
a probe evaluation, which, unlike a digest of the code, also detects changed data.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from dmeta.errors import ObjectiveError
from dmeta.problem import Problem
from dmeta.solutions import Solutions

PROBE_SEED = 0
MAX_PROBE_ATTEMPTS = 4
# With noise that ignores the seed, a probe has changed if it is this many sample ranges from new draws.
MAX_NOISE_RANGES = 100


def build_signature(problem: Problem) -> dict[str, Any]:
    """Return the JSON data that `find_problem_change` compares.

    Stored solutions hold neither their noise nor their constraint values, so a noisy or constrained problem
    is evaluated here, once unless that evaluation fails.
    """
    signature: dict[str, Any] = {"start": _get_start_box(problem), "probe": None}
    if problem.identity == problem.name and (problem.noisy or problem.inequalities or problem.equalities):
        generator = np.random.default_rng(PROBE_SEED)
        for _ in range(MAX_PROBE_ATTEMPTS):
            x = problem.space.sample_solution(generator)
            try:
                outputs = problem.evaluate_outputs(x, PROBE_SEED)[0]
            except ObjectiveError:
                continue
            if np.isfinite(outputs).all():
                return signature | {"probe": {"x": x.tolist(), "outputs": outputs.tolist()}}
    return signature


def find_problem_change(problem: Problem, signature: dict[str, Any] | None, stored: Solutions) -> str | None:
    """Describe how `problem` differs from the stored one, or return None.

    `signature` is None for format version 1. `stored` holds a few solutions, with `x` as the objective
    receives it and `f` as the search saw it. They are evaluated again, unless the problem is noisy.
    """
    if signature is not None and signature["start"] != _get_start_box(problem):
        return f"a different start box (start={signature['start']}, not {_get_start_box(problem)})"
    if problem.identity != problem.name:  # the fingerprint already covers the problem's data
        return None
    if signature is not None and signature["probe"] and _has_probe_changed(problem, signature["probe"]):
        return "a different objective or constraint: a stored solution now evaluates differently"
    if len(stored.x) and not problem.noisy and _have_solutions_changed(problem, stored):
        return "a different objective or constraint: its solutions now evaluate differently"
    return None


def find_first_difference(saved: Any, given: Any, name: str) -> str | None:
    """Describe the first setting that differs, or return None."""
    if saved == given:
        return None
    pairs: list[tuple[Any, Any, str]] = []
    if isinstance(saved, dict) and isinstance(given, dict):
        pairs = [(saved.get(key), given.get(key), key) for key in saved | given]
    elif isinstance(saved, list) and isinstance(given, list) and name == "algorithms":
        pairs = [(old, new, "algorithm") for old, new in zip(saved, given)]
    differences = (find_first_difference(*pair) for pair in pairs)
    return next(filter(None, differences), f"{name} = {saved!r}, not {given!r}")


def _get_start_box(problem: Problem) -> list[list[float]] | None:
    return problem.space.start and [bound.tolist() for bound in problem.space.start]


def _has_probe_changed(problem: Problem, probe: dict[str, Any]) -> bool:
    outputs = np.array(probe["outputs"])
    if outputs.shape != (problem.output_count,):
        return True

    def evaluate() -> np.ndarray:
        return problem.evaluate_outputs(probe["x"], PROBE_SEED)[0]

    is_equal = _compare_values(outputs, evaluate)
    if is_equal is None and problem.noisy:
        draws = np.ma.masked_invalid([evaluate() for _ in range(max(problem.replicates, 16))])
        distance = abs(draws.mean(axis=0) - outputs)
        return bool((distance > MAX_NOISE_RANGES * draws.ptp(axis=0) + 1e-5 * np.abs(outputs)).any())
    return is_equal is False


def _have_solutions_changed(problem: Problem, stored: Solutions) -> bool:
    def evaluate() -> np.ndarray:
        outputs = problem.evaluate_outputs(stored.x)
        violations = [*map(problem.output_spec.compute_violation, outputs)]
        return np.column_stack([outputs[:, : problem.objectives] * problem.signs, violations])

    return _compare_values(np.column_stack([stored.f, stored.violation]), evaluate) is False


def _compare_values(expected: np.ndarray, evaluate: Callable[[], np.ndarray]) -> bool | None:
    """Return whether `evaluate()` equals `expected`, or None if it does not repeat its own values."""
    actual = evaluate()
    # Processors round differently, more so in single precision.
    if np.allclose(actual, expected, rtol=1e-5, atol=1e-12 * np.abs(expected).max()):
        return True
    return False if np.array_equal(actual, evaluate(), equal_nan=True) else None
