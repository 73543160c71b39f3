"""Pareto fronts."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection

from dmeta.errors import InputError
from dmeta.indicators import Front, _align_objectives, _convert_front, _select_finite_rows
from dmeta.plot.style import add_legend, escape_mathtext, format_series_title, get_axes, iterate_series

_INNER_DIMENSIONS = ("run", "solution", "objective")


def front(result: Front, reference: Front | None = None, ax: Axes | None = None) -> Axes:
    """Draw the front of a result, or the runs of each setting of a study, over a grey `reference`.

    Three objectives need axes with `projection="3d"`. On 2D axes, more than two are parallel coordinates.
    """
    f = _convert_front(result)
    names = [escape_mathtext(name) for name in f["objective"].values]
    if "objective" not in f.coords:
        names = [f"f{i + 1}" for i in range(len(names))]
    if len(names) < 2:
        raise InputError("A front has at least two objectives. For one, see dmeta.plot.convergence.")
    target_ax = get_axes(ax, height=3.8, projection="3d" if len(names) == 3 else None)
    is_scatter = len(names) == (3 if target_ax.name == "3d" else 2)

    def draw_points(points: np.ndarray, colour: str, **style: Any) -> Any:
        if is_scatter:
            return target_ax.plot(*points.T, linestyle="none", color=colour, markeredgewidth=0.7, **style)[0]
        lines = [list(enumerate(row)) for row in points]
        return target_ax.add_collection(LineCollection(lines, colors=colour, linewidths=0.7, alpha=0.6))

    entries = []
    if reference is not None:
        points = _select_finite_rows(_align_objectives(_convert_front(reference), f).values)
        entries.append((draw_points(points, "0.6", marker=".", markersize=2.5), "reference front"))
    for series in iterate_series(f, _INNER_DIMENSIONS):
        points = _select_finite_rows(f.isel(series.indexers).values)
        artist = draw_points(
            points, series.colour, marker=series.marker, markersize=3.5, markerfacecolor="none"
        )
        entries.append((artist, series.label or ("found" if reference is not None else "")))
    if is_scatter:
        target_ax.set(**dict(zip(("xlabel", "ylabel", "zlabel"), names)))
    else:
        target_ax.set_xticks(range(len(names)), names)
        target_ax.set_ylabel("objective value")
        target_ax.autoscale()
    if target_ax.name == "3d":
        target_ax.view_init(elev=25, azim=40)  # facing the front from the dominated side
        target_ax.set_box_aspect(None, zoom=0.85)
    add_legend(target_ax, entries, format_series_title(f, _INNER_DIMENSIONS))
    return target_ax
