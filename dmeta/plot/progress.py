"""Plots of convergence, and of the probability and the cost of reaching a target."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import PercentFormatter

from dmeta import stats
from dmeta.errors import InputError
from dmeta.plot.style import add_legend, format_series_title, get_axes, iterate_series
from dmeta.stats.runs import Cost, get_run_values, get_score_signs, require_cost
from dmeta.stats.targets import Target


def _get_positive_range(costs: xr.DataArray) -> tuple[float, float]:
    positive = costs.values[costs.values > 0]
    if not len(positive):
        raise InputError("There is nothing to draw: no run has recorded any progress.")
    return positive.min(), positive.max()


def convergence(
    runs: xr.Dataset, cost: Cost = "evaluations", optimum: float | None = None, ax: Axes | None = None
) -> Axes:
    """Draw the median best value against cost for each setting, shaded between the quartiles.

    The spread is over a study's runs, or over a single result's islands. Given the `optimum`, it draws
    the distance from it. The scale is logarithmic if all values are positive and span a factor of 20.
    """
    require_cost(cost)
    if "run" not in runs.dims:
        histories = runs[[name for name in runs.data_vars if str(name).startswith("history_")]]
        runs = histories.rename(island="run") if "island" in histories.dims else histories.expand_dims("run")
    costs = get_run_values(runs, f"history_{cost}")
    ends = get_run_values(runs, cost) if cost in runs else costs.fillna(0).max("record")
    cost_points = np.geomspace(
        _get_positive_range(costs)[0], max(_get_positive_range(costs)[1], _get_positive_range(ends)[1]), 400
    )
    best = stats.best_so_far(runs, cost_points, cost)
    signs = xr.ones_like(best) * get_score_signs(runs)
    if optimum is not None:
        best, signs = (best - optimum) * signs, abs(signs)
    if not np.isfinite(best).any():
        raise InputError("There is nothing to draw: no run has a finite objective value.")
    ax, entries = get_axes(ax), []
    for series in iterate_series(best, ("run", cost)):
        values = best.isel(series.indexers).dropna("run", how="all").transpose("run", cost).values
        if not len(values):
            continue
        last = ends.broadcast_like(best.isel({cost: 0})).isel(series.indexers).max().item()
        # A run with no value yet ranks last.
        sign = signs.isel(series.indexers).values.flat[0]
        quartiles = sign * np.quantile(
            np.nan_to_num(sign * values, nan=np.inf), [0.25, 0.5, 0.75], axis=0, method="nearest"
        )
        lower, median, upper = np.where(
            (abs(quartiles) < 1e300) & (cost_points < last * 1.05), quartiles, np.nan
        )
        ax.fill_between(cost_points, lower, upper, step="post", color=series.colour, alpha=0.18, linewidth=0)
        (line,) = ax.step(cost_points, median, where="post", color=series.colour, linestyle=series.line_style)
        entries.append((line, series.label))
    lowest, highest = ax.dataLim.intervaly
    if lowest >= 0 and highest > 20 * lowest and (lowest > 0 or optimum is not None):
        ax.set_yscale("log")
    side = "below" if np.all(get_score_signs(runs) < 0) else "above"
    ax.set(xscale="log", xlabel=cost, ylabel="best value" + f" {side} the optimum" * (optimum is not None))
    add_legend(ax, entries, format_series_title(best, ("run", cost)))
    return ax


def hit_probability(
    runs: xr.Dataset, target: Target = None, cost: Cost = "seconds", ax: Axes | None = None
) -> Axes:
    """Draw, for each setting, the cumulative probability of having reached the target."""
    costs = stats.cost_of_runs(runs, target, cost)["cost"]
    first, last = _get_positive_range(costs)
    cost_points = np.unique([first / 1.3, *costs.values[costs.values > 0], last * 1.3])
    probability = stats.hit_probability(runs, target, cost, cost_points)
    ax, entries = get_axes(ax), []
    for series in iterate_series(probability, [cost]):
        values = probability.isel(series.indexers).dropna(cost)
        (line,) = ax.step(
            values[cost], values, where="post", color=series.colour, linestyle=series.line_style
        )
        entries.append((line, series.label))
    ax.set(xscale="log", xlabel=cost, ylabel="probability of reaching the target", ylim=(-0.02, 1.02))
    ax.yaxis.set_major_formatter(PercentFormatter(1))
    add_legend(ax, entries, format_series_title(probability, [cost]))
    return ax


def run_times(
    runs: xr.Dataset, target: Target = None, cost: Cost = "seconds", ax: Axes | None = None
) -> Axes:
    """Draw each setting's distribution of costs to the target: a dot for each run, and a bar at the median.

    Censored runs are triangles. They count in the median, but not in the density estimate.
    """
    run_costs = stats.cost_of_runs(runs, target, cost)
    _get_positive_range(run_costs["cost"])
    medians = stats.time_to_target(runs, target, cost)["median"]
    ax, labels, entries = get_axes(ax), [], []
    for index, series in enumerate(iterate_series(run_costs["cost"], ["run"])):
        costs, hit = (run_costs[name].isel(series.indexers).values for name in ("cost", "hit"))
        _draw_violin(ax, index, costs[hit & (costs > 0)], series.colour)
        jittered_x = index + 0.3 * (np.arange(len(costs)) * 0.618 % 1 - 0.5)  # deterministic jitter
        ax.plot(jittered_x[hit], costs[hit], ".", color=series.colour, markersize=3.5)
        (missed,) = ax.plot(
            jittered_x[~hit], costs[~hit], "^", color="0.3", markersize=4, markerfacecolor="none"
        )
        if np.isfinite(costs[~hit]).any():
            entries = [(missed, "target not reached")]
        ax.plot([index - 0.3, index + 0.3], [medians.isel(series.indexers).item()] * 2, color="black")
        labels.append(series.label)
    is_crowded = sum(map(len, labels)) > 45
    ax.set_xticks(
        range(len(labels)), labels, rotation=30 * is_crowded, ha="right" if is_crowded else "center"
    )
    ax.set(
        yscale="log", xlabel=format_series_title(run_costs["cost"], ["run"]), ylabel=f"{cost} to the target"
    )
    add_legend(ax, entries)
    return ax


def _draw_violin(ax: Axes, index: int, costs: np.ndarray, colour: str) -> None:
    """Draw a violin whose density is estimated on the log scale, as the axis shows it."""
    from scipy.stats import gaussian_kde

    if len(np.unique(costs)) > 2:
        heights = np.geomspace(costs.min(), costs.max(), 100)
        density = gaussian_kde(np.log(costs))(np.log(heights))
        width = 0.4 * density / density.max()
        ax.fill_betweenx(heights, index - width, index + width, color=colour, alpha=0.2, linewidth=0)
