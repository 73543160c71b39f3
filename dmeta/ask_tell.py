"""Ask and tell, for callers that run the loop themselves."""

import dataclasses
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

import dmeta
from dmeta.algorithms.base import Algorithm
from dmeta.errors import InputError, require_count
from dmeta.evaluation.base import count_dimensions, validate_outputs, validate_row
from dmeta.problem import Problem
from dmeta.runtime.config import UNLIMITED, RunConfig, build_run_config
from dmeta.runtime.island import Island
from dmeta.runtime.pending import PendingRow
from dmeta.runtime.result import build_run_result
from dmeta.runtime.row_search import RowSearch, counting_waiting_rows
from dmeta.schema import migrate_settings
from dmeta.spaces import Space
from dmeta.storage import ask_tell_v1
from dmeta.storage.schema import get_schema_versions, select_migrations

if TYPE_CHECKING:
    import xarray

FORMAT_VERSION = 3
# A solution that was written to a text file and read back still matches.
RELATIVE_TOLERANCE = 1e-9


def _reject_call(x: np.ndarray) -> None:
    raise NotImplementedError("The caller of AskTell evaluates its solutions.")


def _make_problem(space: Space, **outputs: Any) -> Problem:
    return Problem(_reject_call, space, batch=True, cache=False, name="ask and tell", **outputs)


class AskTell:
    """One island whose solutions the caller evaluates.

    The arguments are those of `Problem` and `minimize`. With the same seed it runs the same search.
    It can be pickled at any time, also between `ask` and `tell`.

    >>> import dmeta
    >>> search = AskTell(dmeta.Binary(10), seed=1, max_evaluations=1000)
    >>> while len(x := search.ask()):
    ...     search.tell(-x.sum(axis=1))
    >>> search.result().f.item()
    -10.0
    """

    def __init__(
        self,
        space: Space,
        algorithm: Algorithm | None = None,
        *,
        objectives: int | Sequence[str] = 1,
        maximize: bool | Sequence[bool] = False,
        inequalities: int = 0,
        equalities: int = 0,
        seed: int | None = None,
        max_evaluations: int | None = None,
        initial: Any = None,
    ) -> None:
        problem = _make_problem(
            space, objectives=objectives, maximize=maximize, inequalities=inequalities, equalities=equalities
        )
        config = build_run_config(
            problem, algorithm, islands=1, seed=seed, max_evaluations=max_evaluations, initial=initial
        )
        self._create_island(config, seconds=0.0)

    def _create_island(self, config: RunConfig, seconds: float) -> None:
        self._island = Island(config, 0)
        self._island.limits["stall_limit"] = UNLIMITED
        self._search, self._start_time = RowSearch(self._island), time.monotonic() - seconds

    def __getstate__(self) -> dict[str, Any]:
        """Return versioned plain data. The only class in it is that of a user's own algorithm."""
        island, config, problem = self._island, self._island.config, self._island.problem
        algorithm_type = type(config.algorithms[0])
        is_built_in = getattr(dmeta, algorithm_type.__name__, None) is algorithm_type
        return {
            "format_version": FORMAT_VERSION,
            "space": problem.space.get_constructor(),
            "algorithm": (algorithm_type.__name__ if is_built_in else algorithm_type, vars(island.algorithm)),
            "outputs": {
                "objectives": problem.objective_names,
                "maximize": problem.maximize,
                "inequalities": problem.inequalities,
                "equalities": problem.equalities,
            },
            "limits": {"seed": config.seed, "max_evaluations": config.max_evaluations},
            "initial": config.initial,
            "schema_versions": get_schema_versions(island.migrations),
            "snapshot": island.create_snapshot(),
            "seconds": time.monotonic() - self._start_time,
        }

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, tuple):
            state = ask_tell_v1.migrate_state(state)
        if state["format_version"] > FORMAT_VERSION:
            raise InputError("This AskTell was pickled by a later version of dmeta; upgrade to read it.")
        (space_name, space_arguments), (algorithm_type, settings) = state["space"], state["algorithm"]
        if isinstance(algorithm_type, str):
            algorithm_type = getattr(dmeta, algorithm_type)
        migrations = select_migrations(algorithm_type.migrations, state["schema_versions"].get("state", 1))
        algorithm = object.__new__(algorithm_type)
        vars(algorithm).update(migrate_settings(settings, migrations))
        problem = _make_problem(getattr(dmeta, space_name)(**space_arguments), **state["outputs"])
        config = build_run_config(problem, algorithm, **state["limits"])
        config = dataclasses.replace(config, initial=state["initial"])
        self._create_island(config, state["seconds"])
        if not self._island.restore_stored_snapshot(state["snapshot"], state["schema_versions"]):
            raise InputError(f"This AskTell was pickled with another version of {algorithm_type.__name__}.")
        for row in self._island.pending:
            row.is_submitted = True
        # Earlier formats have a round that ends with the last told batch, and count their pending rows.
        self._island.counters["round_end_count"] = UNLIMITED
        if state.get("pending_count"):
            self._search.take_rows(state["pending_count"], 0.0)

    def _list_untold_rows(self) -> list[PendingRow]:
        return [row for row in self._island.pending if row.outputs is None]

    def _decode_rows(self, rows: Sequence[PendingRow]) -> np.ndarray:
        space = self._island.problem.space
        x: np.ndarray = np.array([row.x for row in rows], space.dtype).reshape(-1, space.size)
        return space.decode(x).astype(space.value_dtype)

    def ask(self, count: int | None = None) -> np.ndarray:
        """Return solutions (k, variables) to evaluate, and none at the end.

        Without `count`, these are all that have not been told, or else the next batch. With `count`, they are
        up to that many new ones, without waiting for earlier ones. An algorithm that has only generations
        then returns none until its batch has been told.
        """
        self._search.is_steady_state = count is not None
        if count is not None:
            return self._decode_rows(self._search.take_rows(require_count("count", count), 0.0))
        return self._decode_rows(self._list_untold_rows() or self._search.take_rows(UNLIMITED, 0.0))

    def tell(self, values: ArrayLike, x: ArrayLike | None = None) -> None:
        """Record a row of objectives and constraints for each solution in `x`. NaN marks a failure.

        `x` has any solutions from `ask`, in any order. By default it has all that have not been told.
        """
        if not (rows := self._list_untold_rows()):
            raise InputError("There is nothing to tell: call ask() first.")
        if x is not None:
            rows = self._match_rows(rows, self._island.problem.space.validate_rows(x))
        spec = self._island.problem.output_spec
        if x is not None and len(rows) == 1 and count_dimensions(values) == 1:
            values = validate_row(values, spec.output_count)[np.newaxis]
        outputs = spec.convert_returns(validate_outputs(values, len(rows), spec.output_count).astype(float))
        self._search.complete_rows(rows, outputs, time.monotonic() - self._start_time)

    def _match_rows(self, rows: Sequence[PendingRow], x: np.ndarray) -> list[PendingRow]:
        """Return the nearest of `rows` for each solution in `x`, using each once."""
        candidates, matches = self._decode_rows(rows).astype(float), []
        for index, solution in enumerate(x):
            differences = np.abs(candidates - solution)
            is_close = (differences <= RELATIVE_TOLERANCE * np.abs(solution)).all(axis=1)
            if not is_close.any():
                raise InputError(
                    f"Solution {index} of x, {solution.tolist()}, was not returned by ask(), "
                    "was already told, or was rounded. Nothing was recorded."
                )
            nearest = int(np.where(is_close, differences.sum(axis=1), np.inf).argmin())
            matches.append(rows[nearest])
            candidates[nearest] = np.nan
        return matches

    def result(self) -> "xarray.Dataset":
        """Return the search so far, in the format of `minimize`."""
        island, seconds = self._island, time.monotonic() - self._start_time
        reason = island.stop_reason or "caller"
        with counting_waiting_rows([island], seconds):
            return build_run_result(island.config, [island], [""], seconds, reason, None).to_dataset()
