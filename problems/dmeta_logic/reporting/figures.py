"""The two figures of an analysis: data against simulation, and the network."""

from itertools import pairwise
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LinearSegmentedColormap
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch, FancyBboxPatch, Patch
from matplotlib.path import Path
from numpy.typing import NDArray

from dmeta_logic.model.experiment import Experiment
from dmeta_logic.reporting import diagram, layout

MAX_CONDITIONS, MAX_READOUTS = 100, 40
MAX_ARROWS = 300
# Below this frequency, gates have no label and ANDs are not drawn.
MIN_FREQUENCY = 0.05
MEASURED_COLOUR, SIMULATED_COLOUR, MISSING_COLOUR = "#111111", "#1f5fbf", "#e2e2e2"
ERROR_COLOURS = LinearSegmentedColormap.from_list(
    "errors", colormaps["OrRd"](np.linspace(0, 0.7))
).with_extremes(bad=MISSING_COLOUR)
# Sizes in inches; both figures use inches as their coordinates.
CELL_WIDTH, CELL_HEIGHT, CUE_WIDTH = 0.56, 0.27, 0.17
LAYER_HEIGHT, NODE_HEIGHT, CHARACTER_WIDTH = 0.42, 0.26, 0.078


def draw_fit(experiment: Experiment, simulated: NDArray[np.float64]) -> Figure:
    """Draw a grid of conditions by readouts, with the measured and simulated time course in each cell.

    `simulated` is shaped like ``experiment.values``. A large table is reduced to its largest errors.
    """
    errors = np.fmax.reduce(np.abs(simulated - experiment.values)[int(experiment.has_baseline) :])
    rows = _select_largest(np.nansum(errors, axis=1), MAX_CONDITIONS)
    columns = _select_largest(np.nansum(errors, axis=0), MAX_READOUTS)
    cues = np.hstack([experiment.stimulated, experiment.inhibited * 2])[rows]
    names = [*experiment.stimuli, *(f"{name}i" for name in experiment.inhibitors)]
    used = np.flatnonzero(cues.any(axis=0))
    left = -CUE_WIDTH * len(used) - 0.1
    width, height = CELL_WIDTH * len(columns), CELL_HEIGHT * len(rows)
    max_name_length = max(len(name) for name in [*names, *experiment.readouts])
    figure, axes = _create_canvas(
        left - 0.2,
        max(width + 0.9, left + 6.4),
        -0.3 - CHARACTER_WIDTH * min(max_name_length, 40),
        height + 1.1,
    )

    y_edges = np.arange(len(rows) + 1) * CELL_HEIGHT
    grid: dict[str, Any] = {"edgecolors": "white", "linewidth": 1.2, "vmin": 0}
    mesh = axes.pcolormesh(
        np.arange(len(columns) + 1) * CELL_WIDTH,
        y_edges,
        errors[np.ix_(rows, columns)],
        cmap=ERROR_COLOURS,
        vmax=1,
        **grid,
    )
    if len(used):
        cue_colours = LinearSegmentedColormap.from_list(
            "cues", ["#f1f1f1", "#3f9142", diagram.INHIBITED_BORDER], 3
        )
        axes.pcolormesh(
            left + np.arange(len(used) + 1) * CUE_WIDTH,
            y_edges,
            cues[:, used],
            cmap=cue_colours,
            vmax=2,
            **grid,
        )
    for position, cue in enumerate(used):
        _draw_text(axes, left + (position + 0.5) * CUE_WIDTH, -0.06, names[cue], rotation=90, va="bottom")
    for position, column in enumerate(columns):
        name = experiment.readouts[column]
        rotation = {"rotation": 45, "ha": "left"} if max(map(len, experiment.readouts)) > 6 else {}
        _draw_text(axes, (position + 0.5) * CELL_WIDTH, -0.06, name, va="bottom", **rotation)
    handles = [
        _draw_time_courses(
            axes, experiment.values[:, rows][:, :, columns], "measured", MEASURED_COLOUR, "solid", 3.0
        ),
        _draw_time_courses(
            axes, simulated[:, rows][:, :, columns], "simulated", SIMULATED_COLOUR, "dashed", 1.8
        ),
        Patch(color=MISSING_COLOUR, label="missing or undefined"),
    ]
    times = ", ".join(f"{time:g}" for time in experiment.times)
    caption = f"Each cell runs from 0 to 1, at time{'s' * (len(experiment.times) > 1)} {times}."
    if (len(rows), len(columns)) != errors.shape:
        caption += f" Worst {len(rows)} conditions and {len(columns)} readouts."
    _draw_text(axes, left, height + 0.85, caption, ha="left")
    _draw_legend(axes, handles, left, height + 0.1, 3)
    bar = figure.colorbar(
        mesh,
        cax=axes.inset_axes((left + 4.3, height + 0.2, 1.6, 0.1), transform=axes.transData),
        orientation="horizontal",
    )
    bar.ax.tick_params(labelsize=8)
    bar.set_label("error after treatment", size=8)
    return figure


def _select_largest(errors: NDArray[np.float64], count: int) -> NDArray[np.intp]:
    return np.sort(np.argsort(-errors, kind="stable")[:count])


def _draw_time_courses(
    axes: Axes, values: NDArray[np.float64], label: str, colour: str, style: Any, marker_size: float
) -> Line2D:
    """Draw (time, row, column) `values` in their cells, and return the legend handle."""
    time, row, column = np.indices(values.shape)
    x = (column + 0.5 + 0.7 * (time - (len(values) - 1) / 2) / max(len(values) - 1, 1)) * CELL_WIDTH
    y = (row + 0.84 - 0.68 * values) * CELL_HEIGHT
    lines = np.stack([x, y], axis=-1).reshape(len(values), -1, 2).swapaxes(0, 1)
    axes.add_collection(LineCollection(list(lines), colors=colour, linestyles=style, linewidths=0.9))
    axes.plot(x.ravel(), y.ravel(), "o", color=colour, markersize=marker_size, markeredgewidth=0)
    return Line2D(
        [], [], color=colour, linestyle=style, marker="o", markersize=marker_size, linewidth=0.9, label=label
    )


def draw_network(network_diagram: diagram.Diagram) -> Figure:
    """Draw the network with its cues and readouts marked. Line width and opacity show gate frequency."""
    roles = network_diagram.roles
    arrows = [
        arrow
        for arrow in network_diagram.arrows
        if arrow.frequency >= MIN_FREQUENCY or roles.keys() >= set(arrow[:2])
    ]
    arrows.sort(key=lambda arrow: -arrow.frequency)
    has_rare_gates = any(0 < arrow.frequency < MIN_FREQUENCY for arrow in network_diagram.arrows)
    caption = f"Below {MIN_FREQUENCY:.0%}, edges have no label and ANDs are omitted." * has_rare_gates
    if len(arrows) > MAX_ARROWS or len(roles) > MAX_ARROWS:
        used = [arrow for arrow in arrows if arrow.frequency]
        arrows = used[:MAX_ARROWS]
        caption = f"Only the {len(arrows)} most used of {len(network_diagram.arrows)} edges are drawn."
        # Omit the inputs of an AND whose outgoing edge was truncated.
        sources = {*roles, *(arrow.source for arrow in arrows)}
        arrows = [arrow for arrow in arrows if arrow.target in sources]
        ends = {name for arrow in arrows for name in arrow[:2]} or {next(iter(roles))}
        roles = {name: role for name, role in roles.items() if name in ends}
    widths = {name: 0.22 + CHARACTER_WIDTH * min(len(name), 40) for name in roles}
    widths |= {arrow.target: 0.0 for arrow in arrows if arrow.target not in roles}
    gap = 0.28 if any(arrow.label for arrow in arrows) else 0.18
    positions, routes = layout.compute_layout(widths, [(arrow.source, arrow.target) for arrow in arrows], gap)

    xs = [x + side * widths[name] / 2 for name, (x, _) in positions.items() for side in (-1, 1)]
    xs += [x for route in routes for x, _ in route]
    bottom = max(layer for _, layer in positions.values()) * LAYER_HEIGHT
    middle, half = (min(xs) + max(xs)) / 2, max((max(xs) - min(xs)) / 2 + 0.4, 3.2)
    figure, axes = _create_canvas(middle - half, middle + half, -0.4, bottom + 1.2)
    for name, (x, layer) in positions.items():
        _draw_node(axes, network_diagram, name, x, layer * LAYER_HEIGHT, widths[name])
    drawn = list(zip(arrows, _attach_routes(arrows, routes, widths)))
    for arrow, route in reversed(drawn):
        _draw_arrow(axes, arrow, route, into_species=arrow.target in roles)
    _draw_frequency_labels(
        axes, [(arrow, route) for arrow, route in drawn if arrow.label and arrow.frequency >= MIN_FREQUENCY]
    )

    handles: list[Any] = [
        Patch(facecolor=diagram.ROLE_COLOURS["stimulus"], edgecolor="#555555", label="stimulus"),
        Patch(facecolor=diagram.ROLE_COLOURS["readout"], edgecolor="#555555", label="readout"),
        Patch(
            facecolor=diagram.ROLE_COLOURS["inhibited"],
            edgecolor=diagram.INHIBITED_BORDER,
            linewidth=1.8,
            label="inhibited",
        ),
        Line2D([], [], color=diagram.ACTIVATION_COLOUR, marker="o", linestyle="none", label="AND"),
        Line2D([], [], color=diagram.ACTIVATION_COLOUR, label="activates"),
        Line2D([], [], color=diagram.INHIBITION_COLOUR, label="inhibits"),
        Line2D([], [], color=diagram.UNUSED_COLOUR, label="not used"),
    ]
    if any(arrow.late for arrow in arrows):
        handles.append(Line2D([], [], color=diagram.ACTIVATION_COLOUR, linestyle="dashed", label="late"))
    _draw_legend(axes, handles, middle - 2.4, bottom + 0.35, 4)
    _draw_text(axes, middle, bottom + 1.05, caption)
    return figure


def _draw_node(
    axes: Axes, network_diagram: diagram.Diagram, name: str, x: float, y: float, width: float
) -> None:
    if not width:
        axes.plot(x, y, "o", color=diagram.ACTIVATION_COLOUR, markersize=7, zorder=3)
        return
    inhibited = name in network_diagram.inhibited
    box = FancyBboxPatch(
        (x - width / 2, y - NODE_HEIGHT / 2),
        width,
        NODE_HEIGHT,
        "round,pad=0,rounding_size=0.07",
        facecolor=diagram.ROLE_COLOURS[network_diagram.roles[name]],
        edgecolor=diagram.INHIBITED_BORDER if inhibited else "#555555",
        linewidth=1.8 if inhibited else 0.7,
        zorder=3,
    )
    axes.add_artist(box)
    _draw_text(axes, x, y, name, zorder=4)


def _attach_routes(
    arrows: list[diagram.Arrow], routes: list[list[layout.Point]], widths: dict[str, float]
) -> list[NDArray[np.float64]]:
    """Convert `routes` to inches, and space their ends along the boxes so that no arrowheads overlap."""
    paths = [np.array(route) * (1, LAYER_HEIGHT) for route in routes]
    sides: dict[tuple[str, float], list[tuple[float, int, int]]] = {}
    for index, (arrow, path) in enumerate(zip(arrows, paths)):
        for name, end, neighbour in ((arrow.source, 0, 1), (arrow.target, -1, -2)):
            side = np.sign(path[neighbour, 1] - path[end, 1]) or -1.0
            sides.setdefault((name, side), []).append((path[neighbour, 0], index, end))
    for (name, side), ends in sides.items():
        spacing = min(0.15, 0.85 * widths[name] / len(ends))
        for position, (_, index, end) in enumerate(sorted(ends)):
            offset = NODE_HEIGHT / 2 if widths[name] else 0.0
            if end and arrows[index].negated:
                # The bar of an inhibition would be covered by the node.
                offset += 0.04 if widths[name] else 0.09
            paths[index][end] += (spacing * (position - (len(ends) - 1) / 2), side * offset)
    return paths


def _draw_arrow(axes: Axes, arrow: diagram.Arrow, route: NDArray[np.float64], into_species: bool) -> None:
    # A Catmull-Rom spline that leaves and enters the boxes vertically, or a self-loop.
    tangents = np.gradient(route, axis=0) / 3
    # Edges cross the rows of boxes at a steep angle, to avoid overlapping them.
    tangents[np.round(route[:, 1] / LAYER_HEIGHT) % 2 == 0, 0] *= 0.3
    tangents[[0, -1]] *= (0, 1.5)
    if route[0, 1] == route[-1, 1]:
        tangents[:] = (-0.15, -0.3), (-0.15, 0.3)
    vertices = [route[0]]
    for (start, start_tangent), (end, end_tangent) in pairwise(zip(route, tangents)):
        vertices += [start + start_tangent, end - end_tangent, end]
    head = "-[,widthB=0.45,lengthB=0" if arrow.negated else "-|>" if into_species else "-"
    path = Path(np.array(vertices), [Path.MOVETO] + [Path.CURVE4] * (len(vertices) - 1))
    axes.add_artist(
        FancyArrowPatch(
            path=path,
            arrowstyle=head,
            mutation_scale=9,
            color=arrow.colour,
            alpha=0.35 + 0.65 * arrow.frequency if arrow.frequency else 1,
            linewidth=arrow.width,
            linestyle="dashed" if arrow.late else "solid",
        )
    )


def _draw_frequency_labels(axes: Axes, drawn: list[tuple[diagram.Arrow, NDArray[np.float64]]]) -> None:
    """Draw each label on its edge, at the position nearest to the arrowhead with the fewest overlaps."""
    label_points: list[NDArray[np.float64]] = []
    for arrow, route in sorted(drawn, key=lambda pair: len(pair[1])):
        candidates = [*route[-2:0:-1], *((start + end) / 2 for start, end in pairwise(route[::-1]))]
        point = min(
            candidates,
            key=lambda point: sum((abs(point - other) < (0.3, 0.14)).all() for other in label_points),
        )
        label_points.append(point)
        background = {"boxstyle": "round,pad=0.1", "facecolor": "white", "linewidth": 0}
        _draw_text(
            axes,
            point[0],
            point[1],
            arrow.label,
            size=6.5,
            color=SIMULATED_COLOUR,
            bbox=background,
            zorder=5,
        )


def _create_canvas(left: float, right: float, top: float, bottom: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(right - left, bottom - top))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(left, right), ylim=(bottom, top))
    axes.set_axis_off()
    return figure, axes


def _draw_text(axes: Axes, x: float, y: float, text: str, **style: Any) -> None:
    axes.text(x, y, text, parse_math=False, **{"size": 8.5, "ha": "center", "va": "center", **style})


def _draw_legend(axes: Axes, handles: list[Any], x: float, y: float, columns: int) -> None:
    axes.legend(
        handles=handles,
        loc="upper left",
        bbox_to_anchor=(x, y),
        bbox_transform=axes.transData,
        ncols=columns,
        frameon=False,
        fontsize=8,
    )
