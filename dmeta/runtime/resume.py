"""Save a run periodically, and resume it."""

import dataclasses
import json
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import dmeta
from dmeta.algorithms.defaults import continue_stored_settings, restore_algorithm
from dmeta.errors import InputError
from dmeta.evaluation.base import Evaluator
from dmeta.problem import Problem
from dmeta.runtime.config import RunConfig
from dmeta.runtime.island import Island
from dmeta.runtime.island_state import FINISHED, RUNNING
from dmeta.runtime.status import UsageMeter
from dmeta.runtime.tasks import replace_evaluator
from dmeta.schema import migrate_settings, to_json_value
from dmeta.solutions import Solutions
from dmeta.storage.checkpoint import read_checkpoint, read_header, write_checkpoint
from dmeta.storage.schema import get_schema_versions, select_migrations
from dmeta.storage.signature import build_signature, find_first_difference, find_problem_change

SAVE_INTERVAL_SECONDS = 2.0
RETRY_INTERVAL_SECONDS = 60.0
MAX_SAVE_TIME_FRACTION = 0.02

log = logging.getLogger("dmeta")


def restore_unnamed_algorithms(path: Path, problem: Problem, algorithm: Any) -> Any:
    """Replace each None in `algorithm`, an argument of `minimize`, by the algorithm stored at `path`.

    A None remains if there is no checkpoint of `problem`, or if its algorithm cannot be recreated.
    """
    is_list = isinstance(algorithm, list | tuple)
    entries = list(algorithm) if is_list else [algorithm]
    if not (isinstance(problem, Problem) and any(entry is None for entry in entries) and path.exists()):
        return algorithm
    header = read_header(path)
    if header["fingerprint"] != problem.fingerprint():
        return algorithm
    stored = zip(header["settings"]["algorithms"], header["schema_versions"], entries)
    for index, (description, versions, entry) in enumerate(stored):
        if entry is None:
            entries[index] = restore_algorithm(description, problem, versions["state"])
    return entries if is_list else entries[0]


class Checkpoint:
    def __init__(self, path: Path, evaluator: Evaluator | None = None) -> None:
        """`evaluator` replaces that of the problem in the check for a changed objective."""
        self.path, self._evaluator = path, evaluator
        #: Set by the run, for `dmeta status`.
        self.usage: UsageMeter | None = None
        self._next_save_time = 0.0
        self._signature: dict[str, Any] | None = None

    def resume(self, config: RunConfig, is_seed_given: bool) -> tuple[RunConfig, list[Island], float]:
        """Return `config` with the stored seed, the stored islands and the elapsed seconds.

        Raise InputError if the file holds a different run.
        """
        header, snapshots = read_checkpoint(self.path)
        if header["fingerprint"] != config.problem.fingerprint():
            text = f"another problem ({header['problem']}), or another space or data"
            raise self._make_mismatch_error(text, config.problem.resume_hint)
        algorithms = continue_stored_settings(config.algorithms, header["settings"]["algorithms"])
        config = dataclasses.replace(config, algorithms=tuple(algorithms))
        if difference := _find_config_difference(header, config, is_seed_given):
            raise self._make_mismatch_error(difference)
        config = dataclasses.replace(config, seed=header["seed"])
        islands = [Island(config, index) for index in range(config.island_count)]
        for island, snapshot, versions in zip(islands, snapshots, header["schema_versions"]):
            if not island.restore_stored_snapshot(snapshot, versions):
                raise self._make_mismatch_error("another version of this algorithm or local search")
            if island.counters["status"] == FINISHED and not island.algorithm.plans_by_budget():
                island.counters["status"] = RUNNING  # with a new budget, `ask` may continue
        signature, solutions = header["signature"], _select_solutions(islands)
        if any(header["status"]["evaluations"]):
            self._signature = signature
        elif signature is not None:  # an objective that failed at once may since have been corrected
            signature["probe"] = None
        if change := find_problem_change(
            replace_evaluator(config.problem, self._evaluator), signature, solutions
        ):
            raise self._make_mismatch_error(change)
        log.info("Resuming %s", self.path)
        return config, islands, header["seconds"]

    def _make_mismatch_error(self, difference: str, hint: str = "") -> InputError:
        return InputError(
            f"{self.path} holds a run with {difference}. It was left untouched: "
            f"repeat that run's settings to resume it, or choose another path. {hint}".strip()
        )

    def save_initial_state(self, config: RunConfig, islands: Sequence[Island], seconds: float) -> None:
        """Save before the search starts. Raise InputError if the path is not writable."""
        self._signature = self._signature or build_signature(
            replace_evaluator(config.problem, self._evaluator)
        )
        try:
            self._write_file(config, islands, seconds, None)
        except OSError as error:
            raise InputError(f"Cannot write {self.path}: {error.strerror}.") from None

    def save_if_due(self, config: RunConfig, islands: Sequence[Island], seconds: float) -> None:
        if time.monotonic() >= self._next_save_time:
            self.save(config, islands, seconds, None)

    def save(
        self, config: RunConfig, islands: Sequence[Island], seconds: float, stop_reason: str | None
    ) -> None:
        """Save unless a state is inconsistent. A write error is only logged, so that the run continues."""
        if not all(island.is_consistent for island in islands):
            return
        try:
            self._write_file(config, islands, seconds, stop_reason)
        except OSError as error:
            log.warning("Could not save %s (%s); it holds an earlier state.", self.path, str(error))
            self._next_save_time = time.monotonic() + RETRY_INTERVAL_SECONDS

    def _write_file(
        self, config: RunConfig, islands: Sequence[Island], seconds: float, stop_reason: str | None
    ) -> None:
        start_time = time.monotonic()
        header = {
            "dmeta": dmeta.__version__,
            "problem": config.problem.name,
            "fingerprint": config.problem.fingerprint(),
            "signature": self._signature,
            "settings": config.describe(),
            "seed": config.seed,
            "seconds": seconds,
            "schema_versions": [get_schema_versions(island.migrations) for island in islands],
            "status": _summarize_status(config, islands, stop_reason)
            | (self.usage.describe() if self.usage else {}),
        }
        write_checkpoint(self.path, header, [island.create_snapshot() for island in islands])
        duration = time.monotonic() - start_time
        self._next_save_time = start_time + max(SAVE_INTERVAL_SECONDS, duration / MAX_SAVE_TIME_FRACTION)


def _find_config_difference(header: dict[str, Any], config: RunConfig, is_seed_given: bool) -> str | None:
    stored_algorithms = header["settings"]["algorithms"]
    if is_seed_given and header["seed"] != config.seed:
        return f"seed {header['seed']}, not {config.seed}"
    if len(stored_algorithms) != config.island_count:
        return f"{len(stored_algorithms)} island(s), not {config.island_count}"
    algorithms = [
        migrate_settings(stored, select_migrations(algorithm.migrations, versions.get("state", 1)))
        if stored["name"] == type(algorithm).__name__
        else stored
        for stored, algorithm, versions in zip(
            stored_algorithms, config.algorithms, header["schema_versions"]
        )
    ]
    settings = json.loads(json.dumps(config.describe(), default=to_json_value))
    return find_first_difference(header["settings"] | {"algorithms": algorithms}, settings, "settings")


def _select_solutions(islands: Sequence[Island]) -> Solutions:
    """Return the stored solutions to evaluate again: a reference solution, and the best."""
    problem, states = islands[0].problem, [island.run_state for island in islands]
    parts = [Solutions.join(state.reference_solution for state in states).ranked().take(slice(-1, None))]
    if problem.objectives == 1 and problem.improve is None:
        parts.append(Solutions.join(state.best for state in states).ranked().take(slice(1)))
    solutions = Solutions.join(parts)
    return solutions._replace(x=problem.space.decode(solutions.x))


def _summarize_status(
    config: RunConfig, islands: Sequence[Island], stop_reason: str | None
) -> dict[str, Any]:
    """Return what `dmeta status` shows, which it must read without the problem."""
    best = Solutions.join(island.run_state.best for island in islands).ranked().take(slice(1))
    has_single_best = config.problem.objectives == 1 and len(best.x)
    counter_names = ("iterations", "recoveries")
    return {
        "stop_reason": stop_reason,
        "saved_at": time.time(),
        "max_evaluations": config.max_evaluations,
        "max_seconds": config.max_seconds,
        "evaluations": [island.count_completed() for island in islands],
        **{name: [int(island.counters[name]) for island in islands] for name in counter_names},
        "f": best.f[0] * config.problem.signs if len(best.x) else None,
        "violation": best.violation[0] if len(best.x) else None,
        "x": config.problem.space.decode(best.x)[0] if has_single_best else None,
        "variables": config.problem.space.names,
    }
