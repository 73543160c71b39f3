"""Shared figure size, series styles and label escaping."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

# Okabe and Ito's colours, which are colour-blind safe. Line styles and markers also work in greyscale.
_COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#333333")
_LINE_STYLES = ("-", "--", "-.", ":")
_MARKERS = "os^Dv"


class Series(NamedTuple):
    """One combination of settings: its `indexers` for `isel`, and its style."""

    indexers: dict[Any, int]
    label: str
    colour: str
    line_style: Any
    marker: str


def get_axes(ax: Axes | None, height: float = 3.4, projection: str | None = None) -> Any:
    """Return `ax`, or new axes in a figure about a column wide."""
    if ax is not None:
        return ax
    import matplotlib.pyplot as plt

    ax = plt.figure(figsize=(5, height), layout="constrained").add_subplot(projection=projection)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def escape_mathtext(value: Any) -> str:
    """Format `value` as a label that matplotlib does not parse as mathtext."""
    text = f"{value:g}" if isinstance(value, float | np.floating) else str(value)
    return text.replace("$", r"\$")


def get_varied_dimensions(values: xr.DataArray, inner_dimensions: Collection[str]) -> list[Any]:
    """List the dimensions that distinguish the series."""
    return [name for name, size in values.sizes.items() if name not in inner_dimensions and size > 1]


def iterate_series(values: xr.DataArray, inner_dimensions: Collection[str]) -> Iterator[Series]:
    """Yield a series for each combination of the dimensions other than `inner_dimensions`."""
    names = [name for name in values.dims if name not in inner_dimensions]
    for i, indices in enumerate(itertools.product(*(range(values.sizes[name]) for name in names))):
        indexers = dict(zip(names, indices))
        label = ", ".join(
            escape_mathtext(values[name].values[indexers[name]])
            for name in get_varied_dimensions(values, inner_dimensions)
        )
        yield Series(indexers, label, _COLOURS[i % 7], _LINE_STYLES[i % 4], _MARKERS[i % 5])


def format_series_title(values: xr.DataArray, inner_dimensions: Collection[str]) -> str:
    return ", ".join(map(escape_mathtext, get_varied_dimensions(values, inner_dimensions)))


def add_legend(ax: Axes, entries: list[tuple[Any, str]], title: str = "") -> None:
    """Add a legend of the entries that have a label, if any do."""
    labelled_entries = [entry for entry in entries if entry[1]]
    if labelled_entries:
        handles, labels = zip(*labelled_entries)
        ax.legend(
            handles, labels, title=title or None, frameon=False, fontsize="small", title_fontsize="small"
        )
