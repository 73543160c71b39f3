"""Files that a release stored must open in every later one. Never regenerate an existing directory here.

Run this file, with tests/support on PYTHONPATH, to store the samples of a new format version.
"""

import dataclasses
import pickle
import pickletools
import shutil
from pathlib import Path

import numpy as np
import pytest
import xarray
from helpers import make_qubo

import dmeta
import dmeta_circuit
import dmeta_logic
from dmeta.storage import checkpoint

SAMPLES_DIRECTORY = Path(__file__).parent
VERSIONS = sorted(path for path in SAMPLES_DIRECTORY.glob("v*") if path.is_dir())


def make_binary_problem():
    return dmeta.Problem(lambda x: float(x @ range(-4, 4)), dmeta.Binary(8), name="bits")


def make_real_problem():
    return dmeta.Problem(lambda x: float(x @ x), dmeta.Real([-1, -1], 1), name="bowl")


def make_front_problem():
    return dmeta.Problem(lambda x: (x[0], 1 - x[0] + x[1]), dmeta.Real([0, 0], 1), 2, name="front")


RUNS = {
    "ant_colony": lambda: (make_binary_problem(), dmeta.AntColony()),
    "genetic": lambda: (make_binary_problem(), dmeta.Genetic()),
    "annealing": lambda: (make_real_problem(), dmeta.Annealing()),
    "differential_evolution": lambda: (make_real_problem(), dmeta.DifferentialEvolution()),
    **{
        name.lower(): lambda name=name: (make_front_problem(), getattr(dmeta, name)(population=24))
        for name in ("NSGA2", "NSGA2r", "NSGA2a", "MOEAD", "AbYSS")
    },
    "logic": lambda: (dmeta_logic.load("example"), dmeta.AntColony()),
    "circuit": lambda: (dmeta_circuit.load("example"), None),
}

FIRST_VERSION_RUNS = list(RUNS)
RUNS |= {
    "cmaes": lambda: (make_real_problem(), dmeta.CMAES()),
    "portfolio": lambda: (make_real_problem(), dmeta.Portfolio()),
    "iterated_local_search": lambda: (make_qubo(), dmeta.IteratedLocalSearch()),
    "nsga3": lambda: (make_front_problem(), dmeta.NSGA3(population=24)),
    "rewiring": lambda: (dmeta_logic.load("example"), dmeta_logic.Rewiring()),
}
SAMPLES = [(v, name) for v in VERSIONS for name in (FIRST_VERSION_RUNS if v.name == "v1" else RUNS)]

# Each has the arguments of `AskTell` and a batch objective. The samples were stored after three batches.
ASK_TELL_RUNS = {
    "bits": ({"space": dmeta.Binary(8), "algorithm": dmeta.AntColony()}, lambda x: x @ np.arange(-4, 4)),
    "real": (
        {
            "space": dmeta.Real(
                [1e-3, 0],
                [1, 5],
                ["a", "b"],
                log=[True, False],
                integer=[False, True],
                start=([0.1, 1], [1, 4]),
            ),
            "inequalities": 1,
            "initial": [[0.5, 2]],
            "algorithm": dmeta.DifferentialEvolution(),
        },
        lambda x: ((x * x).sum(axis=1), 0.2 - x[:, 0]),
    ),
    "annealing": (
        {"space": dmeta.Real([-1, -1], 1), "algorithm": dmeta.Annealing()},
        lambda x: (x * x).sum(axis=1),
    ),
    "front": (
        {"space": dmeta.Real([0, 0], 1), "algorithm": dmeta.AbYSS(population=24), "objectives": 2},
        lambda x: (x[:, 0], 1 - x[:, 0] + x[:, 1]),
    ),
}


def advance_ask_tell(name, search=None, batch_count=200):
    arguments, objective = ASK_TELL_RUNS[name]
    search = search or dmeta.AskTell(**arguments, seed=1, max_evaluations=200)
    for _ in range(batch_count):
        if len(x := search.ask()):
            search.tell(objective(x))
    return search


def assert_close_search(actual, expected):
    """The samples may come from a processor that rounds differently."""
    names = ["x", "f", "violation", "evaluations", "iterations", "history_f", "history_evaluations"]
    xarray.testing.assert_allclose(actual[names], expected[names], rtol=1e-5)


def run_search(name, path, evaluations, **changes):
    problem, algorithm = RUNS[name]()
    algorithm = dataclasses.replace(algorithm, **changes) if changes else algorithm
    return dmeta.minimize(problem, algorithm, seed=1, threads=1, max_evaluations=evaluations, checkpoint=path)


def run_study(path, runs):
    return dmeta.study(
        make_binary_problem(), runs=runs, vary={"ants": [4, 8]}, max_evaluations=40, seed=1, store=path
    )


@pytest.mark.parametrize(("version", "name"), SAMPLES, ids=lambda value: getattr(value, "name", value))
def test_a_stored_checkpoint_resumes_to_the_uninterrupted_result(version, name, tmp_path):
    path = Path(shutil.copy(version / f"{name}.npz", tmp_path))
    assert checkpoint.read_header(path)["status"]["evaluations"] == [150]
    resumed = run_search(name, path, 200)
    # Annealing derives its schedule from the budget, so its reference run is stopped at 150 too.
    reference_path = tmp_path / "reference.npz" if name == "annealing" else None
    if reference_path:
        run_search(name, reference_path, 150)
    changes = {"published": True} if (version.name, name) == ("v1", "moead") else {}
    expected = run_search(name, reference_path, 200, **changes)
    assert_close_search(resumed, expected)


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_study_extends(version, tmp_path):
    stored = xarray.load_dataset(version / "study.nc")
    extended = run_study(shutil.copy(version / "study.nc", tmp_path), 3)
    assert extended.finished.all()
    assert extended.seconds[:, :2].values.tolist() == stored.seconds.squeeze().values.tolist()


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
def test_a_stored_result_starts_a_run(version):
    stored = xarray.load_dataset(version / "result.nc")
    assert (
        dmeta.minimize(make_binary_problem(), initial=stored, max_evaluations=1).f.item() == stored.f.item()
    )


@pytest.mark.parametrize("version", VERSIONS, ids=lambda path: path.name)
@pytest.mark.parametrize("name", ASK_TELL_RUNS)
def test_a_stored_ask_tell_resumes_to_the_uninterrupted_result(version, name):
    search = pickle.loads((version / f"ask_tell_{name}.pickle").read_bytes())
    assert 0 < search.result()["evaluations"].item() < 200
    current = pickle.dumps(search)
    strings = {argument for _, argument, _ in pickletools.genops(current) if isinstance(argument, str)}
    assert {text for text in strings if text.startswith("dmeta")} == {"dmeta.ask_tell"}
    assert_close_search(
        advance_ask_tell(name, pickle.loads(current)).result(), advance_ask_tell(name).result()
    )


if __name__ == "__main__":
    directory = SAMPLES_DIRECTORY / f"v{checkpoint.FORMAT_VERSION}"
    directory.mkdir()
    for name in RUNS:
        run_search(name, directory / f"{name}.npz", 150)
    for name in ASK_TELL_RUNS:
        (directory / f"ask_tell_{name}.pickle").write_bytes(pickle.dumps(advance_ask_tell(name, None, 3)))
    run_study(directory / "study.nc", 2)
    dmeta.minimize(make_binary_problem(), seed=1, max_evaluations=150).to_netcdf(directory / "result.nc")
