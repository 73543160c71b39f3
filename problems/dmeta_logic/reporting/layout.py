"""A layered drawing of a directed graph, after Sugiyama, Tagawa and Toda (1981)."""

import random
from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import pairwise
from statistics import fmean

import networkx as nx
import numpy as np
from scipy.optimize import isotonic_regression

SWEEP_COUNT = 6
# The number of random starts is NODE_BUDGET / nodes, up to MAX_STARTS.
MAX_STARTS, NODE_BUDGET = 12, 2500

type Point = tuple[float, float]
type Arc = tuple[str, str]


def compute_layout(
    widths: dict[str, float], arcs: Sequence[Arc], gap: float
) -> tuple[dict[str, Point], list[list[Point]]]:
    """Return the (x, layer) of each node, and the points that each arc passes through, ends included.

    Nodes of width 0 are junctions, which are assigned to the odd layers.
    """
    depth = _assign_layers(widths, arcs)
    level: dict[Hashable, int] = dict(depth.items())
    routes: list[list[Hashable]] = []
    for index, (tail, head) in enumerate(arcs):
        step = 1 if depth[tail] < depth[head] else -1
        bends = {(index, layer): layer for layer in range(depth[tail] + step, depth[head], step)}
        level.update(bends.items())
        routes.append([tail, *bends, head])
    extents = dict.fromkeys(level, gap) | {name: width + gap for name, width in widths.items()}
    segments = [
        sorted(pair, key=level.__getitem__)
        for route in routes
        for pair in pairwise(route)
        if pair[0] != pair[1]
    ]
    generator = random.Random(0)
    layouts = [
        _arrange_nodes(level, extents, segments, generator)
        for _ in range(min(MAX_STARTS, 1 + NODE_BUDGET // len(level)))
    ]
    x = min(layouts, key=lambda x: sum((x[upper] - x[lower]) ** 2 for upper, lower in segments))
    points = {node: (x[node], float(level[node])) for node in level}
    return {name: points[name] for name in widths}, [[points[node] for node in route] for route in routes]


def _arrange_nodes(
    level: dict[Hashable, int],
    extents: dict[Hashable, float],
    segments: list[list[Hashable]],
    generator: random.Random,
) -> dict[Hashable, float]:
    """From a random start, move each node towards the mean of its neighbours, layer by layer."""
    above, below = defaultdict(list), defaultdict(list)
    for upper, lower in segments:
        above[lower].append(upper)
        below[upper].append(lower)
    adjacent = {node: above[node] + below[node] for node in level}
    layers: list[list[Hashable]] = [[] for _ in range(max(level.values()) + 1)]
    for node, layer in level.items():
        layers[layer].append(node)
    x = {node: generator.random() for node in level}
    for neighbours in [above, below] * SWEEP_COUNT + [adjacent] * 3 * SWEEP_COUNT:
        for nodes in reversed(layers) if neighbours is below else layers:
            target = {n: fmean([x[m] for m in neighbours[n] or [n]]) for n in nodes}
            nodes.sort(key=target.__getitem__)
            x.update(
                zip(
                    nodes,
                    _remove_overlaps([target[node] for node in nodes], [extents[node] for node in nodes]),
                )
            )
    return x


def _remove_overlaps(targets: list[float], extents: list[float]) -> list[float]:
    """Return the positions nearest to `targets` that keep their order and do not overlap."""
    if not targets:
        return []
    extent = np.array(extents)
    packed = np.cumsum(extent) - extent / 2
    return (isotonic_regression(targets - packed).x + packed).tolist()


def _assign_layers(widths: dict[str, float], arcs: Sequence[Arc]) -> dict[str, int]:
    """Return layers in which every arc points down, except those that close a loop."""
    graph = nx.DiGraph(arcs)
    graph.add_nodes_from(widths)
    root = object()
    graph.add_edges_from((root, name) for name in sorted(widths, key=lambda name: graph.in_degree(name) > 0))
    order = list(nx.dfs_postorder_nodes(graph, root))[-2::-1]
    depth: dict[str, int] = {}
    for name in order:
        min_layer = max((depth[tail] + 1 for tail in graph.predecessors(name) if tail in depth), default=0)
        depth[name] = min_layer + (min_layer % 2 == bool(widths[name]))
    for name in widths:
        if not widths[name]:
            # A junction is directly above its output, unless it is on a feedback arc.
            depth[name] = max(depth[name], min(depth[head] for head in graph.successors(name)) - 1)
    return depth
