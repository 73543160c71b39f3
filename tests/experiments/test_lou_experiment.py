"""The script for Lou's study, at its quick size."""

import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd

SCRIPT = Path(__file__).parents[2] / "experiments" / "lou.py"


def test_quick_run_writes_tables_and_figures(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    monkeypatch.setattr("sys.argv", [SCRIPT.name, "--threads", "1", "--output", str(tmp_path)])
    runpy.run_path(str(SCRIPT))["main"]()
    plt.close("all")
    output_directory = tmp_path / "lou-quick"
    for case in ("rastrigin", "example"):
        for name, settings in (("control", 2 * 2 * 2), ("resampling", 5 * 2)):
            assert pd.read_csv(output_directory / f"{case}-{name}.csv")["median_energy"].count() == settings
            assert (output_directory / f"{case}-{name}.png").exists()
    control = pd.read_csv(output_directory / "rastrigin-control.csv")
    assert (control["speedup"] > 0).all()
    iterations = control.groupby("chains")["iterations"].mean()
    assert 1.7 < iterations[2] / iterations[4] < 2.3
