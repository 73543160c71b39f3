"""A call that names no algorithm continues its stored run after the default changes."""

import dataclasses
import json
import shutil
import sys
from pathlib import Path

import pytest
import typer
import xarray
from typer.testing import CliRunner

import dmeta
import dmeta_logic
from dmeta.cli.search import searching
from dmeta.storage.checkpoint import read_header
from dmeta_logic.cli import app as logic_app

SAMPLES = Path(__file__).parent / "v1"


def make_bits_problem():
    return dmeta.Problem(lambda x: float(x @ range(-4, 4)), dmeta.Binary(8), name="bits")


def make_front_problem():
    return dmeta.Problem(lambda x: (x[0], 1 - x[0] + x[1]), dmeta.Real([0, 0], 1), 2, name="front")


@pytest.fixture
def set_default(monkeypatch):
    def set_algorithm(algorithm):
        for problem_type in (dmeta.Problem, dmeta_logic.LogicProblem):
            monkeypatch.setattr(problem_type, "default_algorithm", lambda self: algorithm)

    set_algorithm(dmeta.Genetic(population=10))
    return set_algorithm


def run_command(*arguments):
    app = typer.Typer()

    @app.command()
    @searching()
    def search_bits(search):
        search.report(search.run(make_bits_problem()), {}, "")

    outcome = CliRunner().invoke(app, [*map(str, arguments), "--json"], catch_exceptions=False)
    return json.loads(outcome.stdout)


@pytest.mark.parametrize(
    ("name", "make_problem", "stored", "default"),
    [
        ("ant_colony", make_bits_problem, dmeta.AntColony(), dmeta.Genetic()),
        ("nsga2", make_front_problem, dmeta.NSGA2(population=24), dmeta.NSGA2(population=92)),
    ],
)
def test_a_checkpoint_keeps_its_algorithm_and_settings(
    name, make_problem, stored, default, set_default, tmp_path
):
    set_default(default)
    paths = [shutil.copy(SAMPLES / f"{name}.npz", tmp_path / f"{index}.npz") for index in range(2)]
    actual = dmeta.minimize(make_problem(), max_evaluations=200, checkpoint=paths[0])
    settings = json.loads(actual.attrs["settings"])["algorithms"][0]
    assert settings["name"] == type(stored).__name__
    assert settings.items() >= read_header(SAMPLES / f"{name}.npz")["settings"]["algorithms"][0].items()
    expected = dmeta.minimize(make_problem(), stored, max_evaluations=200, checkpoint=paths[1])
    xarray.testing.assert_equal(actual[["x", "f", "iterations"]], expected[["x", "f", "iterations"]])


@pytest.mark.parametrize("is_stored", [True, False])
def test_a_study_varies_a_setting_that_the_default_lacks(is_stored, set_default, tmp_path):
    path = shutil.copy(SAMPLES / "study.nc", tmp_path) if is_stored else None
    options = {"runs": 3, "vary": {"ants": [4, 8]}, "max_evaluations": 40, "seed": 1}
    actual = dmeta.study(make_bits_problem(), store=path, **options)
    expected = dmeta.study(make_bits_problem(), {"default": dmeta.AntColony()}, **options).squeeze(
        "algorithm"
    )
    names = ["seed", "best", "iterations", "finished"]
    xarray.testing.assert_equal(actual[names], expected[names])
    assert (actual["seed"][:, :2] == xarray.load_dataset(SAMPLES / "study.nc")["seed"].squeeze()).all()


def test_a_study_keeps_the_settings_of_its_default(set_default, tmp_path):
    dmeta.study(make_bits_problem(), runs=1, max_evaluations=40, store=tmp_path / "study.nc")
    set_default(dmeta.Genetic(population=20))
    extended = dmeta.study(make_bits_problem(), runs=2, max_evaluations=40, store=tmp_path / "study.nc")
    assert extended["iterations"][0] == extended["iterations"][1] >= 4


@pytest.mark.parametrize("settings", [(), ("--set", "local-search=false"), ("--set", "ants=4")])
@pytest.mark.parametrize("is_study", [False, True])
def test_a_command_keeps_its_algorithm(settings, is_study, set_default, tmp_path):
    def run(size, *extra):
        limits = ("--runs", size, "--max-evaluations", 50) if is_study else ("--max-evaluations", 50 * size)
        return run_command("--output", tmp_path, *settings, *limits, *extra)

    set_default(dmeta.AntColony())
    first = run(1)
    set_default(dmeta.Genetic(population=10))
    resumed = run(2)
    assert (resumed["algorithm"], resumed["seed"], resumed["evaluations"]) == (
        "AntColony",
        first["seed"],
        100,
    )
    assert run(2, "--overwrite")["algorithm"] == ("AntColony" if "ants=4" in settings else "Genetic")


@pytest.mark.parametrize(("stored_option", "ants"), [(None, 8), ("None", 24)])
def test_a_cross_validation_keeps_its_algorithm(stored_option, ants, set_default, tmp_path):
    stored, path = json.loads((SAMPLES / "cross_validation.json").read_text()), tmp_path / "folds.json"
    stored["task"]["algorithm"] = stored_option or stored["task"]["algorithm"]
    path.write_text(json.dumps(stored))
    problem, options = dmeta_logic.load("example"), {"folds": 3, "max_evaluations": 40, "threads": 1}
    resumed = dmeta_logic.cross_validate(problem, checkpoint=path, **options)
    expected = dmeta_logic.cross_validate(problem, algorithm=dmeta.AntColony(ants=ants), seed=7, **options)
    assert resumed["selected"].values.tolist() == [
        *stored["models"][:2],
        expected["selected"][2].values.tolist(),
    ]


def test_the_cross_validation_command_keeps_its_algorithm(set_default, tmp_path):
    path = tmp_path / "folds.json"
    options = "example --folds 2 --max-evaluations 40 --threads 1 --set local-search=false --checkpoint"
    for default in (dmeta.AntColony(ants=8), dmeta.Genetic()):
        set_default(default)
        CliRunner().invoke(logic_app, ["cross-validate", *options.split(), str(path)], catch_exceptions=False)
        stored = json.loads(path.read_text())["task"]["algorithm"][0]
        assert (stored["ants"], stored["local_search"]) == ("8", "False")


def test_only_known_algorithm_classes_are_restored(set_default):
    @dataclasses.dataclass(frozen=True)
    class OwnAlgorithm(dmeta.Algorithm):
        sizes: tuple = (1, 2)

    problem = make_bits_problem()
    description = {"name": "OwnAlgorithm", "sizes": [3, 4]}
    assert dmeta.restore_algorithm(description, problem) is None
    set_default(OwnAlgorithm())
    assert dmeta.restore_algorithm(description, problem) == OwnAlgorithm((3, 4))
    for name in ("Problem", "Algorithm", "minimize", "this", "__class__", None):
        assert dmeta.restore_algorithm({"name": name}, problem) is None
    assert "this" not in sys.modules
    for settings in ({"ants": -1}, {"unknown": 1}):
        assert dmeta.restore_algorithm({"name": "AntColony"} | settings, problem) is None
