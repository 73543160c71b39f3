"""`dmeta automaton`, as a user runs it."""

import json
import subprocess
import sys

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from typer.testing import CliRunner

import dmeta
import dmeta_automaton
from dmeta_automaton.cli import app

SMALL_OPTIONS = "--size 12 --sweeps 40"


def run_command(command, *extra_arguments):
    result = CliRunner().invoke(app, [*command.split(), *map(str, extra_arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_simulate_forwards_every_setting_and_writes_its_files(tmp_path):
    settings = "--composition I=0 --composition E=0.2 --neighbourhood plain --conversion 0.5"
    summary = json.loads(
        run_command(f"simulate ES_to_EP=1 {SMALL_OPTIONS} {settings} --runs 5 --json --output", tmp_path)
    )
    problem = dmeta_automaton.enzyme_kinetics(
        size=12, sweeps=40, composition={"I": 0, "E": 0.2}, neighbourhood="plain", conversion=0.5
    )
    expected = dmeta_automaton.simulate(summary["parameters"], problem, runs=5, seed=summary["seed"])
    assert summary["parameters"]["ES_to_EP"] == 1
    assert [summary["initial_rate"], summary["target_miss"]] == pytest.approx(expected.f.mean("run").values)
    xr.testing.assert_identical(xr.load_dataset(tmp_path / "simulation.nc", engine="h5netcdf"), expected)
    curves = pd.read_csv(tmp_path / "curves.csv")
    assert curves["P"].values == pytest.approx(expected.cells.sel(state="P").mean("run").values)
    assert all(plt.imread(tmp_path / name).std() > 0 for name in ("curves.png", "lattice.png"))
    with pytest.raises(dmeta.InputError, match="--overwrite"):
        run_command("simulate --output", tmp_path)


def test_simulate_defaults_approach_the_target():
    miss = run_command("simulate --seed 1").split("target_miss: ")[1].split()[0]
    assert float(miss) < 60


def test_optimize_ends_without_a_budget_and_tabulates_the_front(tmp_path):
    text = run_command(f"optimize {SMALL_OPTIONS} --threads 1 --seed 1 --replicates 8 --output", tmp_path)
    assert "27,000 evaluations" in text
    assert "means of 8 replicates" in text
    table, result = pd.read_csv(tmp_path / "front.csv"), xr.load_dataset(tmp_path / "result.nc")
    assert table[list(dmeta_automaton.PARAMETERS)].values == pytest.approx(result.x.values)
    for suffix in ("", "_error", "_search"):
        columns = [f"initial_rate{suffix}", f"target_miss{suffix}"]
        assert table[columns].values == pytest.approx(result[f"f{suffix}"].values)
    first = np.array(text.splitlines()[1].split(), float)
    assert first[2:] == pytest.approx(result.x.values[0], abs=1e-4)
    assert (tmp_path / "front.png").exists()
    replicated, raw = dmeta_automaton.plot.front(result).lines
    assert (replicated.get_xydata() == result.f.values).all()
    assert (raw.get_xydata() == result.f_search.values).all()


@pytest.mark.parametrize(("extra_arguments", "evaluations"), [("", 450), ("--runs 2", 900)])
def test_optimize_prints_the_front_as_json(tmp_path, extra_arguments, evaluations):
    summary = json.loads(
        run_command(
            f"optimize {SMALL_OPTIONS} --threads 1 --max-evaluations 450 {extra_arguments} --json --output",
            tmp_path,
        )
    )
    assert summary["evaluations"] == evaluations
    assert {"initial_rate", "target_miss_error", "dominated", "join_ES"} <= summary["front"][0].keys()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("simulate join_ES=0,5", "one number, got 'join_ES=0,5'"),
        ("simulate joinES=0.5", "Did you mean 'join_ES'"),
        ("optimize --composition S", "one number, got 'S'"),
        ("optimize --replicates 1", "replicates must be"),
    ],
)
def test_invalid_arguments_are_reported(arguments, message):
    with pytest.raises(dmeta.InputError, match=message):
        run_command(arguments)


def test_help_imports_no_numpy():
    program = "import sys, dmeta_automaton.cli; sys.exit('numpy' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
