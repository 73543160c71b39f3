"""Maximised objectives, constraint vectors and keyword arguments."""

import json
import pickle

import numba
import numpy as np
import pytest
import xarray

import dmeta
from dmeta import indicators, plot, stats
from dmeta.cli.status import show_status

SPACE = dmeta.Real([-2, -2], 2, names=["a", "b"])
OPTIONS = {"seed": 1, "max_evaluations": 600, "threads": 1}


def compute_gain(x):
    return 5 - (x[0] - 1) * (x[0] - 1) - x[1] * x[1]


def compute_constrained(x):
    return x[0] * x[0] + x[1], np.array([0.5 - x[0], x[0] * x[1] - 1])


def make_mirrored_problems(function, **options):
    """Return a problem that maximises its first objective, and the equivalent that minimises."""
    signs = np.array([-1, 1][: options.get("objectives", 1)])
    return (
        dmeta.Problem(function, SPACE, maximize=signs < 0, name="gain", **options),
        dmeta.Problem(lambda *arguments: signs * function(*arguments), SPACE, name="gain", **options),
    )


@pytest.mark.parametrize(
    ("function", "options"),
    [
        (compute_gain, {}),
        (numba.njit(compute_gain), {}),
        (lambda x: compute_gain(x.T), {"batch": True}),
        (lambda x, generator: compute_gain(x) + 1e-3 * generator.normal(), {"noisy": True}),
    ],
)
def test_maximising_mirrors_minimising(function, options):
    maximised, minimised = make_mirrored_problems(function, **options)
    actual = dmeta.minimize(maximised, islands=2, target=4.999, **OPTIONS)
    expected = dmeta.minimize(minimised, islands=2, target=-4.999, **OPTIONS)
    assert (actual.attrs["stop_reason"], json.loads(actual.attrs["settings"])["target"]) == ("target", 4.999)
    for name in {"x", "evaluations", "f", "history_f", "f_search", "f_error"} & set(expected):
        sign = -1 if name in ("f", "history_f", "f_search") else 1
        np.testing.assert_array_equal(actual[name], sign * expected[name], err_msg=name)
    assert maximised.evaluate([1, 0]).item() == pytest.approx(5, abs=0.01)


def test_annealing_reports_its_final_value_in_the_sign_of_the_problem():
    result = dmeta.minimize(dmeta.Problem(compute_gain, SPACE, maximize=True), dmeta.Annealing(), **OPTIONS)
    assert result["final_f"].item() == compute_gain(result["final_x"].values[0])


def test_a_maximised_run_reports_and_resumes_in_its_sign(tmp_path, capsys):
    problem, path, statuses = dmeta.Problem(compute_gain, SPACE, maximize=True), tmp_path / "run.npz", []
    files = {"checkpoint": path, "evaluation_log": tmp_path / "log.csv"}
    dmeta.minimize(problem, seed=1, max_evaluations=50, **files)
    result = dmeta.minimize(problem, max_evaluations=100, callback=statuses.append, **files)
    show_status(path, json=True)
    logged = dmeta.load_evaluations(files["evaluation_log"])["f"].max()
    assert (
        4 < result.f.item() == statuses[-1].f.item() == json.loads(capsys.readouterr().out)["f"][0] == logged
    )
    with pytest.raises(dmeta.InputError, match="another problem"):
        dmeta.minimize(dmeta.Problem(compute_gain, SPACE), checkpoint=path)


def test_statistics_follow_each_problem_of_a_stored_study(tmp_path, capsys):
    problems = dict(zip(("gain", "loss"), make_mirrored_problems(compute_gain)))
    path, targets = tmp_path / "study.nc", xarray.DataArray([4.0, -4.0], {"problem": list(problems)})
    for runs in (3, 6):
        dmeta.study(problems, vary={"max_evaluations": [1, 300]}, runs=runs, seed=1, store=path)
    study = xarray.load_dataset(path).squeeze("algorithm")
    for table in (study, study["best"]):
        assert stats.wins(table, "max_evaluations").values.tolist() == [[0, 1], [0, 1]]
    assert stats.wins(study["evaluations"], "max_evaluations").values.tolist() == [[1, 0], [1, 0]]
    long = study.sel(max_evaluations=300)
    assert (stats.best_so_far(long, 300).squeeze() == long["best"]).all()
    assert (stats.hit_rate(long, targets) == 1).all()
    assert (stats.hit_rate(long, 2 * targets) == 0).all()
    assert 1 < stats.cost_of_runs(long, targets, "evaluations")["cost"].max() < 300
    distances = plot.convergence(long.sel(problem="gain"), optimum=5).lines[0].get_ydata()
    assert np.nanmin(distances) >= 0 >= np.nanmax(np.diff(distances))
    show_status(path, json=True)
    assert json.loads(capsys.readouterr().out)["best"] == pytest.approx({"gain": 5, "loss": -5}, abs=0.01)


def test_indicators_follow_the_directions_of_a_front():
    problems = make_mirrored_problems(lambda x: np.array([compute_gain(x), x @ x]), objectives=2)
    actual, expected = (dmeta.study(problem, runs=2, **OPTIONS) for problem in problems)
    assert (indicators.hypervolume(actual, [3, 2]) == indicators.hypervolume(expected, [-3, 2])).all()
    references = [indicators.reference_front(study) for study in (actual, expected)]
    np.testing.assert_array_equal(references[0], references[1] * [-1, 1])
    np.testing.assert_array_equal(
        indicators.epsilon_additive(actual, references[0].values),
        indicators.epsilon_additive(expected, references[1]),
    )


def test_ask_and_tell_maximises_with_constraint_vectors():
    search = dmeta.AskTell(SPACE, maximize=True, inequalities=2, seed=1, max_evaluations=600)
    while len(x := search.ask()):
        search.tell((compute_gain(x.T), x - [0.5, 1]))
        search = pickle.loads(pickle.dumps(search))
    result = search.result()
    assert result.f.item() == pytest.approx(4.75, abs=0.02)
    np.testing.assert_array_equal(result["g"], result["x"] - [0.5, 1])


@pytest.mark.parametrize(
    ("function", "batch"),
    [
        (compute_constrained, False),
        (numba.njit(compute_constrained), False),
        (lambda x: ([x[0] * x[0] + x[1]], 0.5 - x[0], (x[0] * x[1] - 1,)), False),
        (lambda x: (compute_constrained(x.T)[0], compute_constrained(x.T)[1].T), True),
    ],
)
def test_a_constraint_vector_gives_the_same_search_as_numbers(function, batch):
    flat = dmeta.Problem(lambda x: np.append(*compute_constrained(x)), SPACE, inequalities=1, equalities=1)
    problem = dmeta.Problem(function, SPACE, inequalities=1, equalities=1, batch=batch)
    actual, expected = (dmeta.minimize(each, **OPTIONS)[["x", "f", "g"]] for each in (problem, flat))
    xarray.testing.assert_equal(actual, expected)
    assert actual["g"].to_pandas().iloc[0].to_dict() == dict(
        zip(["g1", "h1"], compute_constrained(actual["x"].values[0])[1])
    )


def test_square_matrices_of_a_batch_keep_their_rows():
    problem = dmeta.Problem(lambda x: (x, -x), SPACE, objectives=2, inequalities=2, batch=True)
    assert problem.evaluate_outputs([[1, 2], [3, 4]]).tolist() == [[1, 2, -1, -2], [3, 4, -3, -4]]


@pytest.mark.parametrize(
    ("function", "batch"),
    [(lambda x: (1, x), False), (lambda x: (x[:, 0], x), True), (lambda x: (x[:, 0], x[:1, :1]), True)],
)
def test_a_constraint_vector_of_the_wrong_shape_is_rejected(function, batch):
    with pytest.raises(dmeta.InputError, match="must return 2 number"):
        dmeta.Problem(function, SPACE, inequalities=1, batch=batch).evaluate(np.zeros((3, 2)))


@pytest.mark.parametrize("objectives", [1, 2])
def test_the_constraint_values_of_a_result_need_no_extra_calls(objectives):
    calls = []

    def evaluate(x):
        calls.append(x)
        return [x @ x, (x - 1) @ (x - 1)][:objectives], 0.25 - x

    problem = dmeta.Problem(evaluate, SPACE, objectives, inequalities=2)
    result = dmeta.minimize(problem, islands=3, seed=1, max_evaluations=9000)
    np.testing.assert_array_equal(result["g"], 0.25 - result["x"])
    assert len(calls) == 9000


@pytest.mark.parametrize("batch", [False, True])
def test_variables_are_passed_by_name(batch):
    problem = dmeta.Problem(lambda b, a: a - 10 * b, SPACE, by_name=True, batch=batch)
    assert problem.evaluate([[1, 2], [2, 1]]).tolist() == [[-19], [-8]]
    noisy = dmeta.Problem(lambda a, b, generator: a + generator.random(), SPACE, by_name=True, noisy=True)
    assert 1 < noisy.evaluate([1, 0]).item() < 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"maximize": [True, False]}, "maximize must be"),
        ({"maximize": "no"}, "maximize must be"),
        ({"by_name": True}, "must take a, b"),
        ({"residuals": 0}, "residuals"),
        ({"residuals": 3, "inequalities": 1}, "cannot be combined"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(dmeta.InputError, match=message):
        dmeta.Problem(compute_gain, SPACE, **options)
