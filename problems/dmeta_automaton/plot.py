"""Plots of simulations and searches. Each function draws on `ax` or a new figure, and returns the axes."""

from typing import Any

import matplotlib.pyplot as plt
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch

import dmeta

# A complex is a dark shade of its guest; the solvent and its complex are light.
COLOURS = {
    "void": "#FFFFFF",
    "S": "#3D9BD9",
    "P": "#F0A030",
    "I": "#CC79A7",
    "E": "#009E73",
    "W": "#BDBDBD",
    "ES": "#0B3C6B",
    "EP": "#8A3B00",
    "EI": "#5E1A66",
    "SW": "#A8D8F0",
}
_LEGEND_OPTIONS: dict[str, Any] = {"loc": "center left", "bbox_to_anchor": (1, 0.5), "frameon": False}


def _get_axes(ax: Axes | None, width: float) -> Axes:
    return ax or plt.figure(figsize=(width, 4), layout="constrained").add_subplot()


def curves(simulation: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw the cells in each state against the sweep: the mean of the runs, and their standard deviation."""
    ax = _get_axes(ax, 7)
    for state in simulation["state"].values[1:]:
        cells = simulation["cells"].sel(state=state)
        mean, std = cells.mean("run"), cells.std("run")
        ax.plot(cells["sweep"], mean, color=COLOURS[state], linewidth=1.2, label=state)
        ax.fill_between(cells["sweep"], mean - std, mean + std, color=COLOURS[state], alpha=0.25, lw=0)
    ax.axhline(simulation.attrs["target"], color=COLOURS["P"], linestyle=":", label="target P")
    ax.set(xlabel="sweep", ylabel="cells", xmargin=0, ylim=(0, None))
    ax.spines[["top", "right"]].set_visible(False)
    ax.legend(**_LEGEND_OPTIONS)
    return ax


def lattice(simulation: xr.Dataset, run: int = 0, ax: Axes | None = None) -> Axes:
    """Draw a run's lattice after its last sweep."""
    ax = _get_axes(ax, 5)
    states = simulation["state"].values
    colours = ListedColormap([COLOURS[state] for state in states])
    ax.imshow(simulation["lattice"][run], colours, vmin=0, vmax=len(states) - 1, interpolation="nearest")
    ax.set(xticks=[], yticks=[], title=f"After sweep {simulation['sweep'].values[-1]}")
    handles = [Patch(facecolor=COLOURS[state], edgecolor="0.6", label=state) for state in states]
    ax.legend(handles=handles, **_LEGEND_OPTIONS)
    return ax


def front(result: xr.Dataset, ax: Axes | None = None) -> Axes:
    """Draw the front of a search twice: the means of the replicates, and the biased `f_search`."""
    labels = xr.DataArray(["replicates", "search"], dims="scored by")
    ax = dmeta.plot.front(xr.concat([result["f"], result["f_search"]], labels), ax=ax)
    ax.set(xlabel="initial rate (molecules per sweep)", ylabel="distance from the target (molecules)")
    return ax
