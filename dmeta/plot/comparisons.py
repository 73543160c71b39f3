"""Comparisons of settings: heat maps, and ranks with their significant differences."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from dmeta import stats
from dmeta.errors import InputError
from dmeta.plot.style import escape_mathtext, get_axes, get_varied_dimensions
from dmeta.stats.comparisons import mask_significant_pairs
from dmeta.stats.runs import Runs


def heat_map(values: xr.DataArray, number_format: str = ".3g", ax: Axes | None = None) -> Axes:
    """Draw a measure over two settings, such as islands by threads, with its value in each cell.

    The first dimension gives the rows. `number_format` is as in `format`: ".0%" writes percentages.
    """
    if not isinstance(values, xr.DataArray):
        raise InputError("A heat map shows one measure, such as dmeta.stats.hit_rate(study).")
    table = values if values.ndim == 2 else values.squeeze()
    if table.ndim != 2:
        raise InputError(f"A heat map needs two dimensions, not {list(table.dims)}. Use .sel or .mean first.")
    rows, columns = table.dims
    ax = get_axes(ax, height=max(2.4, 1.0 + 0.4 * table.shape[0]))
    cells = ax.pcolormesh(np.ma.masked_invalid(table.values), cmap="cividis", edgecolors="white", linewidth=1)
    for (row, column), value in np.ndenumerate(table.values):
        if not np.isnan(value):
            text_colour = "white" if np.isfinite(value) and cells.norm(value) < 0.55 else "black"
            ax.text(
                column + 0.5,
                row + 0.5,
                format(value, number_format),
                ha="center",
                va="center",
                color=text_colour,
            )
    for axis, name in ((ax.xaxis, columns), (ax.yaxis, rows)):
        axis.set_ticks(
            np.arange(table.sizes[name]) + 0.5, [escape_mathtext(value) for value in table[name].values]
        )
        axis.set_label_text(escape_mathtext(name))
    ax.set(ylim=(table.shape[0], 0), frame_on=False)
    ax.tick_params(length=0)
    bar = ax.figure.colorbar(cells, ax=ax, label=escape_mathtext(table.name or "").replace("_", " "))
    bar.ax.yaxis.set_major_formatter(lambda value, _: format(value, number_format))
    return ax


def ranks(
    table: Runs,
    between: str = "algorithm",
    larger_is_better: bool | None = None,
    alpha: float = 0.05,
    holm: bool = True,
    ax: Axes | None = None,
) -> Axes:
    """Draw mean ranks, best on top. Bars join the groups in which `stats.friedman` finds no difference."""
    test = stats.friedman(table, between, larger_is_better)
    if others := get_varied_dimensions(test["p"], []):
        raise InputError(f"Ranks show one comparison. Select one value of {others} with .sel.")
    test = test.squeeze()
    if not test["runs"]:
        raise InputError(f"No run has a value for every {between}.")
    order = np.argsort(test["mean_rank"].values, kind="stable")
    test, count = test.isel({between: order, "other": order}), len(order)
    different, mean_ranks = mask_significant_pairs(test, alpha, holm).values, test["mean_rank"].values
    ax = get_axes(ax, height=1.2 + 0.35 * count)
    ax.hlines(range(count), 1, mean_ranks, color="0.8", linewidth=0.8)
    ax.plot(mean_ranks, range(count), "o", color="#0072B2", clip_on=False)
    for row, rank in enumerate(mean_ranks):
        ax.annotate(f"{rank:.2f}", (rank, row), (6, 0), textcoords="offset points", va="center", size="small")
    groups = _find_groups(different)
    for i, (first, last) in enumerate(groups):
        ax.vlines(1 + (count - 1) * (1.15 + 0.04 * i), first - 0.15, last + 0.15, color="black", linewidth=3)
    names = test[between].values if between in test.coords else order
    ax.set_yticks(range(count), [escape_mathtext(name) for name in names])
    ax.set_xticks(range(1, count + 1))
    ax.set(xlim=(1 - 0.03 * count, 1 + (count - 1) * (1.17 + 0.04 * len(groups))), ylim=(count - 0.5, -0.5))
    ax.set_xlabel(f"mean rank over {test['runs'].item()} runs (1 is best)")
    level = f"{alpha:g}, Holm" if holm else f"{alpha:g}"
    ax.set_title(f"Friedman p = {test['p'].item():.2g}; bars: no difference ({level})", size="small")
    return ax


def _find_groups(different: np.ndarray) -> list[tuple[int, int]]:
    """Return the first and last index of each maximal range of rows in which no two differ."""
    groups: list[tuple[int, int]] = []
    for first in range(len(different)):
        last = max(
            end
            for end in range(first, len(different))
            if not different[first : end + 1, first : end + 1].any()
        )
        if last > first and (not groups or last > groups[-1][1]):
            groups.append((first, last))
    return groups
