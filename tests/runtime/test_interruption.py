"""Ctrl-C, SIGTERM, sys.exit() and exceptions keep the work already done."""

import itertools
import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import assert_same_search

import dmeta
from dmeta.storage.checkpoint import read_header

SPACE = dmeta.Real([-1, -1], 1)


@pytest.fixture(autouse=True)
def _enable_sigint():
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs ignore it
    yield
    signal.signal(signal.SIGINT, previous_handler)


def make_problem(fault=None, fault_index=100, **options):
    """Return a sphere whose call number `fault_index`, counted from 0, returns `fault()`."""
    call_counter = itertools.count()

    def sphere(x, *generator):
        return fault() if next(call_counter) == fault_index and fault else (x * x).sum(axis=-1)

    return dmeta.Problem(sphere, SPACE, **options)


def run_search(problem, max_evaluations=300, **options):
    algorithm = dmeta.DifferentialEvolution()  # its batches have one size, with or without noise
    return dmeta.minimize(problem, algorithm, seed=1, max_evaluations=max_evaluations, **options)


def send_sigint():
    signal.raise_signal(signal.SIGINT)


def raise_keyboard_interrupt():
    raise KeyboardInterrupt


def raise_error():
    raise subprocess.CalledProcessError(-signal.SIGINT, "simulator")


FAULTS = {
    "second Ctrl-C": lambda: (send_sigint(), send_sigint()),
    "KeyboardInterrupt": raise_keyboard_interrupt,
    "killed child raises": lambda: (send_sigint(), raise_error()),
    "killed child returns NaN": lambda: send_sigint() or np.nan,
    "killed child returns None": send_sigint,
}


@pytest.mark.parametrize("on_error", ["raise", "rank_last"])
@pytest.mark.parametrize("fault", FAULTS)
def test_an_interrupted_evaluation_is_no_failure_and_earlier_rows_are_kept(fault, on_error, tmp_path, caplog):
    path = tmp_path / "run.npz"
    result = run_search(make_problem(FAULTS[fault], on_error=on_error), checkpoint=path)
    assert result.attrs["stop_reason"] == "interrupted"
    assert_same_search(result, run_search(make_problem(), 100))
    assert result["failures"].item() == 0
    assert "ranks last" not in caplog.text
    assert_same_search(run_search(make_problem(), checkpoint=path), run_search(make_problem()))


def test_the_first_ctrl_c_keeps_the_running_evaluation():
    result = run_search(make_problem(lambda: send_sigint() or -1.0))
    assert (result.attrs["stop_reason"], result["f"].item()) == ("interrupted", -1)


def test_an_interrupted_batch_function_is_not_retried():
    result = run_search(make_problem(FAULTS["killed child raises"], 2, batch=True, on_error="rank_last"))
    assert (result.attrs["stop_reason"], result["evaluations"].item()) == ("interrupted", 2 * 16)


@pytest.mark.parametrize("batch", [False, True])
def test_sys_exit_is_an_objective_failure(batch):
    def exit_if_positive(x):
        return sys.exit("solver failed") if np.any(x[..., 0] > 0.5) else x[..., 1]

    with pytest.raises(dmeta.ObjectiveError, match="SystemExit: solver failed"):
        run_search(dmeta.Problem(exit_if_positive, SPACE, batch=batch))
    result = run_search(dmeta.Problem(exit_if_positive, SPACE, batch=batch, on_error="rank_last"))
    assert_same_search(result, run_search(dmeta.Problem(lambda x: np.nan if x[0] > 0.5 else x[1], SPACE)))


def test_sys_exit_in_a_signal_handler_still_exits(request):
    previous_handler = signal.signal(signal.SIGUSR1, lambda *arguments: sys.exit(3))
    request.addfinalizer(lambda: signal.signal(signal.SIGUSR1, previous_handler))
    with pytest.raises(SystemExit, match="3"):
        run_search(make_problem(lambda: signal.raise_signal(signal.SIGUSR1), on_error="rank_last"))


def test_a_failed_or_interrupted_confirmation_keeps_the_search(caplog):
    expected = run_search(make_problem())
    with pytest.raises(dmeta.ObjectiveError, match="simulator") as raised:
        run_search(make_problem(raise_error, 303, noisy=True))
    assert_same_search(raised.value.result, expected)
    interrupted = run_search(make_problem(send_sigint, 303, noisy=True))
    assert_same_search(interrupted, expected)
    assert (raised.value.result.stop_reason, interrupted.stop_reason) == ("error", "interrupted")
    assert "unconfirmed" in caplog.text


def test_an_exception_in_a_custom_confirm_keeps_the_search():
    problem = make_problem()
    problem.confirm = lambda x, seed: 1 / 0
    with pytest.raises(dmeta.ObjectiveError, match="ZeroDivisionError") as raised:
        run_search(problem)
    assert_same_search(raised.value.result, run_search(make_problem()))


@pytest.mark.parametrize(
    ("hang", "stop_reason"), [("signal.pause()", "terminated"), ("ctypes.PyDLL(None).system(command)", None)]
)
def test_a_second_sigterm_ends_a_hung_objective(hang, stop_reason, tmp_path):
    """In native code the Python handler cannot run, so the last periodic checkpoint remains."""
    script = f"""if True:
        import ctypes, itertools, signal, dmeta
        call_counter, command = itertools.count(), b"while kill $PPID; do sleep 0.1; done"
        def objective(x):
            if next(call_counter) == 100:
                if {stop_reason!r}:
                    signal.raise_signal(signal.SIGTERM)
                    signal.raise_signal(signal.SIGTERM)
                {hang}
            return x @ x
        dmeta.minimize(dmeta.Problem(objective, dmeta.Real([-1, -1], 1)), checkpoint="run.npz")
    """
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path, timeout=300).returncode == -15
    status = read_header(tmp_path / "run.npz")["status"]
    assert status["stop_reason"] == stop_reason
    assert stop_reason is None or status["evaluations"] == [100]
