"""The rate and the cost of reaching a target.

Without a `target` these use the one at which the study stopped its runs; with one, the runs' histories.
A run that ended without reaching the target is censored: its cost is a lower bound.
A noisy run reaches a target only if its confirmed mean does, and then at the cost of the whole run.
"""

from collections.abc import Sequence

import numpy as np
import scipy.stats
import xarray as xr
from numpy.typing import ArrayLike

from dmeta.errors import InputError
from dmeta.stats.runs import (
    Cost,
    get_run_values,
    get_score_signs,
    mask_completed_runs,
    require_cost,
    require_dimension,
)

#: One value, or a DataArray of them, such as one for each problem.
type Target = float | xr.DataArray | None


def _meets_target(runs: xr.Dataset, name: str, target: float | xr.DataArray) -> xr.DataArray:
    signs = get_score_signs(runs)
    return get_run_values(runs, name) * signs <= target * signs


def _get_hits(runs: xr.Dataset, target: Target) -> xr.DataArray:
    if target is None:
        return get_run_values(runs, "hit")
    return _meets_target(runs, "best", target).astype(float).where(mask_completed_runs(runs))


def hit_rate(runs: xr.Dataset, target: Target = None) -> xr.DataArray:
    """Return the fraction of runs that reached the target."""
    return _get_hits(runs, target).mean("run").rename("hit_rate")


def cost_of_runs(runs: xr.Dataset, target: Target = None, cost: Cost = "seconds") -> xr.Dataset:
    """Return each run's `hit`, and the `cost` at which it reached the target or else ended."""
    require_cost(cost)
    hit, costs = _get_hits(runs, target) == 1, get_run_values(runs, cost)
    if target is not None:
        is_reached = _meets_target(runs, "history_f", target)
        if "f_error" in runs:  # the history of a noisy run holds single draws
            is_reached = is_reached & runs["f_error"].isnull().all(["solution", "objective"])
        first = get_run_values(runs, f"history_{cost}").where(is_reached, np.inf).min("record", skipna=False)
        costs = costs.where(~hit | (first > costs), first)
    return xr.Dataset({"cost": costs, "hit": hit})


def _estimate_kaplan_meier(costs: np.ndarray, hit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the costs at which the probability of a hit steps up, and its value from each on."""
    is_completed = ~np.isnan(costs)
    if not is_completed.any():
        return np.empty(0), np.empty(0)
    curve = scipy.stats.ecdf(
        scipy.stats.CensoredData.right_censored(costs[is_completed], ~hit[is_completed])
    ).cdf
    return curve.quantiles, curve.probabilities


def hit_probability(
    runs: xr.Dataset, target: Target = None, cost: Cost = "seconds", at: ArrayLike | None = None
) -> xr.DataArray:
    """Estimate, after Kaplan and Meier, the probability of a hit by each cost in `at`.

    By default those are the costs at which runs ended. It is NaN past the longest run, unless that was a hit.
    """
    run_costs = cost_of_runs(runs, target, cost)
    ends = run_costs["cost"].values
    cost_points = np.unique(ends[~np.isnan(ends)]) if at is None else np.atleast_1d(np.asarray(at, float))

    def evaluate_steps(costs: np.ndarray, hit: np.ndarray) -> np.ndarray:
        steps, probabilities = _estimate_kaplan_meier(costs, hit)
        values = np.append(0.0, probabilities)[np.searchsorted(steps, cost_points, side="right")]
        return np.where((cost_points <= steps.max(initial=-np.inf)) | (values == 1), values, np.nan)

    probability = xr.apply_ufunc(
        evaluate_steps,
        run_costs["cost"],
        run_costs["hit"],
        input_core_dims=[["run"]] * 2,
        output_core_dims=[[cost]],
        vectorize=True,
    )
    return probability.assign_coords({cost: cost_points}).rename("hit_probability")


def time_to_target(runs: xr.Dataset, target: Target = None, cost: Cost = "seconds") -> xr.Dataset:
    """Summarise the cost of reaching the target, counting the runs that did not.

    `expected` is the cost of all runs over the number of hits: the mean cost if a run that misses is
    restarted. `median` is the Kaplan-Meier estimate, and `fastest` the minimum cost of a hit. Each is
    infinite if there are too few hits to estimate it. The result includes `hit_rate`.
    """

    def summarise_costs(costs: np.ndarray, hit: np.ndarray) -> tuple[float, float, float]:
        steps, probabilities = _estimate_kaplan_meier(costs, hit)
        if not len(steps):
            return np.nan, np.nan, np.nan
        expected = np.nansum(costs) / hit.sum() if hit.any() else np.inf
        median = steps[probabilities >= 0.5 - 1e-9].min(initial=np.inf)
        return expected, median, costs[hit].min(initial=np.inf)

    run_costs = cost_of_runs(runs, target, cost)
    statistics = xr.apply_ufunc(
        summarise_costs,
        run_costs["cost"],
        run_costs["hit"],
        input_core_dims=[["run"]] * 2,
        output_core_dims=[[]] * 3,
        vectorize=True,
    )
    summary = xr.Dataset(dict(zip(("expected", "median", "fastest"), statistics)), attrs={"cost": cost})
    return summary.assign(hit_rate=hit_rate(runs, target))


def speedup(
    runs: xr.Dataset, over: str | Sequence[str] = "islands", target: Target = None, cost: Cost = "seconds"
) -> xr.Dataset:
    """Return the `speedup` in expected cost to the target, and the `efficiency`: speed-up per core.

    The dimensions `over` multiply to give the cores, and the baseline has the minimum of each.
    Evaluations are counted per core, which gives the speed-up of a machine that has them all.
    Both are NaN where the setting or its baseline never hit the target.
    """
    dimensions = [over] if isinstance(over, str) else list(over)
    cores = xr.DataArray(1.0)
    for name in dimensions:
        require_dimension(runs, name)
        if runs[name].dtype.kind not in "iuf" or (runs[name] <= 0).any():
            raise InputError(f"{name!r} must count cores, but its values are {runs[name].values.tolist()}.")
        cores = cores * runs[name] / runs[name].min()
    expected = time_to_target(runs, target, cost)["expected"]
    expected = expected.where(np.isfinite(expected)) / (cores if cost == "evaluations" else 1)
    baseline = expected.sel({name: runs[name].min().item() for name in dimensions}, drop=True)
    ratio = (baseline / expected).transpose(*expected.dims)
    return xr.Dataset({"speedup": ratio, "efficiency": ratio / cores}, attrs={"cost": cost})
