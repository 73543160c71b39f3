import shutil
import subprocess
from itertools import product
from xml.etree import ElementTree

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dmeta_logic import Experiment, Gate, Literal, Network
from dmeta_logic.reporting.diagram import build_diagram, format_dot
from dmeta_logic.reporting.figures import draw_fit, draw_network
from dmeta_logic.reporting.layout import compute_layout

NAMES = ("IRS-1", "IRS_1", "14-3-3", "Ca2+", "true", "NF-κB", "<b>&amp;\\N$x$")


def make_experiment(conditions=1):
    cues = np.ones((conditions, 1), bool)
    values = np.linspace(0, 1, 4 * conditions).reshape(2, conditions, 2)
    return Experiment(NAMES[:1], NAMES[1:2], NAMES[-2:], (0, 10), cues, cues, values)


@pytest.mark.skipif(not shutil.which("dot"), reason="needs Graphviz")
def test_graphviz_renders_names_literally():
    model = Network(NAMES, (Gate((Literal(NAMES[0]), Literal(NAMES[-1], True)), NAMES[3]),))
    source = format_dot(build_diagram(model, make_experiment(), [0.25]))
    svg = subprocess.run(["dot", "-Tsvg"], input=source.encode(), capture_output=True, check=True).stdout
    texts = {node.text.strip() for node in ElementTree.fromstring(svg).iterfind(".//{*}text")}
    assert texts == {*NAMES, "25%"}


@given(st.lists(st.tuples(st.sampled_from("abcdef"), st.sampled_from("abcdef")), max_size=12))
def test_the_layout_connects_endpoints_without_overlapping_boxes(arcs):
    positions, routes = compute_layout(dict.fromkeys("abcdef", 1.0), arcs, gap=0.1)
    assert [(route[0], route[-1]) for route in routes] == [(positions[a], positions[b]) for a, b in arcs]
    for (a, (xa, ya)), (b, (xb, yb)) in product(positions.items(), repeat=2):
        assert a == b or ya != yb or abs(xa - xb) > 1


def test_figures_draw_special_characters_and_truncate_large_inputs():
    gates = [Gate((Literal(a), Literal(b, True)), c) for a, b, c in product(NAMES, repeat=3) if a < b]
    network = draw_network(
        build_diagram(Network(NAMES, tuple(gates)), make_experiment(), np.linspace(0, 1, len(gates)))
    )
    large = make_experiment(conditions=120)
    fit = draw_fit(large, np.where(large.values > 0.9, np.nan, 1.0))
    for figure, caption in ((network, "most used of"), (fit, "Worst 100 conditions")):
        texts = figure.axes[0].texts
        assert any(caption in text.get_text() for text in texts)
        assert [text.get_parse_math() for text in texts if text.get_text() == NAMES[-1]] == [False]
        figure.draw_without_rendering()
