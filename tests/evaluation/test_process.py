"""`Problem(timeout=)`. Objectives are closures, so that children do not import this module."""

import functools
import os
import signal
import subprocess
import sys
import textwrap
import threading
import time

import numba
import numpy as np
import psutil
import pytest
from helpers import assert_same_search, wait_until

import dmeta
from dmeta.evaluation.base import EvaluationLimits
from dmeta.evaluation.cpu_quota import read_cpu_quota

SPACE = dmeta.Real([0, 0], [10, 10])
OK, RAISE, HANG, SEGFAULT, EXIT, KILL = range(6)


def make_faulty_objective():
    def compute_objective(x):
        if x[0] == RAISE:
            raise ValueError("diverged")
        if x[0] == HANG:
            sum(range(10**15))  # holds the GIL and ignores signals
        if x[0] == EXIT:
            os._exit(3)
        if x[0] in (SEGFAULT, KILL):
            os.kill(os.getpid(), signal.SIGSEGV if x[0] == SEGFAULT else signal.SIGKILL)
        return x[1]

    return compute_objective


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_each_failure_names_its_cause_and_solution():
    problem = dmeta.Problem(make_faulty_objective(), SPACE, timeout=1)
    for fault, status, message in [
        (RAISE, "failed", "ValueError: diverged"),
        (HANG, "timeout", "timeout=1s"),
        (SEGFAULT, "lost", "SIGSEGV"),
        (EXIT, "lost", "exit code 3"),
    ]:
        with pytest.raises(dmeta.ObjectiveError, match=rf"{message}\nat x = \[{fault}.0, 7.0\]") as caught:
            problem.evaluate([[OK, 1], [fault, 7]])
        assert (caught.value.status, caught.value.solution.tolist()) == (status, [fault, 7])
    assert problem.evaluate([[OK, 4]]).item() == 4


@pytest.mark.parametrize(("timeout", "batch"), [(60, False), (None, False), (60, True)])
def test_only_the_failing_rows_rank_last(timeout, batch):
    objective, failures = make_faulty_objective(), {}
    function = (lambda rows: [objective(x) for x in rows]) if batch else objective
    problem = dmeta.Problem(function, SPACE, on_error="rank_last", timeout=timeout, batch=batch)
    x = np.column_stack([np.zeros(200), np.linspace(0, 10, 200)])
    x[[100, 150, 151, 199], 0] = RAISE, KILL, EXIT, RAISE
    limits = EvaluationLimits(report_failure=failures.__setitem__)
    values = problem.build_process_evaluator().evaluate_batch(x, 0, 0, limits)
    np.testing.assert_array_equal(values[:, 0], np.where(x[:, 0], np.nan, x[:, 1]))
    assert failures == {100: "failed", 150: "lost", 151: "lost", 199: "failed"}


def test_a_timeout_ends_every_program_and_runs_finally_blocks(tmp_path):
    def run_programs(x):
        script = (
            f"trap '' TERM; (setsid sleep 600 & echo $! $$ {os.getpid()} > {tmp_path}/pids); exec sleep 600"
        )
        try:
            subprocess.run(["sh", "-c", script])
        finally:
            (tmp_path / "cleaned").touch()

    assert np.isnan(dmeta.Problem(run_programs, SPACE, timeout=2, on_error="rank_last").evaluate([[0, 0]]))
    assert [is_running(int(pid)) for pid in (tmp_path / "pids").read_text().split()] == [False] * 3
    assert (tmp_path / "cleaned").exists()


def test_a_search_reuses_one_child_and_equals_the_search_without_timeout(tmp_path):
    def compute_objective(x, rng):
        (tmp_path / str(os.getpid())).touch()
        return x @ x + rng.normal()

    def search(**options):
        problem = dmeta.Problem(compute_objective, SPACE, noisy=True, **options)
        return dmeta.minimize(problem, dmeta.DifferentialEvolution(), seed=1, max_evaluations=300, target=-1)

    expected = search()
    assert [path.name for path in tmp_path.iterdir()] == [str(os.getpid())]
    assert_same_search(search(timeout=60), expected)
    pids = {int(path.name) for path in tmp_path.iterdir()} - {os.getpid()}
    assert len(pids) <= 2  # the search and its confirmation
    wait_until(lambda: not any(map(is_running, pids)))


def test_max_seconds_ends_a_hanging_evaluation_and_a_crashed_run_resumes(tmp_path):
    def compute_objective(x):
        with (tmp_path / "calls").open("ab") as file:
            file.write(b".")
            call_count = file.tell()
        if call_count == 10:
            os._exit(1)
        time.sleep(600 * (tmp_path / "hang").exists() * (call_count > 15))
        return x @ x

    problem = dmeta.Problem(compute_objective, SPACE, timeout=600)
    options = {"algorithm": dmeta.DifferentialEvolution(), "seed": 1, "max_evaluations": 40}
    search = functools.partial(dmeta.minimize, problem, checkpoint=tmp_path / "run.npz", **options)
    with pytest.raises(dmeta.ObjectiveError, match="exit code 1") as caught:
        search()
    assert caught.value.result.evaluations.sum() == 9
    (tmp_path / "hang").touch()
    stopped = search(max_seconds=3)
    assert (stopped.stop_reason, stopped.failures.sum()) == ("max_seconds", 0)
    (tmp_path / "hang").unlink()
    assert_same_search(search(), dmeta.minimize(dmeta.Problem(lambda x: x @ x, SPACE), **options))


def test_max_seconds_holds_if_the_first_evaluation_hangs():
    problem = dmeta.Problem(lambda x: time.sleep(600), SPACE, timeout=600)
    study = dmeta.study(problem, dmeta.DifferentialEvolution(), runs=1, max_seconds=0.2)
    assert (study.stop_reason.item(), study.evaluations.item()) == ("max_seconds", 0)


def test_a_child_follows_changes_to_data_and_is_replaced_if_it_exits_while_idle():
    offsets = [0]
    problem = dmeta.Problem(lambda x: (os.getpid(), offsets[0]), SPACE, 2, timeout=60)
    pid = int(problem.evaluate([[0, 0]])[0, 0])
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not psutil.pid_exists(pid))
    assert problem.evaluate([[0, 0]])[0, 0] != pid
    offsets[0] = 5
    assert problem.evaluate([[0, 0]])[0, 1] == 5


def test_compiling_is_not_part_of_the_timeout():
    def compile_slowly(x):
        with numba.core.compiler_lock.global_compiler_lock:
            time.sleep(1.2)
        return numba.njit(lambda x: x[0] + x[1])(x)

    problem = dmeta.Problem(compile_slowly, SPACE, timeout=1)
    assert problem.evaluate([[1, 2]]).item() == 3


def test_an_unguarded_script_may_use_multiprocessing_and_leaves_no_process_when_killed(tmp_path):
    script = """
        import multiprocessing, os, subprocess, dmeta
        def square(value):
            return value**2
        def compute_objective(x):
            with multiprocessing.Pool(1) as pool:
                total = sum(pool.map(square, x.tolist()))
                print(total, subprocess.Popen(["sleep", "600"], start_new_session=True).pid, flush=True)
                sum(range(10**15))
        dmeta.Problem(compute_objective, dmeta.Real([0, 0], [9, 9]), timeout=600).evaluate([[3, 4]])
    """
    (tmp_path / "script.py").write_text(textwrap.dedent(script))
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as process:
        try:
            total, program_pid = process.stdout.readline().split()
            pids = [child.pid for child in psutil.Process(process.pid).children(recursive=True)]
        finally:
            process.kill()
    assert float(total) == 25
    assert int(program_pid) in pids
    wait_until(lambda: not any(map(is_running, pids)))


@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "5s", True])
def test_an_invalid_timeout_is_rejected(timeout):
    with pytest.raises(dmeta.InputError, match="timeout must be a positive number of seconds"):
        dmeta.Problem(sum, SPACE, timeout=timeout)


def test_an_objective_that_no_child_can_load_is_rejected(tmp_path, monkeypatch):
    lock = threading.Lock()
    with pytest.raises(dmeta.InputError, match="cannot be pickled"):
        dmeta.Problem(lambda x: lock.locked(), SPACE, timeout=1).evaluate([[0, 0]])
    source = "import dmeta\ndef f(x): return 0\ndmeta.Problem(f, dmeta.Binary(1), timeout=9).evaluate([[0]])"
    (tmp_path / "unguarded_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(dmeta.InputError, match=r"cannot load the objective.*__main__"):
        __import__("unguarded_module")


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "max 100000"}, np.inf),
        ("0::/", {"cpu.max": "150000 100000"}, 2),
        ("0::/pod/task", {"pod/cpu.max": "300000 100000", "pod/task/cpu.max": "max 100000"}, 3),
        ("3:cpuset:/\n2:cpu,cpuacct:/id", {"cpu/cpu.cfs_quota_us": "50", "cpu/cpu.cfs_period_us": "100"}, 1),
        ("2:cpu,cpuacct:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, np.inf),
    ],
)
def test_the_cgroup_quota_is_read(tmp_path, membership, files, expected):
    files = {"proc/self/cgroup": membership} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert read_cpu_quota(tmp_path) == expected


def test_the_cgroup_quota_limits_threads(monkeypatch):
    monkeypatch.setattr("dmeta.evaluation.threads.read_cpu_quota", lambda: 1)
    problem = dmeta.Problem(lambda x: x @ x, SPACE)
    assert dmeta.minimize(problem, dmeta.DifferentialEvolution(), max_evaluations=5).threads.item() == 1
