"""The example that calibrates an external program."""

import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import xarray

import dmeta

SCRIPT = Path(__file__).parents[2] / "experiments" / "cluster" / "simulator.py"


def test_the_example_recovers_the_true_parameters(tmp_path):
    options = ["--workers", "1", "--evaluations", "120", "--output", tmp_path]  # one worker repeats exactly
    subprocess.run([sys.executable, SCRIPT, *options], check=True)
    result = xarray.load_dataset(tmp_path / "result.nc")
    expected = list(runpy.run_path(str(SCRIPT))["TRUE_PARAMETERS"].values())
    np.testing.assert_allclose(result.x[0], expected, rtol=0.05)
    log = dmeta.load_evaluations(tmp_path / "evaluations.csv")
    assert sorted(log["index"].values) == list(range(120))
    ratio = log.x.sel(variable="transmission") / log.x.sel(variable="recovery")
    assert (log.status[ratio > 12] == "timeout").all()
    assert (log.status[ratio < 0.5] != "ok").all()
    assert result.failures.sum() == (log.status != "ok").sum()
    assert (tmp_path / "checkpoint.npz").exists()
