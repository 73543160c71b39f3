import itertools
import signal

import numpy as np
import pytest
from helpers import (
    assert_same_search,
    make_qubo,
    read_evaluation_counts,
    start_script,
    wait_until,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from own_algorithm import Evolution

import dmeta
from dmeta.storage.checkpoint import read_header

OPTIONS = {"islands": 3, "seed": 7}


@settings(max_examples=15)
@given(budgets=st.lists(st.integers(1, 2500), min_size=2, max_size=4, unique=True), islands=st.integers(1, 3))
def test_a_run_resumed_with_larger_budgets_ends_as_an_uninterrupted_one(tmp_path_factory, budgets, islands):
    path = tmp_path_factory.mktemp("run") / "run.npz"
    for budget in sorted(budgets):
        result = dmeta.minimize(make_qubo(), islands=islands, seed=7, max_evaluations=budget, checkpoint=path)
    assert_same_search(result, dmeta.minimize(make_qubo(), islands=islands, seed=7, max_evaluations=budget))
    assert [file.name for file in path.parent.iterdir()] == ["run.npz"]


@pytest.mark.parametrize("signal_number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_run_resumes_exactly(tmp_path, signal_number):
    path = tmp_path / "run.npz"
    script = f"dmeta.minimize(make_qubo(0.001), max_evaluations=50_000, checkpoint='run.npz', **{OPTIONS})"
    with start_script(tmp_path, script) as process:
        wait_until(lambda: min(read_evaluation_counts(path)) > 0)
        with pytest.raises(dmeta.InputError, match="Another run is writing"):
            dmeta.minimize(make_qubo(), checkpoint=path, **OPTIONS)
        process.send_signal(signal_number)
    assert process.returncode == -signal_number
    status = read_header(path)["status"]
    assert status["stop_reason"] == ("terminated" if signal_number == signal.SIGTERM else None)
    resumed = dmeta.minimize(make_qubo(), islands=3, max_evaluations=50_000, checkpoint=path)
    assert resumed.seed == 7
    assert_same_search(resumed, dmeta.minimize(make_qubo(), max_evaluations=50_000, **OPTIONS))


@pytest.fixture
def checkpoint_path(tmp_path):
    dmeta.minimize(make_qubo(), max_evaluations=500, checkpoint=tmp_path / "run.npz", **OPTIONS)
    return tmp_path / "run.npz"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"problem": make_qubo(seed=1)}, "now evaluate differently"),
        ({"problem": dmeta.Problem(np.sum, dmeta.Binary(60))}, "another problem"),
        ({"algorithm": dmeta.IteratedLocalSearch(population=12)}, "population = None, not 12"),
        ({"algorithm": dmeta.Genetic()}, "'IteratedLocalSearch', not 'Genetic'"),
        ({"islands": 2}, r"3 island\(s\), not 2"),
        ({"seed": 8}, "seed 7, not 8"),
        ({"topology": "ring"}, "topology = 'all', not 'ring'"),
    ],
)
def test_another_runs_checkpoint_is_rejected_and_unmodified(checkpoint_path, change, message):
    content = checkpoint_path.read_bytes()
    with pytest.raises(dmeta.InputError, match=message):
        dmeta.minimize(**{"problem": make_qubo(), "checkpoint": checkpoint_path, **OPTIONS, **change})
    assert checkpoint_path.read_bytes() == content


def test_the_error_for_another_problem_ends_with_its_resume_hint(checkpoint_path):
    problem = dmeta.Problem(np.sum, dmeta.Binary(60))
    problem.resume_hint = "Set legacy=True."
    with pytest.raises(dmeta.InputError, match=r"another problem.* Set legacy=True\.$"):
        dmeta.minimize(problem, checkpoint=checkpoint_path, **OPTIONS)


def test_an_unwritable_path_fails_before_the_search(tmp_path):
    calls = []
    (tmp_path / "file").touch()
    with pytest.raises(dmeta.InputError, match="Cannot write"):
        dmeta.minimize(dmeta.Problem(calls.append, dmeta.Binary(3)), checkpoint=tmp_path / "file" / "run.npz")
    assert not calls


def test_a_write_error_keeps_the_run_and_the_last_checkpoint(tmp_path, caplog):
    path, energy = tmp_path / "run.npz", make_qubo().function

    def fill_disk(x):
        if not (partial := tmp_path / ".run.npz.partial").is_symlink():
            partial.symlink_to("/dev/full")
        return energy(x)

    result = dmeta.minimize(dmeta.Problem(fill_disk, make_qubo().space), max_evaluations=99, checkpoint=path)
    assert result.evaluations.sum() == 99
    assert "Could not save" in caplog.text
    assert read_evaluation_counts(path) == [0]


def test_an_exception_leaves_a_checkpoint_that_resumes_once_the_objective_is_fixed(tmp_path):
    calls, original = [], make_qubo().function

    def energy(x):
        calls.append(x)
        return original(x) if len(calls) < 700 else 1 / 0

    options = {"max_evaluations": 2000, **OPTIONS}
    with pytest.raises(dmeta.ObjectiveError):
        dmeta.minimize(dmeta.Problem(energy, make_qubo().space), checkpoint=tmp_path / "run.npz", **options)
    assert sum(read_evaluation_counts(tmp_path / "run.npz")) > 600
    resumed = dmeta.minimize(make_qubo(), checkpoint=tmp_path / "run.npz", **options)
    assert_same_search(resumed, dmeta.minimize(make_qubo(), **options))


@pytest.mark.parametrize("step", ["ask", "tell", "absorb"])
def test_an_exception_in_a_python_algorithm_keeps_the_last_consistent_checkpoint(step, tmp_path):
    call_counter = itertools.count()

    def fail_once_after_step(self, *arguments):
        returned = getattr(Evolution, step)(self, *arguments)
        is_migration = step == "absorb" and len(arguments[1].x) < self.children  # `tell` calls it too
        if (is_migration or step != "absorb") and next(call_counter) == 0:
            arguments[0].rng[0] += 1  # a partial update
            raise ArithmeticError
        return returned

    algorithm = type("Evolution", (Evolution,), {step: fail_once_after_step})()
    problem, path = dmeta.Problem(np.sum, dmeta.Real([0, 0], 1)), tmp_path / "run.npz"
    dmeta.minimize(problem, Evolution(), max_evaluations=90, checkpoint=path, **OPTIONS)
    with pytest.raises(ArithmeticError):
        dmeta.minimize(problem, algorithm, max_evaluations=900, checkpoint=path, **OPTIONS)
    resumed = dmeta.minimize(problem, algorithm, max_evaluations=900, checkpoint=path, **OPTIONS)
    assert_same_search(resumed, dmeta.minimize(problem, Evolution(), max_evaluations=900, **OPTIONS))


@settings(max_examples=25)
@given(
    budgets=st.lists(st.integers(1, 400), min_size=1, max_size=3),
    target=st.sampled_from([None, 0.0]),
    islands=st.integers(1, 2),
    exchange_every=st.sampled_from([None, 25]),
)
def test_a_noisy_batch_objective_resumes_exactly(tmp_path_factory, budgets, target, islands, exchange_every):
    def add_noise(x, generator):  # a row's noise depends on the row count
        return x[:, 0] + generator.normal(size=len(x))[::-1]

    problem = dmeta.Problem(add_noise, dmeta.Real([0, 0], 1), batch=True, noisy=True)
    options = {"seed": 1, "islands": islands, "exchange_every": exchange_every}
    path = tmp_path_factory.mktemp("run") / "run.npz"
    for budget in sorted(budgets):
        dmeta.minimize(problem, max_evaluations=budget, target=target, checkpoint=path, **options)
    resumed = dmeta.minimize(problem, max_evaluations=450, checkpoint=path, **options)
    assert_same_search(resumed, dmeta.minimize(problem, max_evaluations=450, **options))
