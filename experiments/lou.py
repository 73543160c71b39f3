"""Lou (2016): how move control and resampling affect the success and speed-up of parallel annealing.

The article's circuit and schedules are not public, so trends can be compared with it, but not values.
Runs are stored as they end: run it again to resume, or to add runs.
"""

import argparse
import dataclasses
import math
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from common import open_session, require_complete, write_table

import dmeta
import dmeta_circuit
import dmeta_functions
from dmeta import stats

FULL_GRID: dict[str, Any] = {
    "chains": [32, 64, 128],
    "control_every": [100, 10],
    "gain": [0.1, 1.0, 3.0, 10.0],
}
QUICK_GRID = FULL_GRID | {"chains": [2, 4], "gain": [1.0, 3.0]}
INTERVALS = {"1": 1, "10": 10, "100": 100, "1000": 1000, "adaptive": None}
#: The serial curve's cooling rates, as multiples of the parallel runs' lambda_S.
SERIAL_SPEEDS = (32, 8, 2, 0.5)
#: Success where the histogram has no valley: about twice the least energy known.
THRESHOLDS = {"rastrigin": math.inf, "example": 23_000, "dm_hkgn58_sss": 1976 * 13**2}


def create_case(case: str, full: bool) -> tuple[dmeta.Problem, dmeta.Annealing]:
    """Return the problem and its serial annealer."""
    if case == "rastrigin":
        algorithm = dmeta.Annealing(chains=1, temperature=20, cooling=2e-6 if full else 1e-4, tolerance=0.01)
        return dmeta_functions.rastrigin(100 if full else 10), algorithm
    cooling, tolerance = (1e-5, 1e3) if full else (1e-3, 1e5)
    algorithm = dmeta.Annealing(
        chains=1, temperature=3e4, cooling=cooling, tolerance=tolerance, local_search=False
    )
    return dmeta_circuit.load(case), algorithm


def compute_measures(runs: xr.Dataset, serial: xr.Dataset, threshold: float) -> xr.Dataset:
    table = xr.Dataset(
        {
            "iterations": runs["iterations"].mean("run"),
            "median_energy": runs["final_f"].min("island").median("run"),
            "success_rate": stats.success_rate(runs, threshold)["success_rate"].where(threshold < math.inf),
        }
    )
    try:
        speedup = stats.adjusted_speedup(runs, stats.serial_cost(serial), threshold)
    except dmeta.InputError as error:
        print(f"No speed-ups: {error}")
        return table.assign(
            speedup=math.nan * table["iterations"], speedup_std=math.nan * table["iterations"]
        )
    return table.assign(speedup=speedup["mean"], speedup_std=speedup["std"], off_curve=speedup["off_curve"])


def write_measures(title: str, measures: xr.Dataset, path: Path) -> None:
    write_table(title, measures.reset_coords(drop=True).to_dataframe(), path)


def plot_measures(
    measures: xr.Dataset, x_dimension: str, label: str, rows: list[tuple[str, dict[str, Any]]], path: Path
) -> None:
    """Draw panels like the article's: speed-up in blue on the left axis, success in red on the right."""
    columns, positions = measures["chains"].values, range(measures.sizes[x_dimension])
    size = (3.4 * len(columns), 2.8 * len(rows))
    figure, panels = plt.subplots(
        len(rows), len(columns), figsize=size, sharey=True, squeeze=False, layout="constrained"
    )
    for (title, selection), row in zip(rows, panels):
        for chains, ax in zip(columns, row):
            cell = measures.sel(selection).sel(chains=chains)
            ax.errorbar(positions, cell["speedup"], cell["speedup_std"], fmt="o-", color="#0072B2", capsize=3)
            ax.axhline(chains, color="0.6", linestyle=":")
            ax.set(
                title=f"{chains} chains{title}",
                xlabel=label,
                xticks=positions,
                xticklabels=cell[x_dimension].values,
            )
            success = ax.twinx()
            success.plot(positions, cell["success_rate"], "s--", color="#D55E00")
            success.set_ylim(-0.05, 1.05)
            success.tick_params(labelright=ax is row[-1])
        row[0].set_ylabel("adjusted speed-up", color="#0072B2")
        success.set_ylabel("success rate", color="#D55E00")
    figure.savefig(path, dpi=130)


def run_experiment(case: str, full: bool, output_directory: Path, **shared: Any) -> None:
    problem, algorithm = create_case(case, full)
    fallback = THRESHOLDS[case] if full else math.inf
    grid = FULL_GRID if full else QUICK_GRID

    def run_study(name: str, algorithms: Any, **vary: list[Any]) -> xr.Dataset:
        store = output_directory / f"{case}-{name}.nc"
        return require_complete(dmeta.study(problem, algorithms, vary=vary, store=store, **shared))

    serial = run_study("serial", algorithm, cooling=[speed * algorithm.cooling for speed in SERIAL_SPEEDS])
    control = run_study("control", algorithm, **grid)
    intervals = {label: dataclasses.replace(algorithm, resample_every=r) for label, r in INTERVALS.items()}
    resampling = run_study("resampling", intervals, chains=grid["chains"]).rename(algorithm="interval")

    bimodal_split = stats.success_rate(control)
    threshold = bimodal_split["threshold"].item() if bimodal_split["has_threshold"] else fallback
    source = "the histogram's valley" if bimodal_split["has_threshold"] else "set, since there is no valley"
    print(f"\n{problem.name}, {control.sizes['run']} run(s). Success threshold {threshold:.4g}: {source}.")
    write_measures(
        "One chain",
        compute_measures(serial, serial, math.inf)[["iterations", "median_energy"]],
        output_directory / f"{case}-serial.csv",
    )

    measures = compute_measures(control, serial, threshold)
    write_measures("Move control (Figure 1)", measures, output_directory / f"{case}-control.csv")
    rows = [(f", $I_{{mc}}$ = {sweeps}", {"control_every": sweeps}) for sweeps in grid["control_every"]]
    plot_measures(measures, "gain", "gain $K$", rows, output_directory / f"{case}-control.png")

    measures = compute_measures(resampling, serial, threshold)
    write_measures("Fixed against adaptive resampling", measures, output_directory / f"{case}-resampling.csv")
    plot_measures(
        measures,
        "interval",
        "steps between resamplings",
        [("", {})],
        output_directory / f"{case}-resampling.png",
    )


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", choices=THRESHOLDS, help="one problem; the last two are gene circuits")


def main() -> None:
    with open_session(__doc__, add_options) as (options, client):
        runs = (50 if options.full else 1) if options.runs is None else options.runs
        shared = {"runs": runs, "seed": 2016, "client": client, "threads": options.threads}
        cases = ["rastrigin", "dm_hkgn58_sss" if options.full else "example"]
        for case in [options.only] if options.only else cases:
            run_experiment(case, options.full, options.output, **shared)


if __name__ == "__main__":
    main()
