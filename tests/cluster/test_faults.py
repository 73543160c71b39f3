"""Real processes are killed and frozen here, all of them started by the test."""

import concurrent.futures
import contextlib
import json
import os
import signal
import subprocess
import sys
import time

import dask.config
import distributed
import numpy as np
import pytest
from helpers import (
    assert_same_search,
    assert_valid_result,
    make_qubo,
    read_evaluation_counts,
    start_script,
    wait_until,
)

import dmeta


@pytest.fixture(autouse=True)
def _set_short_timeouts():
    with dask.config.set({"dmeta.silence": "3s", "dmeta.worker-timeout": "4s"}):
        yield


@pytest.fixture
def start_run(tmp_path):
    """Start a run, and return once every island has reported."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:

        def start(problem, **options):
            run = pool.submit(dmeta.minimize, problem, checkpoint=tmp_path / "run.npz", **options)
            wait_until(lambda: min(read_evaluation_counts(tmp_path / "run.npz")) > 0 or run.done())
            return run

        yield start


class ProcessCluster:
    """A scheduler and workers with no nanny to restart them."""

    def __init__(self, directory):
        self.file, self.started = directory / "scheduler.json", []
        self.scheduler = self._start_process("scheduler", "--port", "0")
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.client = distributed.Client(scheduler_file=str(self.file), timeout=20)

    def _start_process(self, role, *options):
        loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command = [sys.executable, "-m", "dask", role, "--scheduler-file", self.file, *loopback, *options]
        self.started.append(subprocess.Popen(command, stderr=subprocess.DEVNULL))
        return self.started[-1]

    def add_workers(self, count):
        expected_count = len(self.client.nthreads()) + count
        workers = [self._start_process("worker", "--no-nanny", "--nthreads", "1") for _ in range(count)]
        self.client.wait_for_workers(expected_count, timeout=90)
        return workers


@pytest.fixture
def processes(tmp_path):
    processes = ProcessCluster(tmp_path)
    yield processes
    with contextlib.suppress(TimeoutError):
        processes.client.close(timeout=2)
    for process in processes.started:
        process.kill()
        process.wait()


@pytest.mark.parametrize(
    ("fault", "synchronous"), [(signal.SIGKILL, False), (signal.SIGKILL, True), (signal.SIGSTOP, True)]
)
def test_islands_continue_after_losing_a_worker(processes, start_run, fault, synchronous):
    workers = processes.add_workers(2)
    with dask.config.set({"dmeta.silence": "200s"}):  # both load their kernels before silence counts
        dmeta.minimize(make_qubo(), client=processes.client, islands=2, max_evaluations=2)
    options = {"islands": 4, "seed": 1, "synchronous": synchronous, "max_evaluations": 8000}
    run = start_run(make_qubo(0.001), client=processes.client, **options)
    workers[0].send_signal(fault)
    result = run.result()
    assert_valid_result(result)
    assert result.stop_reason == "max_evaluations"
    assert result.evaluations.sum() == 8000
    assert result.recoveries.sum() >= 2
    assert len(set(result.worker.values)) == 1
    if synchronous:
        assert_same_search(result, dmeta.minimize(make_qubo(), **options))
    wait_until(lambda: not processes.client.run_on_scheduler(_make_queue_lister()), 10)


def _make_queue_lister():
    return lambda dask_scheduler: list(dask_scheduler.extensions["queues"].queues)


def test_islands_wait_for_a_first_worker_and_spread_to_a_late_one(processes, tmp_path):
    stop = tmp_path / "stop"
    energy = make_qubo(0.001).function

    def count_started_islands(dask_worker):
        actors = dask_worker.state.actors.values()
        return sum(getattr(actor, "_version", None) is not None for actor in actors)

    def evaluate_until_stopped(x):
        (tmp_path / f"worker-{os.getpid()}").touch()
        return -1e9 if stop.exists() else energy(x)

    with dask.config.set({"dmeta.worker-timeout": "90s"}), concurrent.futures.ThreadPoolExecutor(1) as pool:
        problem = dmeta.Problem(evaluate_until_stopped, make_qubo().space)
        options = {"islands": 4, "target": -1e9, "max_seconds": 200}
        run = pool.submit(dmeta.minimize, problem, client=processes.client, **options)
        for _ in range(2):
            (worker,) = processes.add_workers(1)
            wait_until((tmp_path / f"worker-{worker.pid}").exists)
        wait_until(lambda: list(processes.client.run(count_started_islands).values()) == [2, 2])
        stop.touch()
        result = run.result()
    assert sorted(np.unique(result.worker, return_counts=True)[1]) == [2, 2]
    assert result.recoveries.sum() == 0


@pytest.mark.parametrize("lost", ["workers", "scheduler"])
def test_the_best_so_far_outlives_the_cluster(processes, start_run, lost):
    (worker,) = processes.add_workers(1)
    run = start_run(make_qubo(), client=processes.client, islands=2, max_seconds=300)
    (worker if lost == "workers" else processes.scheduler).kill()
    result = run.result()
    assert result.stop_reason == f"{lost}_lost"
    assert_valid_result(result)


def test_a_cluster_without_workers_is_an_error(processes):
    with pytest.raises(dmeta.ClusterError, match="No worker started the search"):
        dmeta.minimize(make_qubo(), client=processes.client)


def test_a_killed_client_leaves_no_actor_or_queue(processes, tmp_path):
    processes.add_workers(2)
    script = """
        from distributed import Client
        client = Client(scheduler_file="scheduler.json")
        dmeta.minimize(make_qubo(0.001), client=client, islands=2, max_seconds=300, checkpoint="run.npz")
    """
    with start_script(tmp_path, script) as process:
        wait_until(lambda: min(read_evaluation_counts(tmp_path / "run.npz")) > 0)
        process.kill()

    def list_leftovers(dask_worker):
        import threading

        return [*dask_worker.state.actors, *(t.name for t in threading.enumerate() if "dmeta" in t.name)]

    wait_until(lambda: not any(processes.client.run(list_leftovers).values()), 30)
    wait_until(lambda: not processes.client.run_on_scheduler(_make_queue_lister()), 10)


def test_a_suspended_client_continues(processes, tmp_path):
    processes.add_workers(1)
    script = """
        import dask.config, distributed
        dask.config.set({"dmeta.silence": "2s", "dmeta.worker-timeout": "3s"})
        client = distributed.Client(scheduler_file="scheduler.json")
        result = dmeta.minimize(make_qubo(0.001), client=client, max_evaluations=4000, checkpoint="run.npz")
        print(result.stop_reason)
    """
    with start_script(tmp_path, script) as process:
        wait_until(lambda: min(read_evaluation_counts(tmp_path / "run.npz")) > 0)
        process.send_signal(signal.SIGSTOP)
        time.sleep(6)  # the fault itself: longer than both timeouts
        process.send_signal(signal.SIGCONT)
        assert process.communicate(timeout=90)[0] == "max_evaluations\n"


def test_an_objective_that_kills_every_worker_fails_its_run(monkeypatch):
    monkeypatch.setattr("dmeta.cluster.retry.MAX_RETRIES", 1)
    with dask.config.set({"dmeta.worker-timeout": "90s"}), dmeta.local_cluster(1) as client:
        with pytest.raises(dmeta.ObjectiveError, match=r"ended its process.*\nat x = \[") as raised:
            dmeta.minimize(dmeta.Problem(lambda x: os._exit(1), dmeta.Binary(4)), client=client)
        assert raised.value.status == "lost"
        # The probes succeed, so the first crash is that of an island.
        options = {
            "client": client,
            "max_evaluations": 40,
            "seed": 1,
            "synchronous": True,
            "initial": np.zeros((6, 1)),
        }
        crashing = dmeta.Problem(
            lambda x: os._exit(1) if x[0] > 0.8 else x[0], dmeta.Real([0], [1]), on_error="rank_last"
        )
        monkeypatch.setattr("dmeta.cluster.retry.MAX_RETRIES", 3)
        result = dmeta.minimize(crashing, dmeta.DifferentialEvolution(), **options)
        returning_nan = dmeta.Problem(lambda x: np.nan if x[0] > 0.8 else x[0], dmeta.Real([0], [1]))
        expected = dmeta.minimize(returning_nan, dmeta.DifferentialEvolution(), **options | {"client": None})
        assert_same_search(result, expected)
        assert result.failures.item() == expected.failures.item() > 0
        monkeypatch.setattr("dmeta.cluster.retry.MAX_RETRIES", 1)
        with dmeta.TaskPool(client, lambda job: job or os._exit(1), [0, 1]) as pool:
            failure, success = sorted(pool)
    assert "lost its worker 2 times" in str(failure.error)
    assert success.value == 1


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_study_survives_a_lost_worker(processes, tmp_path, fault):
    workers = processes.add_workers(2)
    options, energy, pid = (
        {"runs": 6, "max_evaluations": 100, "seed": 1},
        make_qubo().function,
        workers[0].pid,
    )

    def energy_after_fault(x):
        """Block the first worker in its job, and let the second wait until that has happened."""
        while os.getpid() == pid or not (tmp_path / str(pid)).exists():
            (tmp_path / str(os.getpid())).touch()
            time.sleep(0.05)
        return energy(x)

    problem = dmeta.Problem(energy_after_fault, make_qubo().space, name="energy")
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        run = pool.submit(dmeta.study, problem, client=processes.client, **options)
        wait_until(lambda: (tmp_path / str(pid)).exists() or run.done())
        workers[0].send_signal(fault)
        assert run.result().best.equals(dmeta.study(make_qubo(), **options).best)
    if fault == signal.SIGSTOP:
        assert len(processes.client.nthreads()) == 2  # it did not wait for the scheduler to drop the worker


@pytest.mark.parametrize("cluster", ["contextlib.nullcontext()", "dmeta.local_cluster(1)"])
def test_ctrl_c_while_the_objective_runs_a_program_returns_the_best_so_far(tmp_path, cluster):
    script = f"""
        import contextlib, os, signal, subprocess
        signal.signal(signal.SIGINT, signal.default_int_handler)  # test runners may ignore it
        program = (
            "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_DFL); "
            "os.symlink(str(os.getpid()), 'pid'); time.sleep(300)"
        )
        energy = make_qubo().function

        def run_program(x):
            if os.path.exists("start"):
                subprocess.run([sys.executable, "-c", program], check=True)
            return energy(x)

        problem = dmeta.Problem(run_program, make_qubo().space, on_error="rank_last")
        with {cluster} as client:
            result = dmeta.minimize(problem, client=client, islands=2, max_seconds=300, checkpoint="run.npz")
        print(json.dumps([result.stop_reason, result.f[0].item(), result.failures.sum().item()]))
    """
    with start_script(tmp_path, script, start_new_session=True) as process:
        wait_until(lambda: min(read_evaluation_counts(tmp_path / "run.npz")) > 0)
        (tmp_path / "start").touch()
        wait_until((tmp_path / "pid").is_symlink)
        os.killpg(process.pid, signal.SIGINT)  # as a terminal does
        stdout, stderr = process.communicate(timeout=90)  # returns only once the program has exited too
    reason, best, failure_count = json.loads(stdout)
    assert (process.returncode, reason, failure_count) == (0, "interrupted", 0)
    assert best < -30
    assert "Traceback" not in stderr


def test_workers_compile_once_between_them(tmp_path):
    script = """
        def log_compilations():
            from dmeta.jit import cache

            def save_kernel(name, result, save=cache.save_kernel):
                with open("compiled.log", "a") as log:
                    print(name, file=log)
                save(name, result)

            cache.save_kernel = save_kernel

        with dmeta.local_cluster(2) as client:
            client.run(log_compilations)
            dmeta.minimize(make_qubo(), dmeta.AntColony(), client=client, islands=2, max_evaluations=100)
    """
    with start_script(
        tmp_path, script, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    ) as process:
        _, err = process.communicate(timeout=200)
    assert process.returncode == 0
    assert "Compiling" in err
    compiled = (tmp_path / "compiled.log").read_text().split()
    assert len(compiled) == len(set(compiled)) > 3
