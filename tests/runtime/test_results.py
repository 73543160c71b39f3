"""What a result holds, and when a run stops."""

import contextlib
import gc
import json
import re
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import xarray

import dmeta
import dmeta_functions
from dmeta.runtime.island import Island

SPACE = dmeta.Real([-2, -2], [2, 2], names=["größe", "a/b"])
RUNS = {
    "bits": lambda: (dmeta.Problem(np.sum, dmeta.Binary(8)), None),
    "mixed islands": lambda: (dmeta.Problem(np.sum, SPACE), [dmeta.Annealing(), None]),
    "noisy front": lambda: (
        dmeta.Problem(lambda x, generator: x + generator.normal(size=2), SPACE, ["cost", "risk"], noisy=True),
        [dmeta.NSGA2a(), dmeta.AbYSS()],
    ),
    "infeasible": lambda: (dmeta.Problem(lambda x: (x[0], 1.0), SPACE, inequalities=1), None),
    "empty": lambda: (dmeta.Problem(lambda x: np.nan, SPACE), None),
}


@pytest.mark.parametrize("kind", RUNS)
def test_a_result_round_trips_through_netcdf_and_is_documented(kind, tmp_path):
    problem, algorithm = RUNS[kind]()
    result = dmeta.minimize(problem, algorithm, max_evaluations=500, seed=2**64 - 1)
    result.to_netcdf(tmp_path / "result.nc")
    loaded = xarray.load_dataset(tmp_path / "result.nc")
    xarray.testing.assert_identical(loaded, result)
    assert loaded["variable"].values.tolist() == list(problem.space.names)
    assert json.loads(loaded.attrs["settings"])["max_evaluations"] == 500
    repeated = dmeta.minimize(problem, algorithm, max_evaluations=500, seed=loaded.attrs["seed"])
    np.testing.assert_array_equal(repeated["x"], result["x"])
    dmeta.minimize(problem, algorithm, max_evaluations=5, initial=loaded)

    page = (Path(__file__).parents[2] / "docs" / "results.md").read_text(encoding="utf-8")
    assert {*result.variables, *result.attrs} <= set(re.findall(r"`(\w+)`", page))


def test_results_share_nothing():
    first, second = (dmeta.minimize(dmeta.Problem(np.sum, SPACE), max_evaluations=5) for _ in range(2))
    first["variable"].attrs["unit"] = first.attrs["unit"] = "m"
    third = dmeta.minimize(dmeta.Problem(np.sum, SPACE), max_evaluations=5)
    assert not second["variable"].attrs
    assert not third["variable"].attrs


def test_the_history_is_the_best_so_far():
    values = []
    problem = dmeta.Problem(lambda x: values.append(x @ x) or values[-1], SPACE)
    result = dmeta.minimize(problem, dmeta.DifferentialEvolution(), max_evaluations=1000, seed=1)
    result = result.isel(island=0, objective=0)
    best, evaluations = np.minimum.accumulate(values), result["history_evaluations"].values.astype(int)
    np.testing.assert_array_equal(result["history_f"], best[evaluations - 1])
    assert evaluations[[0, -1]].tolist() == [1, 1000]
    for count in 2 + np.flatnonzero(np.diff(best)):
        assert ((count <= evaluations) & (evaluations <= 1.02 * count)).any()
    assert (np.diff(result["history_seconds"]) >= 0).all()
    assert result["history_seconds"][-1] == result.attrs["seconds"]
    np.testing.assert_array_equal(result["history_iterations"][:-1], (evaluations[:-1] - 1) // 16)


def test_memory_stays_flat_though_every_evaluation_improves():
    def measure_peak(budget):
        decreasing = iter(range(0, -budget, -1))
        problem = dmeta.Problem(lambda x: next(decreasing), SPACE)
        tracemalloc.start()
        result = dmeta.minimize(problem, max_evaluations=budget, seed=1)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result["history_f"][0, -1, 0] == 1 - budget
        assert result.sizes["record"] < 1000
        return peak_bytes

    measure_peak(10)
    assert measure_peak(200_000) < measure_peak(2000) + 100_000


class WeightedSum:
    def __init__(self, fault):
        self.weights, self.fault, self.call_count = np.ones(2), fault, 0

    def __call__(self, x, *generator):
        self.call_count += 1
        if self.fault and self.call_count == 20:
            raise self.fault
        return x @ self.weights


@pytest.mark.parametrize(
    ("fault", "options"),
    [
        (None, {}),
        (None, {"batch": True, "noisy": True}),
        (KeyboardInterrupt, {}),
        (ArithmeticError, {}),
        ("compiled", {}),
    ],
)
def test_a_finished_run_is_freed_without_garbage_collection(fault, options, tmp_path, monkeypatch, request):
    references, prepare = [], Island.prepare

    def track_island(island, *arguments, **keywords):
        references.extend(map(weakref.ref, (island, island.problem, island.run_state.history)))
        prepare(island, *arguments, **keywords)

    def run_search(path):
        if fault == "compiled":
            problem = dmeta_functions.rastrigin(2)
        else:
            problem = dmeta.Problem(WeightedSum(fault), SPACE, **options)
            references.append(weakref.ref(problem.function.weights))
        with contextlib.suppress(dmeta.ObjectiveError):
            dmeta.minimize(problem, islands=2, threads=1, max_evaluations=400, checkpoint=path)

    run_search(tmp_path / "first.npz")  # numba's compiler creates cycles of its own
    references.clear()
    monkeypatch.setattr(Island, "prepare", track_island)
    gc.disable()
    request.addfinalizer(gc.enable)
    run_search(tmp_path / "second.npz")
    assert len(references) >= 6
    assert [reference() for reference in references if reference() is not None] == []


@pytest.mark.parametrize(("last_improvement", "end"), [(30, 130), (400, 800)])
def test_a_stall_needs_the_stall_limit_or_the_last_improvement_count(last_improvement, end):
    calls = iter(range(1, 10**6))
    # Improvements far below the resolution continue indefinitely.
    problem = dmeta.Problem(lambda x: 1000 - min(n := next(calls), last_improvement) - 1e-10 * n, SPACE)
    problem.patience = 100
    result = dmeta.minimize(problem, seed=1)
    assert (result.attrs["stop_reason"], result["evaluations"].item()) == ("stalled", end)


def test_a_budget_disables_the_stall_limit():
    problem = dmeta.Problem(lambda x: 1.0, SPACE)
    problem.patience = 100
    assert dmeta.minimize(problem, max_evaluations=5000)["evaluations"] == 5000
    assert dmeta.minimize(problem, target=0)["evaluations"] == 101
