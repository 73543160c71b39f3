"""Objectives that hang, crash or start processes, in the jobs of a study."""

import os
import time

import numpy as np
import pytest
import xarray
from helpers import make_qubo

import dmeta

pytestmark = pytest.mark.xdist_group("study-recovery")


@pytest.fixture(scope="module")
def client():
    with dmeta.local_cluster(1, threads=1) as client:
        yield client


def test_an_objective_may_use_multiprocessing(client):
    def square(value):
        return value**2

    def compute_objective(x):
        import multiprocessing

        with multiprocessing.Pool(1) as pool:
            return sum(pool.map(square, x.tolist()))

    square.__module__ = "__main__"  # as in a script
    problem = dmeta.Problem(compute_objective, dmeta.Binary(4))
    assert dmeta.minimize(problem, client=client, initial=[[1, 0, 1, 1]], max_evaluations=1).f.item() == 3


def test_max_seconds_ends_a_run_whose_objective_hangs(client):
    problem = dmeta.Problem(lambda x: sum(range(10**15)), dmeta.Binary(4))
    study = dmeta.study(problem, runs=2, client=client, max_seconds=0.2)
    assert study.stop_reason.values.tolist() == ["max_seconds"] * 2


def test_a_run_continues_from_its_checkpoint_after_losing_its_worker(client, tmp_path):
    energy, calls_path, runs_directory = make_qubo().function, tmp_path / "calls", tmp_path / "study.nc.runs"

    def compute_objective(x):
        with calls_path.open("a") as file:
            print(x.tolist(), file=file)
        if not (tmp_path / "crashed").exists():
            time.sleep(0.05)
            if list(runs_directory.glob("*.npz")):  # the driver has a checkpoint
                (tmp_path / "crashed").touch()
                os._exit(1)
        return energy(x)

    options = {"runs": 1, "max_evaluations": 2000, "seed": 1}
    problem = dmeta.Problem(compute_objective, make_qubo().space, name="energy")
    study = dmeta.study(problem, client=client, store=tmp_path / "study.nc", **options)
    assert (tmp_path / "crashed").exists()
    calls = calls_path.read_text().splitlines()
    assert calls.count(calls[0]) + calls.count(calls[1]) + calls.count(calls[2]) <= 4  # one resume check
    names = ["x", "best", "evaluations", "history_f"]
    xarray.testing.assert_equal(study[names], dmeta.study(make_qubo(), **options)[names])
    assert not runs_directory.exists()


def test_a_stored_study_checks_its_objective_on_the_workers(client, tmp_path):
    driver_pid = os.getpid()

    def make_problem(offset):
        def compute_outputs(x):
            assert os.getpid() != driver_pid
            return x.sum(), x[0] - offset

        return dmeta.Problem(compute_outputs, dmeta.Binary(12), inequalities=1)

    options = {"client": client, "store": tmp_path / "study.nc", "max_evaluations": 20}
    for runs in (1, 2):
        assert dmeta.study(make_problem(1), runs=runs, **options).finished.all()
    with pytest.raises(dmeta.InputError, match="different objective or constraint"):
        dmeta.study(make_problem(2), **options)


def test_a_crash_is_a_failure_of_its_solution(client):
    def make_problem(fail, **options):
        return dmeta.Problem(lambda x: fail() if x[:3].all() else float(x.sum()), dmeta.Binary(12), **options)

    options = {"runs": 2, "max_evaluations": 40, "seed": 1}
    problems = {on_error: make_problem(os.abort, on_error=on_error) for on_error in ("raise", "rank_last")}
    study = dmeta.study(problems, client=client, **options)
    assert all("SIGABRT\nat x = [1, 1, 1" in error for error in study.error.sel(problem="raise").values)
    expected = dmeta.study({"rank_last": make_problem(lambda: np.nan)}, **options)[["x", "failures"]]
    xarray.testing.assert_equal(study[["x", "failures"]].sel(problem=["rank_last"]), expected)
    assert expected.failures.sum() > 0


def test_timed_runs_use_both_threads_of_a_worker(threaded_client, tmp_path, monkeypatch):
    def wait_for_other_run(x):
        (tmp_path / str(os.getpid())).touch()
        while len(list(tmp_path.iterdir())) < 2:
            time.sleep(0.01)
        return 0.0

    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    threaded_client.cluster.new_spec["options"]["nthreads"] = 2
    old_addresses = list(threaded_client.nthreads())
    threaded_client.cluster.scale(3)
    threaded_client.wait_for_workers(3)
    threaded_client.retire_workers(old_addresses)
    problem = dmeta.Problem(wait_for_other_run, dmeta.Binary(4))
    assert dmeta.study(problem, runs=2, client=threaded_client, target=0, max_seconds=90).hit.all()
