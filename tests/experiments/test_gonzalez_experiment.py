"""The script for González et al., at its quick size."""

import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import dmeta

SCRIPT = Path(__file__).parents[2] / "experiments" / "gonzalez.py"


@pytest.fixture
def gonzalez(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return runpy.run_path(str(SCRIPT))


def test_quick_run_writes_tables_and_figures(gonzalez, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", [SCRIPT.name, "--threads", "1", "--output", str(tmp_path)])
    gonzalez["main"]()
    output_directory = tmp_path / "gonzalez-quick"
    rows = {"restart": 5, "evaporation": 6, "sequential": 3, "grid": 10, "genetic": 3, "equal": 6, "p": 6}
    rows |= {"speedup": 6, "restarts": 6, "seconds": 2, "many": 3, "timed": 2}
    assert {name: len(pd.read_csv(output_directory / f"small-{name}.csv")) for name in rows} == rows
    assert len(list(output_directory.glob("*.png"))) == 4
    medians = pd.read_csv(output_directory / "cooperation.csv", index_col=[0, 1])["median"]
    assert medians["default"].max() < medians["published"].min()


def test_a_cell_of_the_grid_equals_a_run_of_its_own_budget(gonzalez):
    problem = dmeta.Problem(lambda x: -x.sum(), dmeta.Binary(300))
    shared = {"runs": 2, "seed": 1, "threads": 1}
    runs = dmeta.study(problem, dmeta.AntColony(), vary={"islands": [1, 2, 4]}, max_evaluations=384, **shared)
    best = gonzalez["compute_best_by_threads"](runs, 96, [1, 2], max_cores=4)
    for islands, threads in [(1, 1), (1, 2), (2, 1), (2, 2), (4, 1)]:
        budget = 96 * islands * threads
        expected = dmeta.study(
            problem, dmeta.AntColony(), vary={"islands": [islands]}, max_evaluations=budget, **shared
        )
        np.testing.assert_array_equal(best.sel(islands=islands, threads=threads), expected["best"].squeeze())
    assert best.sel(islands=4, threads=2).isnull().all()


def test_invalid_option_exits_with_one_message(gonzalez, monkeypatch, tmp_path):
    monkeypatch.setattr("sys.argv", [SCRIPT.name, "--runs", "0", "--output", str(tmp_path)])
    with pytest.raises(SystemExit, match="Error: runs"):
        gonzalez["main"]()
