"""Extract and summarise the variables of a study's runs."""

from collections.abc import Hashable
from typing import Literal, get_args

import numpy as np
import xarray as xr
from numpy.typing import ArrayLike

from dmeta.errors import InputError, suggest

type Cost = Literal["seconds", "evaluations", "iterations"]
type Runs = xr.Dataset | xr.DataArray | ArrayLike


def require_dimension(values: xr.Dataset | xr.DataArray, name: Hashable) -> None:
    if name not in values.dims:
        known = [str(dimension) for dimension in values.dims]
        raise InputError(f"There is no dimension {name!r}, only {known}.{suggest(str(name), known)}")


def require_cost(cost: str) -> None:
    if cost not in get_args(Cost.__value__):
        raise InputError(f"cost must be 'seconds', 'evaluations' or 'iterations', not {cost!r}.")


def mask_completed_runs(runs: xr.Dataset) -> xr.DataArray:
    """Return True for each run that finished without failure."""
    return xr.DataArray((runs.get("failed", False) == 0) & (runs.get("finished", True) != 0))


def get_score_signs(runs: Runs) -> xr.DataArray | int:
    """Return -1 where a study or a result, or its `best` or `f`, is maximised, and else 1."""
    if not isinstance(runs, xr.Dataset | xr.DataArray) or "maximize" not in runs.coords:
        return 1
    flags = runs.coords["maximize"].reset_coords(drop=True)
    if isinstance(runs, xr.Dataset):
        return 1 - 2 * flags.isel(objective=0, drop=True, missing_dims="ignore")
    return 1 - 2 * flags if runs.name in ("best", "f") else 1  # costs carry the coordinate too


def get_run_values(runs: Runs, name: str = "best") -> xr.DataArray:
    """Return a study's variable `name`, NaN for incomplete runs. An array or a list is used directly."""
    if isinstance(runs, xr.Dataset):
        require_dimension(runs, "run")
        if name not in runs:
            raise InputError(f"These runs have no variable {name!r}. Pass the Dataset of dmeta.study.")
        values = runs[name].astype(float)
        if "objective" in values.dims:
            if values.sizes["objective"] > 1:
                raise InputError("These runs have several objectives. Select one with .sel(objective=...).")
            values = values.squeeze("objective", drop=True)
        return values.where(mask_completed_runs(runs))
    if not isinstance(runs, xr.DataArray):
        if np.ndim(runs) != 1:
            raise InputError(f"Expected one number per run or a DataArray, got the shape {np.shape(runs)}.")
        runs = xr.DataArray(np.asarray(runs), dims="run")
    require_dimension(runs, "run")
    return runs.astype(float)


def get_run_scores(runs: Runs, name: str = "best") -> xr.DataArray:
    """Return `get_run_values`, with the worst infinity for a run that found no feasible solution."""
    values = get_run_values(runs, name)
    if isinstance(runs, xr.Dataset) and "feasible" in runs:
        return values.where(
            (runs["feasible"] != 0) | ~mask_completed_runs(runs), np.inf * get_score_signs(runs)
        )
    return values


def _compute_quantile(values: xr.DataArray, q: float) -> xr.DataArray:
    """Return the linearly interpolated quantile. NumPy's is NaN next to an infinite value."""
    neighbour_sum = values.quantile(q, "run", method="lower") + values.quantile(q, "run", method="higher")
    interpolated = values.clip(-1e307, 1e307).quantile(q, "run")
    return interpolated.where(np.isfinite(neighbour_sum), neighbour_sum).drop_vars("quantile")


def describe(runs: Runs) -> xr.Dataset:
    """Return the `mean`, `std`, `median`, `iqr`, `min`, `max` and count of `runs`; of a study, its `best`.

    >>> float(describe([1, 2, 3, 4, 5])["iqr"])
    2.0
    """
    values = get_run_values(runs)
    count = values.count("run")
    # NumPy warns of all-NaN slices, so they are filled here and masked again in the result.
    filled = values.where(count > 0, 0)
    lower, median, upper = (_compute_quantile(filled, q) for q in (0.25, 0.5, 0.75))
    minimum, maximum = filled.min("run"), filled.max("run")
    is_infinite = xr.ufuncs.isinf(values)
    std = values.where((count > 1) & ~is_infinite, 0).std("run", ddof=int(values.sizes["run"] > 1))
    statistics = {
        "mean": filled.mean("run"),
        "std": std.where(~is_infinite.any("run") | (minimum == maximum), np.inf).where(count > 1),
        "median": median,
        "iqr": (upper - lower).where(upper != lower, 0),
        "min": minimum,
        "max": maximum,
    }
    return xr.Dataset(statistics).where(count > 0).assign(runs=count)


def best_so_far(runs: xr.Dataset, at: ArrayLike, cost: Cost = "evaluations") -> xr.DataArray:
    """Return each run's best value after each cost in `at`: NaN before its first evaluation."""
    require_cost(cost)
    cost_points = np.atleast_1d(np.asarray(at, float))

    def evaluate_steps(f: np.ndarray, costs: np.ndarray) -> np.ndarray:
        running_best = np.append(np.nan, np.fmin.accumulate(f))
        return running_best[np.searchsorted(costs, cost_points, side="right")]  # the NaN padding sorts last

    signs = get_score_signs(runs)
    values = signs * xr.apply_ufunc(
        evaluate_steps,
        get_run_values(runs, "history_f") * signs,
        get_run_values(runs, f"history_{cost}"),
        input_core_dims=[["record"], ["record"]],
        output_core_dims=[[cost]],
        vectorize=True,
    )
    return values.assign_coords({cost: cost_points}).rename("best")
