"""Permutations and categorical variables, from validation to stored results."""

import pickle

import numpy as np
import pandas as pd
import pytest
import xarray

import dmeta

SOLVERS = ["cg", "größe, =1", "NA", None]


def make_space(solvers=SOLVERS):
    return dmeta.Mixed(
        {
            "rate": dmeta.Real(1e-4, 1, log=True),
            "solver": dmeta.Categorical(solvers),
            "layers": dmeta.Integer(1, 9),
            "batch": dmeta.Categorical([64, 1, 0]),
        }
    )


def compute_cost(rate, solver, layers, batch):
    return np.log10(rate / 0.01) ** 2 + (solver != SOLVERS[1]) + abs(layers - 3) + (batch != 1)


def make_problem(solvers=SOLVERS):
    return dmeta.Problem(compute_cost, make_space(solvers), by_name=True)


@pytest.mark.parametrize(
    ("space", "expected"),
    [
        (dmeta.Binary(70), 2**70),
        (dmeta.Permutation(5), 120),
        (dmeta.Categorical({"a": ["x", "y", "z"], "b": [0]}), 3),
        (dmeta.Real([2, -1], [2, 3], integer=[False, True]), 5),
        (dmeta.Mixed({"a": dmeta.Integer([1, 1], 4), "b": dmeta.Binary(1)}), 32),
        (make_space(), np.inf),
    ],
)
def test_point_count(space, expected):
    assert space.point_count == expected


def test_mixed_without_a_mix_is_the_simpler_space():
    numeric = dmeta.Mixed({"w": dmeta.Real([0, 0], 1), "n": dmeta.Integer(1, 5)})
    assert (type(numeric), numeric.names) == (dmeta.Real, ("w_0", "w_1", "n"))
    assert numeric.integer.tolist() == [False, False, True]
    assert type(dmeta.Mixed({"a": dmeta.Categorical(SOLVERS), "b": dmeta.Binary(2)})) is dmeta.Categorical


@pytest.mark.parametrize(
    "x",
    [
        [0.5, 2, 7, 0],
        [0.5, "NA", 7, 64],
        {"batch": 64, "layers": 7, "solver": "NA", "rate": 0.5},
        pd.Series({"batch": 64.0, "layers": 7, "solver": "NA", "rate": 0.5}),
        pd.DataFrame({"batch": [64.0], "layers": [7], "solver": ["NA"], "rate": [0.5]}),
    ],
)
def test_a_solution_may_hold_indices_or_labels(x):
    space = make_space()
    (row,) = space.validate_rows(x)
    assert row.tolist() == [0.5, 2, 7, 0]
    values = space.to_named_values(row)
    assert values == {"rate": 0.5, "solver": "NA", "layers": 7, "batch": 64}
    assert [*map(type, values.values())] == [float, str, int, int]
    assert {name: column[0] for name, column in space.to_named_columns([row]).items()} == values


def test_labels_may_be_tuples_or_functions():
    space = dmeta.Categorical({"shape": [(1, 2), (2, 1)], "function": [np.sin, max]})
    assert space.validate_rows({"shape": (2, 1), "function": max}).tolist() == [[1, 1]]
    assert space.build_result_variables(np.array([[1, 0]]))["label"][1].tolist() == [["(2, 1)", "sin"]]


def test_a_saved_result_keeps_its_labels_and_starts_a_search_with_reordered_categories(tmp_path):
    dmeta.minimize(make_problem(), target=1e-6, seed=1).to_netcdf(tmp_path / "result.nc")
    result = xarray.load_dataset(tmp_path / "result.nc")
    assert result["label"][0].values.tolist() == ["", SOLVERS[1], "", "1"]
    assert result["x"][0, 1:].values.tolist() == [1, 3, 1]
    again = dmeta.minimize(make_problem([*SOLVERS[::-1], "new"]), initial=result, max_evaluations=1)
    assert again["label"].values.tolist() == result["label"].values.tolist()
    assert again["x"][0, 1] == 2
    with pytest.raises(dmeta.InputError, match="'solver' has no label"):
        dmeta.minimize(make_problem(["cg", "lu"]), initial=result)


def test_a_stored_study_keeps_its_labels(tmp_path):
    problems = {"mixed": make_problem(), "bits": dmeta.Problem(np.sum, dmeta.Binary(6))}
    options = {"max_evaluations": 600, "seed": 1, "store": tmp_path / "study.nc"}
    dmeta.study(problems, runs=1, **options)
    study = dmeta.study(problems, runs=2, **options)
    for labels in (study["label"], xarray.load_dataset(tmp_path / "study.nc")["label"]):
        assert labels.sel(problem="mixed").isel(variable=1).values.ravel().tolist() == [SOLVERS[1]] * 2
        assert (labels.sel(problem="bits") == "").all()


def test_a_pickled_search_keeps_its_space():
    stored = pickle.dumps(dmeta.AskTell(make_space(), seed=1, max_evaluations=600))
    assert b"dmeta.spaces" not in stored  # only plain data, which later versions can migrate
    search = pickle.loads(stored)
    while len(x := search.ask()):
        search.tell([compute_cost(**make_space().to_named_values(row)) for row in x])
    expected = dmeta.minimize(make_problem(), seed=1, max_evaluations=600)
    xarray.testing.assert_equal(search.result()[["x", "label"]], expected[["x", "label"]])


def test_spaces_that_differ_have_different_fingerprints():
    spaces = [
        dmeta.Binary(2),
        dmeta.Permutation(2),
        dmeta.Permutation(2, cyclic=True),
        dmeta.Permutation(2, heuristic=[[0, 1], [2, 0]]),
        dmeta.Categorical(["a", "b"], 2),
        dmeta.Categorical(["b", "a"], 2),
        dmeta.Integer([0, 0], 1),
        dmeta.Mixed({"x0": dmeta.Integer(0, 1), "x1": dmeta.Binary(1)}),
    ]
    assert len({dmeta.Problem(np.sum, space).fingerprint() for space in spaces}) == len(spaces)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda: dmeta.Permutation(3).encode([1, 2, 3]), "item 0 is missing"),
        (lambda: dmeta.Permutation(3).encode([0, 1, 1.5]), "item 2 is missing"),
        (lambda: dmeta.Permutation(3, heuristic=np.ones((2, 2))), r"shape \(3, 3\)"),
        (lambda: dmeta.Permutation(2, heuristic=[[0, np.nan], [1, 0]]), r"heuristic\[0, 1\] is nan"),
        (lambda: dmeta.Categorical("abc"), "must be a list"),
        (lambda: dmeta.Categorical({"a", "b"}), "must be a list"),
        (lambda: dmeta.Categorical([]), "at least one label"),
        (lambda: dmeta.Categorical([1, "1"]), "'1' occurs 2 times"),
        (lambda: dmeta.Categorical([object()]), "use a string"),
        (lambda: dmeta.Categorical({"a": [1]}, 2), "excludes n"),
        (lambda: dmeta.Mixed({"a": ["x", "y"]}), r"dmeta.Categorical\(labels\)"),
        (lambda: dmeta.Mixed({"a": dmeta.Permutation(3)}), "Variable 'a' must be"),
        (lambda: dmeta.Mixed([dmeta.Binary(1)]), "must be a dict"),
        (lambda: make_space().encode([0.5, "gc", 7, 64]), "no label 'gc'"),
        (lambda: make_space().encode([0.5, 0, 7, 64]), "batch = 64, which is not a label index"),
        (lambda: make_space().encode([2, 0, 7, 0]), "rate = 2, outside"),
        (lambda: make_space().encode({"rate": 0.5}), "must have the variables"),
        (lambda: dmeta.minimize(make_problem(), dmeta.DifferentialEvolution()), "a Real space, got Mixed"),
        (lambda: dmeta.AskTell(dmeta.Permutation(4), dmeta.Annealing()), "got Permutation"),
        (lambda: dmeta.AskTell(dmeta.Permutation(4), dmeta.MOEAD(), objectives=2), "got Permutation"),
    ],
)
def test_invalid_arguments_are_reported(factory, message):
    with pytest.raises(dmeta.InputError, match=message):
        factory()
