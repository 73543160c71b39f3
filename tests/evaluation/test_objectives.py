"""Each supported form of objective function."""

import functools
import itertools
import pickle
import subprocess
import sys
import time

import numba
import numpy as np
import pytest

import dmeta
from dmeta.evaluation.threads import count_available_threads
from dmeta.runtime import loop_runner

SPACE = dmeta.Real([-2, -2, -2], [2, 2, 2], names=["a", "b", "c"])
needs_two_cores = pytest.mark.skipif(count_available_threads() < 2, reason="needs two CPUs")


def sphere(x):
    return (x[0] - 1) * (x[0] - 1) + x[1] * x[1] + x[2] * x[2]


def run_search(function, budget=1000, threads=1, space=SPACE, **options):
    problem = dmeta.Problem(function, space, **options)
    return dmeta.minimize(problem, max_evaluations=budget, seed=1, threads=threads)


def assert_same_search(a, b):
    for name in ("x", "f", "evaluations", "failures", "history_f", "history_evaluations"):
        np.testing.assert_array_equal(a[name], b[name], err_msg=name)


class Model:
    def __call__(self, x):
        return sphere(x)

    def compute_error(self, x, offset):
        return sphere(x) + offset


def overwrite_input(x):
    value = sphere(x.T)
    x[...] = np.nan
    return value


def reuse_output(x, buffer=np.zeros(1)):  # noqa: B008
    buffer[0] = sphere(x)
    return buffer


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (Model(), False),
        (functools.partial(Model().compute_error, offset=0), False),
        (lambda x: float(sphere(x)), False),
        (lambda x: [sphere(x)], False),
        (lambda x: np.array(sphere(x)), False),
        (overwrite_input, False),
        (reuse_output, False),
        (numba.njit(sphere), False),
        (numba.jit(sphere, forceobj=True), False),
        (lambda x: sphere(x.T), True),
        (lambda x: sphere(x.T)[:, None], True),
        (lambda x: sphere(x.T).tolist(), True),
        (overwrite_input, True),
    ],
)
def test_every_form_of_an_objective_gives_the_same_search(function, batch):
    assert_same_search(run_search(function, batch=batch), run_search(sphere))


@pytest.mark.parametrize("rows", [2, 3])
def test_a_batch_function_may_return_a_vector_per_column(rows):
    problem = dmeta.Problem(lambda x: (x[:, 0], x[:, 1]), SPACE, objectives=2, batch=True)
    x = np.arange(3.0 * rows).reshape(rows, 3)
    np.testing.assert_array_equal(problem.evaluate(x), x[:, :2])


def test_a_closure_sees_its_variables_at_their_current_values():
    problem = dmeta.Problem(lambda x: abs(x[0] - centre), dmeta.Real(-2, 2))
    for centre in (1, -1):
        assert dmeta.minimize(problem, seed=1, max_evaluations=1000)["x"].item() == pytest.approx(
            centre, abs=1e-3
        )


def test_bits_and_integers_arrive_as_signed_integers():
    assert run_search(lambda x: (x - 1).sum(), space=dmeta.Binary(6))["f"].item() == -6
    assert (
        run_search(lambda x: "dmeta".index("t", 0, 4 + x[0]) - x[0], space=dmeta.Integer(0, 9))["f"].item()
        == -6
    )


def test_a_jitted_objective_is_never_stale():
    def define_objective(centre):
        namespace = {}
        exec(f"def objective(x): return abs(x[0] - {centre})", namespace)
        return numba.njit(namespace["objective"])

    for centre in (1, -1):
        assert run_search(define_objective(centre))["x"][0, 0] == pytest.approx(centre, abs=1e-2)


@pytest.mark.parametrize(
    "function",
    [
        numba.njit(lambda x: (x[0], 1, x[1] > 0)),
        numba.njit(lambda x: np.array([x[0], 1.0, 1.0 * (x[1] > 0)])),
        numba.njit(lambda x, one=1.0: (x[0], one, 1.0 * (x[1] > 0))),
        numba.njit("UniTuple(float64, 3)(float64[:])")(lambda x: (x[0], 1.0, 1.0 * (x[1] > 0))),
    ],
    ids=["mixed tuple", "array", "default argument", "own signature"],
)
def test_a_jitted_objective_may_return_several_numbers(function):
    problem = dmeta.Problem(function, SPACE, objectives=2, inequalities=1)
    x = [[0.5, 1, 0], [-1, -1, 0]]
    assert problem.evaluate(x).tolist() == [[0.5, 1], [-1, 1]]
    assert problem.violation(x).tolist() == [1, 0]


@numba.njit
def compute_slowly(x):
    """Slow enough for threads, and raises in a corner of the space."""
    if x[0] < -1.9 and x[1] > 0:
        raise ValueError("no steady state")
    total = 0.0
    for i in range(5000):
        total += np.sin(x[1] + i) ** 2
    return (x[0] + 1.8) ** 2 + 1e-3 * total


@needs_two_cores
def test_threads_never_change_a_seeded_result(monkeypatch):
    thread_counts, set_num_threads = [], numba.set_num_threads
    monkeypatch.setattr(numba, "set_num_threads", lambda n: (thread_counts.append(n), set_num_threads(n)))
    monkeypatch.setattr(loop_runner, "MIN_SECONDS_BEFORE_COMPILING", 0)
    serial, threaded = (
        run_search(compute_slowly, threads=threads, on_error="rank_last") for threads in (1, 2)
    )
    assert 2 in thread_counts
    assert serial["failures"] > 0
    assert_same_search(serial, threaded)


@needs_two_cores
def test_a_short_run_does_not_load_the_threaded_loop(monkeypatch):
    monkeypatch.setattr(loop_runner, "MIN_SECONDS_BEFORE_LOADING", np.inf)
    monkeypatch.setattr(loop_runner, "MIN_SECONDS_BEFORE_COMPILING", np.inf)
    problem = dmeta.Problem(compute_slowly, SPACE, on_error="rank_last")
    dmeta.minimize(problem, threads=2, max_evaluations=100)
    assert [is_threaded for *_, is_threaded in problem.evaluator.loop_cache] == [False]


@pytest.mark.parametrize("threads", [1, pytest.param(2, marks=needs_two_cores)])
def test_a_jitted_objectives_exception_names_its_solution(threads):
    with pytest.raises(dmeta.ObjectiveError, match="ValueError: no steady state") as raised:
        run_search(compute_slowly, threads=threads)
    assert raised.value.solution[0] < -1.9
    assert raised.value.solution[1] > 0
    assert np.isfinite(raised.value.result["f"].item())


@needs_two_cores
def test_threads_work_in_a_fresh_process_whose_kernels_are_cached():
    run_search(compute_slowly, 50, threads=2, on_error="rank_last")
    script = """if True:
        import dmeta, numba, numpy as np
        slow = numba.njit(lambda x: np.sin(x[0] + np.arange(5000.0)).sum())
        problem = dmeta.Problem(slow, dmeta.Real([0] * 3, [1] * 3))
        print(int(dmeta.minimize(problem, threads=2, max_evaluations=500)["evaluations"].sum()))
    """
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "500\n", "")


def raise_if_large(x):
    if np.any(x[..., 0] > 1.5):
        raise ZeroDivisionError("singular")
    return sphere(x.T)


@pytest.mark.parametrize("batch", [False, True])
def test_an_exception_stops_the_run_and_keeps_the_best_so_far(batch):
    values = []

    def function(x):
        value = raise_if_large(x) if len(values) > 40 else sphere(x.T)
        values.extend(np.atleast_1d(value))
        return value

    with pytest.raises(dmeta.ObjectiveError, match=r"ZeroDivisionError: singular\nat x = \[1\.") as raised:
        run_search(function, batch=batch)
    error = raised.value
    assert isinstance(error.__cause__, ZeroDivisionError)
    assert error.solution[0] > 1.5
    assert error.result.attrs["stop_reason"] == "error"
    assert error.result["f"].item() == min(values[: error.result["evaluations"].item()])
    assert batch or error.result["evaluations"] == len(values)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(error)).solution, error.solution)


@pytest.mark.parametrize("batch", [False, True])
def test_exceptions_may_rank_last_and_the_first_is_shown(batch, caplog):
    result = run_search(raise_if_large, batch=batch, on_error="rank_last")
    assert result["failures"] > 1
    assert caplog.text.count("ZeroDivisionError: singular") == 1
    assert_same_search(result, run_search(lambda x: np.nan if x[0] > 1.5 else sphere(x)))


def test_a_batch_function_that_works_only_on_single_rows_still_raises():
    with pytest.raises(dmeta.ObjectiveError, match="TypeError"):
        run_search(lambda x: float(x[:, 0].squeeze()), batch=True)


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda x: None, {}, "returned None"),
        (lambda x: "1.5", {}, "1.5"),
        (lambda x: 1j, {}, "1j"),
        (lambda x: x, {}, r"return 1 number.*3"),
        (lambda x: (1.0, 2.0), {}, r"return 1 number.*`objectives=`"),
        (lambda x: 1.0, {"objectives": 2}, "return 2 number"),
        (lambda x: (1.0, None), {"inequalities": 1}, "returned None"),
        (lambda x: (1.0, x), {"inequalities": 2}, "return 3 number"),
        (lambda x: x.sum(), {"batch": True}, r"shape \(\)"),
        (lambda x: x.T[:2], {"batch": True, "objectives": 2}, r"shape \(2, 100\)"),
    ],
)
@pytest.mark.parametrize("on_error", ["raise", "rank_last"])
def test_a_wrong_return_value_is_reported_at_the_first_call(function, options, message, on_error):
    calls = []
    with pytest.raises(dmeta.InputError, match=message):
        run_search(lambda x: (calls.append(1), function(x))[1], on_error=on_error, **options)
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: (x[0], x[1]), "return 1 number"),
        (lambda x: x.missing, "cannot compile"),
        (lambda: 1.0, "cannot compile"),
    ],
)
def test_a_wrong_jitted_objective_is_reported(function, message):
    with pytest.raises(dmeta.InputError, match=message):
        run_search(numba.njit(function))


@pytest.mark.parametrize("batch", [False, True])
def test_a_noisy_result_is_the_mean_of_fresh_replicates(batch):
    def noisy(x, random):
        return sphere(x.T) + random.normal(size=x.shape[:-1])

    result, repeated = (run_search(noisy, noisy=True, replicates=400, batch=batch) for _ in range(2))
    assert_same_search(result, repeated)
    expected = sphere(result["x"].values[0])
    assert result["f_search"].item() < expected - 2  # the minimum of many draws is biased
    assert result["f"].item() == pytest.approx(expected, abs=0.2)
    assert result["f_error"].item() == pytest.approx(1 / 20, rel=0.15)
    assert result["evaluations"] == 1000


def test_failed_replicates_are_excluded_from_the_mean():
    def fail_randomly(x, random):
        return random.normal(5.0) if random.random() < 0.25 else np.nan

    result = run_search(fail_randomly, 100, noisy=True, replicates=1600)
    assert result["f"].item() == pytest.approx(5, abs=0.2)
    assert result["f_error"].item() == pytest.approx(1 / 20, rel=0.15)


def test_each_evaluation_draws_its_own_noise():
    draws = []
    run_search(lambda x, random: draws.append(random.random()) or 0.0, 300, noisy=True)
    assert len(set(draws)) == len(draws) == 300 + 16
    problem, x = dmeta.Problem(lambda x, random: random.random(), SPACE, noisy=True), np.zeros((5, 3))
    assert (problem.evaluate(x, seed=1) == problem.evaluate(x, seed=1)).all()
    assert len(np.unique([problem.evaluate(x, seed) for seed in (1, 2, None, None)])) == 20


@pytest.mark.parametrize("fast_call_count", [0, 3000])
def test_a_slow_objective_honours_max_seconds_even_after_a_fast_start(fast_call_count, monkeypatch):
    calls, tick_counter = [], itertools.count()

    def read_clock():
        return 0.1 * max(len(calls) - fast_call_count, 0) + 1e-9 * next(tick_counter)

    problem = dmeta.Problem(lambda x: calls.append(1) or sphere(x), SPACE)
    dmeta.minimize(dmeta.Problem(sphere, SPACE), max_evaluations=1)  # compiles with the real clock
    monkeypatch.setattr(time, "monotonic", read_clock)
    monkeypatch.setattr(time, "perf_counter", read_clock)
    result = dmeta.minimize(problem, max_seconds=0.25, seed=1)
    assert result.attrs["stop_reason"] == "max_seconds"
    assert result["evaluations"] == len(calls) == fast_call_count + 3


def test_an_objective_may_run_a_search_of_its_own():
    def outer(x):
        return run_search(lambda y: (y[0] - x[0]) ** 2 + x[0] ** 2, 300, space=dmeta.Real(-1, 1))["f"].item()

    assert run_search(outer, 100, space=dmeta.Real(-1, 1))["f"].item() < 1e-2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"function": 3}, "must be a function"),
        ({"space": [(0, 1)]}, r"dmeta.Real\(lower, upper\)"),
        ({"objectives": 0}, "objectives must be"),
        ({"objectives": "cost"}, "objectives must be"),
        ({"objectives": ["cost", "cost"]}, "different names"),
        ({"inequalities": -1}, "inequalities"),
        ({"tolerance": np.nan}, "tolerance"),
        ({"replicates": 1}, "replicates"),
        ({"on_error": "ignore"}, "'raise' or 'rank_last'"),
    ],
)
def test_a_bad_problem_is_rejected(options, message):
    with pytest.raises(dmeta.InputError, match=message):
        dmeta.Problem(**{"function": sphere, "space": SPACE, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"problem": sphere}, r"dmeta.Problem\(function, space\)"),
        ({"algorithm": dmeta.Annealing}, "an instance"),
        ({"algorithm": dmeta.AntColony()}, "requires a Binary or Permutation space"),
        ({"algorithm": []}, "algorithm"),
        ({"algorithm": [None, None], "islands": 1}, "2 algorithms"),
        ({"islands": 0}, "islands"),
        ({"threads": 1.5}, "threads"),
        ({"seed": -1}, "seed"),
        ({"seed": 2**64}, "seed"),
        ({"target": np.nan}, "target"),
        ({"problem": dmeta.Problem(sphere, SPACE, 2), "target": 0}, "single objective"),
        ({"max_evaluations": 0}, "max_evaluations"),
        ({"max_evaluations": np.inf}, "max_evaluations"),
        ({"max_evaluations": "100"}, "max_evaluations"),
        ({"max_seconds": 0}, "max_seconds"),
        ({"progress": print}, "progress must be True, False or None"),
        ({"topology": "rings"}, "Did you mean 'ring'"),
        ({"initial": [0, 0]}, r"shape \(k, 3\)"),
        ({"initial": [0, 3, 0]}, r"b = 3, outside \[-2, 2\]"),
        ({"initial": {"a": 0}}, "rows of 3 numbers"),
        ({"initial": np.zeros((20, 3))}, "starting population of 19"),
    ],
)
def test_bad_arguments_are_rejected(options, message):
    with pytest.raises(dmeta.InputError, match=message):
        dmeta.minimize(**{"problem": dmeta.Problem(sphere, SPACE), **options})


def test_tell_needs_an_ask_and_one_value_for_each_solution():
    search = dmeta.AskTell(SPACE, seed=1)
    with pytest.raises(dmeta.InputError, match="ask"):
        search.tell([1.0])
    assert search.result().sizes["solution"] == 0
    x = search.ask()
    with pytest.raises(dmeta.InputError, match="shape"):
        search.tell([1.0])
    search.tell(sphere(x.T))
    assert search.result()["f"].item() == sphere(x.T).min()
