"""The optimum over loop-free models, or a lower bound on it, from the exact solver CP-SAT."""

import concurrent.futures
import math
import time
from typing import Any, NamedTuple, Self

import numpy as np
import xarray as xr

import dmeta
from dmeta_logic.analysis.models import load_models
from dmeta_logic.training.loop_free import LoopFreeEncoding, find_loop_gates
from dmeta_logic.training.problem import LogicProblem

DEFAULT_SECONDS, POLL_SECONDS = 60.0, 0.1


class Proof(NamedTuple):
    """What the exact solver established. A dataset stores each field as an attribute `proof_<field>`."""

    status: str
    lower_bound: float
    loop_free_score: float
    gap: float
    initial_score: float
    model_has_feedback: bool
    covers_all_models: bool
    seconds: float

    @classmethod
    def from_dataset(cls, dataset: Any, problem: LogicProblem) -> Self | None:
        """Return the proof in `dataset`, unless it is for other data or settings than those of `problem`."""
        if dataset is None or dataset.attrs.get("proof_problem") != problem.identity:
            return None
        types = cls.__annotations__
        return cls(*(convert(dataset.attrs[f"proof_{name}"]) for name, convert in types.items()))

    def to_attributes(self, problem: LogicProblem) -> dict[str, Any]:
        """netCDF has no Boolean attributes, so those fields become 0 or 1."""
        return {"proof_problem": problem.identity} | {
            f"proof_{name}": int(value) if isinstance(value, bool) else value
            for name, value in self._asdict().items()
        }

    def describe(self, score: float) -> list[str]:
        """Return the conclusions for the returned model, whose score is `score`."""
        scope = "model" if self.covers_all_models else "loop-free model"
        lines = []
        if score < self.initial_score:
            lines.append(f"The exact solver improved the score from {self.initial_score:.8f}.")
        if self.status == "optimal":
            lines.append(f"Proved: no {scope} scores below {self.loop_free_score:.8f} (gap 0%).")
        else:
            reason = "was interrupted" if self.status == "interrupted" else "reached its time limit"
            lines += [
                f"Lower bound: no {scope} scores below {math.floor(self.lower_bound * 1e8) / 1e8:.8f}.",
                f"The best {scope} found scores {self.loop_free_score:.8f} (gap {100 * self.gap:.3g}%) "
                f"when the solver {reason}.",
            ]
        if self.covers_all_models:
            return lines + ["The network has no feedback loop, so this covers every model."]
        if self.model_has_feedback:
            beats_bound = " and scores better than every loop-free model" * (score < self.lower_bound)
            lines.append(f"This model has feedback{beats_bound}.")
        elif self.status == "optimal":
            lines.append("This model is the best loop-free model.")
        return lines + ["The bound does not cover models with feedback: one of them may score better."]


def import_solver() -> Any:
    try:
        from ortools.sat.python import cp_model
    except ImportError:
        raise dmeta.InputError("A proof requires the extra 'prove': pip install ortools") from None
    return cp_model


def check_provable(problem: LogicProblem) -> None:
    """Raise InputError if the solver is not installed, or if `problem` has no loop-free model."""
    if not isinstance(problem, LogicProblem):
        raise dmeta.InputError(f"problem must be a LogicProblem from dmeta_logic.load, got {problem!r}.")
    import_solver()
    if loop_gates := find_loop_gates(problem, problem.bits([])):
        names = ", ".join(problem.network.gates[index].name for index in loop_gates)
        raise dmeta.InputError(f"A proof covers loop-free models, but the forced gates {names} form a loop.")


def prove(
    problem: LogicProblem,
    models: Any,
    *,
    max_seconds: float = DEFAULT_SECONDS,
    progress: bool | None = None,
) -> xr.Dataset:
    """Start the exact solver from the best of `models`, and bound the score of every loop-free model.

    It requires the extra `prove`. `models` is a result of `dmeta.minimize`, or anything else that `Analysis`
    takes. The result has that model as `x` and `f`, or the solver's if it is better, and these attributes:

    - `proof_status`: "optimal", or why the solver stopped before: "max_seconds" or "interrupted" (Ctrl-C).
    - `proof_lower_bound`: no loop-free model scores below it. A model with feedback can.
    - `proof_loop_free_score`, `proof_gap`: the best loop-free score found, and 1 - bound / that score.
    - `proof_covers_all_models`: 1 if the network has no loop, so that every model is loop-free.
    - `proof_model_has_feedback`, `proof_initial_score` (that of `models`) and `proof_seconds`.
    """
    check_provable(problem)
    max_seconds = dmeta.require_between("max_seconds", max_seconds, 0, math.inf)
    display = dmeta.Progress(progress)
    selected, late, source = load_models(problem, models)
    if late is not None:
        raise dmeta.InputError("A proof covers one time point, but the model has late gates.")
    start_time, initial = time.monotonic(), selected[0]
    initial_score = problem.score(initial).total
    loop_free = _break_loops(problem, initial)

    cp_model = import_solver()
    encoding = LoopFreeEncoding(problem, cp_model.CpModel())
    _add_hint(encoding, loop_free, start_time + max_seconds)
    solver = _create_solver(start_time + max_seconds)
    with display:
        status, is_interrupted = _run_solver(solver, encoding, display, max_seconds)
    if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        solution = problem.bits([solver.value(variable) for variable in encoding.variables.values()])
        loop_free = min(loop_free, solution, key=lambda bits: problem.score(bits).total)
    elif status != cp_model.UNKNOWN:
        raise dmeta.DmetaError(f"The exact solver failed with status {solver.status_name(status)}.")

    loop_free_score, is_optimal = problem.score(loop_free).total, status == cp_model.OPTIMAL
    lower_bound = encoding.convert_bound(solver.best_objective_bound)
    best = loop_free if loop_free_score < initial_score else initial
    proof = Proof(
        "optimal" if is_optimal else "interrupted" if is_interrupted else "max_seconds",
        lower_bound,
        loop_free_score,
        0.0 if is_optimal or not loop_free_score else 1 - lower_bound / loop_free_score,
        initial_score,
        model_has_feedback=bool(find_loop_gates(problem, best)),
        covers_all_models=not find_loop_gates(problem, problem.bits(np.ones(problem.space.size))),
        seconds=time.monotonic() - start_time,
    )
    return _build_result(problem, source, best).assign_attrs(proof.to_attributes(problem))


def _break_loops(problem: LogicProblem, bits: np.ndarray) -> np.ndarray:
    """Return a loop-free submodel, by repeatedly removing the loop's gate that costs least."""
    while indices := [index for index in find_loop_gates(problem, bits) if index not in problem.forced]:
        submodels = np.tile(bits, (len(indices), 1))
        submodels[np.arange(len(indices)), indices] = False
        bits = submodels[problem.evaluate(submodels[:, problem.free_gates].astype(np.uint8)).argmin()]
    return bits


def _create_solver(deadline: float) -> Any:
    solver = import_solver().CpSolver()
    solver.parameters.max_time_in_seconds = max(deadline - time.monotonic(), 0.0)
    # On this weighted MaxSAT problem, the core-based search alone is far faster than the default portfolio.
    solver.parameters.optimize_with_core, solver.parameters.linearization_level = True, 0
    solver.parameters.num_workers = 1
    # The solver's own handler would replace Python's permanently.
    solver.parameters.catch_sigint_signal = False
    return solver


def _add_hint(encoding: LoopFreeEncoding, bits: np.ndarray, deadline: float) -> None:
    """Hint every variable at its value for the gates `bits`, so that the solver starts with that solution."""
    model, solver = encoding.model, _create_solver(deadline)
    for index, variable in encoding.variables.items():
        model.add_hint(variable, bool(bits[index]))
    solver.parameters.fix_variables_to_their_hinted_value = True
    if solver.solve(model) == import_solver().OPTIMAL:
        model.clear_hints()
        for index, value in enumerate(solver.response_proto.solution):
            model.add_hint(model.get_int_var_from_proto_index(index), value)


def _run_solver(
    solver: Any, encoding: LoopFreeEncoding, display: dmeta.Progress, max_seconds: float
) -> tuple[Any, bool]:
    """Solve in a thread, so that this one can receive Ctrl-C. Return the status, and whether it did."""
    bounds, start_time, is_interrupted = [0.0], time.monotonic(), False
    solver.best_bound_callback = bounds.append

    def describe_progress() -> tuple[float, str]:
        fraction = min((time.monotonic() - start_time) / max(max_seconds, POLL_SECONDS), 1)
        return fraction, f"exact solver, lower bound {encoding.convert_bound(bounds[-1]):.8f}"

    with concurrent.futures.ThreadPoolExecutor(1) as executor:
        future = executor.submit(solver.solve, encoding.model)
        while not future.done():
            try:
                if is_interrupted:
                    solver.stop_search()
                concurrent.futures.wait([future], POLL_SECONDS)
                display.update(describe_progress)
            except KeyboardInterrupt:
                is_interrupted = True
    return future.result(), is_interrupted


def _build_result(problem: LogicProblem, source: Any, bits: np.ndarray) -> xr.Dataset:
    """Return the model `bits` as `x` and `f`, with the rest of `source` if that is a search result."""
    x = bits[None, problem.free_gates].astype(np.int8)
    result = source.isel(solution=[0]) if source is not None and "x" in source else xr.Dataset()
    variables = {"x": (("solution", "variable"), x), "f": (("solution", "objective"), problem.evaluate(x))}
    return result.assign(variables).assign_coords(variable=list(problem.space.names))
