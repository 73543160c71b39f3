"""Aggregate the runs of one configuration into a single result."""

import numpy as np
import xarray

from dmeta.runtime.result import FORMAT_VERSION
from dmeta.solutions import Solutions


def pool_runs(runs: xarray.Dataset) -> xarray.Dataset:
    """Return a Dataset with the layout of a `minimize` result and one island per finished run."""
    runs = runs.isel(run=runs["finished"].values)
    attributes = {
        "problem": runs["problem"].item(),
        "algorithm": runs["algorithm"].item(),
        "seed": runs.attrs["seed"],
        "seconds": float(runs["seconds"].sum()),
        "stop_reason": ", ".join(sorted(set(runs["stop_reason"].values))),
        "feasible": int(runs["feasible"].any()),
        "versions": runs.attrs["versions"],
        "format_version": FORMAT_VERSION,
    }
    names = [name for name in runs.data_vars if "solution" in runs[name].dims]
    solutions = runs[names].stack(row=("run", "solution"), create_index=False).transpose("row", ...)
    f, violation = solutions["f"].values, solutions["violation"].fillna(np.inf).values
    if "maximize" in runs.coords:
        f = np.where(runs["maximize"], -f, f)
    # Rank row indices in place of `x`, to select the same rows from every variable.
    indexed = Solutions(np.arange(len(f))[:, None], f, violation)
    rows = (indexed.ranked() if f.shape[1] == 1 else indexed.non_dominated()).x[:, 0]
    solutions = solutions.isel(row=rows).drop_vars(["run", "dominated"], errors="ignore")
    history_names = [name for name in runs.data_vars if str(name).startswith("history_")]
    counts = runs[["evaluations", "iterations", "received", "failures", *history_names]].rename(run="island")
    fit_names = [name for name in ("standard_error", "correlation") if name in runs and len(rows)]
    fit = (
        runs[fit_names].isel(run=rows[0] // runs.sizes["solution"], drop=True)
        if fit_names
        else xarray.Dataset()
    )
    result = xarray.merge([solutions.rename(row="solution"), counts, fit], compat="override")
    return result.drop_vars(["problem", "algorithm"]).drop_attrs().assign_attrs(attributes)
