import json
import sys
import types

import numba
import numpy as np
import pandas
import pytest
import typer
from helpers import assert_same_search

import dmeta
from dmeta import progress
from dmeta.cli.search import Search, searching
from dmeta.cli.status import show_status

SPACE = dmeta.Real([-1, 1], [1, 100], log=[False, True], names=['=a,"b"', "rate"])
ALGORITHM = dmeta.DifferentialEvolution(population=8)


def fail_on_left(x):
    if x[0] < -0.5:
        raise ValueError("left")
    return x[0] ** 2 + x[1], 2 - x[1]


PROBLEM = dmeta.Problem(fail_on_left, SPACE, inequalities=1, on_error="rank_last")


def test_the_log_holds_every_call_in_order(tmp_path):
    calls, path = [], tmp_path / "log.csv"
    problem = dmeta.Problem(
        lambda x: calls.append(x) or fail_on_left(x), SPACE, inequalities=1, on_error="rank_last"
    )
    result = dmeta.minimize(problem, ALGORITHM, seed=1, max_evaluations=50, evaluation_log=path)
    logged, x = dmeta.load_evaluations(path), np.array(calls)
    has_failed = x[:, 0] < -0.5
    np.testing.assert_array_equal(logged.x, x)
    np.testing.assert_array_equal(logged.status, np.where(has_failed, "failed", "ok"))
    np.testing.assert_array_equal(logged.g[:, 0], np.where(has_failed, np.nan, 2 - x[:, 1]))
    assert logged.variable.values.tolist() == list(SPACE.names)
    assert (logged.duration > 0).all()
    assert 0 < has_failed.sum() == result.failures.item()
    np.testing.assert_allclose(pandas.read_csv(path)["x.rate"], x[:, 1])


@pytest.mark.parametrize(
    "problem",
    [
        PROBLEM,
        dmeta.Problem(numba.njit(lambda x: x[0] ** 2 + x[1]), SPACE),
        dmeta.Problem(lambda x, g: x[:, 1] + g.random(len(x)), SPACE, batch=True, noisy=True),
    ],
)
@pytest.mark.parametrize(
    "limits", [{"max_evaluations": 150, "islands": 2, "exchange_every": 20}, {"target": 2.2}]
)
def test_a_log_does_not_change_the_search(tmp_path, problem, limits):
    result = dmeta.minimize(problem, ALGORITHM, seed=1, evaluation_log=tmp_path / "log.csv", **limits)
    assert_same_search(result, dmeta.minimize(problem, ALGORITHM, seed=1, **limits))


def test_a_resume_drops_the_lines_that_a_killed_run_did_not_save(tmp_path):
    path, checkpoint = tmp_path / "log.csv", tmp_path / "run.npz"
    options = {"seed": 1, "evaluation_log": path, "checkpoint": checkpoint}
    dmeta.minimize(PROBLEM, ALGORITHM, max_evaluations=13, **options)
    saved = checkpoint.read_bytes()
    dmeta.minimize(PROBLEM, ALGORITHM, max_evaluations=30, **options)
    expected = dmeta.load_evaluations(path)[["index", "x", "f", "status"]]
    checkpoint.write_bytes(saved)
    path.write_bytes(path.read_bytes()[:-9])
    assert dmeta.load_evaluations(path).sizes["evaluation"] == 29
    dmeta.minimize(PROBLEM, ALGORITHM, max_evaluations=30, **options)
    assert dmeta.load_evaluations(path)[["index", "x", "f", "status"]].equals(expected)


@pytest.mark.parametrize("content", [None, b"my,data\n1,2\n", b"\xff\xfe\x00"])
def test_another_file_is_never_overwritten(tmp_path, content):
    path = tmp_path / "log.csv"
    dmeta.minimize(PROBLEM, ALGORITHM, max_evaluations=5, evaluation_log=path)
    path.write_bytes(content := content or path.read_bytes())
    with pytest.raises(dmeta.InputError, match=r"another run|not a dmeta evaluation log"):
        dmeta.minimize(PROBLEM, ALGORITHM, max_evaluations=5, evaluation_log=path)
    assert path.read_bytes() == content


def test_a_callback_sees_the_best_so_far_and_can_stop_the_run():
    statuses = []
    result = dmeta.minimize(
        PROBLEM, ALGORITHM, max_seconds=120, callback=lambda s: statuses.append(s) or s.evaluations > 20
    )
    last = statuses[-1]
    assert result.stop_reason == "callback"
    assert (last.evaluations, last.failures) == (result.evaluations.item(), result.failures.item())
    np.testing.assert_array_equal(last.x, result.x)
    np.testing.assert_array_equal(last.f, result.f)


def test_a_callback_gets_the_final_status_and_does_not_change_a_front():
    problem, statuses = dmeta.Problem(lambda x: (x[0], x[1] - x[0]), SPACE, 2), []
    result = dmeta.minimize(problem, seed=1, max_evaluations=250, callback=statuses.append)
    assert (statuses[-1].stop_reason, statuses[-1].evaluations) == ("max_evaluations", 250)
    np.testing.assert_array_equal(statuses[-1].f, result.f)
    assert_same_search(result, dmeta.minimize(problem, seed=1, max_evaluations=250))
    with pytest.raises(dmeta.InputError, match="callback must be a function"):
        dmeta.minimize(problem, callback=True)


def test_the_status_command_shows_failures_and_utilisation(tmp_path, capsys):
    result = dmeta.minimize(PROBLEM, ALGORITHM, seed=1, max_evaluations=50, checkpoint=tmp_path / "run.npz")
    show_status(tmp_path / "run.npz", json=True)
    status = json.loads(capsys.readouterr().out)
    assert (status["failures"], status["workers"], status["pending"]) == (result.failures.item(), 1, 0)
    assert 0 < status["utilisation"] <= 1
    show_status(tmp_path / "run.npz")
    assert f"Failures:    {status['failures']} (" in capsys.readouterr().out


def test_a_search_command_writes_the_log(tmp_path):
    @searching()
    def fit(search: Search):
        search.run(PROBLEM, algorithm=ALGORITHM)

    app, path = typer.Typer(), tmp_path / "log.csv"
    app.command()(fit)
    app(["--max-evaluations", "9", "--evaluation-log", str(path)], standalone_mode=False)
    assert dmeta.load_evaluations(path).sizes["evaluation"] == 9


def test_a_notebook_shows_progress_in_one_updated_output(monkeypatch):
    outputs = []
    handle = types.SimpleNamespace(update=lambda data, raw: outputs.append(data))
    ipython = types.SimpleNamespace(
        get_ipython=lambda: types.SimpleNamespace(kernel=None),
        display=types.SimpleNamespace(display=lambda *_, **__: handle),
    )
    monkeypatch.setitem(sys.modules, "ipykernel", types.SimpleNamespace())
    monkeypatch.setitem(sys.modules, "IPython", ipython)
    monkeypatch.setattr(progress, "INITIAL_DELAY_SECONDS", 0)
    with progress.Progress(None) as display:
        display.update(lambda: (0.25, "<best>"))
    assert [output["text/plain"] for output in outputs] == ["25%, <best>", ""]
    assert outputs[0]["text/html"] == '<progress value="0.250"></progress> 25%, &lt;best&gt;'
