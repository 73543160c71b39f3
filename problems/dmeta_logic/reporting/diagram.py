"""The nodes and arrows of a network diagram, and its Graphviz form."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from dmeta_logic.model.experiment import Experiment
from dmeta_logic.model.network import Gate, Network, iter_edges

ROLE_COLOURS = {"stimulus": "#b5e0a6", "inhibited": "#f9c48d", "readout": "#b3d4f0", "other": "#ffffff"}
INHIBITED_BORDER = "#d2691e"
ACTIVATION_COLOUR, INHIBITION_COLOUR, UNUSED_COLOUR = "#222222", "#c0292b", "#d4d4d4"


class Arrow(NamedTuple):
    source: str
    target: str
    negated: bool
    frequency: float
    label: str
    """The frequency, on the last edge of a gate that only some models have."""
    late: bool

    @property
    def colour(self) -> str:
        return (
            UNUSED_COLOUR if not self.frequency else INHIBITION_COLOUR if self.negated else ACTIVATION_COLOUR
        )

    @property
    def width(self) -> float:
        return 0.7 + 1.3 * self.frequency


@dataclass(frozen=True)
class Diagram:
    roles: dict[str, str]
    """A key of ROLE_COLOURS for each species."""
    inhibited: tuple[str, ...]
    connectors: tuple[str, ...]
    arrows: tuple[Arrow, ...]


def build_diagram(
    network: Network, experiment: Experiment, frequencies: Iterable[float], late: Collection[Gate] = ()
) -> Diagram:
    """Return the diagram of the gates in use and the unused single edges. Unused ANDs are omitted."""
    frequency = dict.fromkeys(network.gates, 0.0)
    for gate, fraction in zip(network.gates, frequencies, strict=True):
        frequency[gate] = max(frequency[gate], float(fraction))
    shown = tuple(gate for gate, fraction in frequency.items() if fraction or len(gate.literals) == 1)
    arrows = tuple(
        Arrow(
            source.species,
            target,
            source.negated,
            frequency[gate],
            _format_percentage(frequency[gate]) if target == gate.output else "",
            gate in late,
        )
        for (source, target), gate in iter_edges(Network(network.species, shown))
    )
    roles = dict.fromkeys(network.species, "other")
    roles |= dict.fromkeys(experiment.inhibitors, "inhibited")
    roles |= dict.fromkeys(experiment.readouts, "readout")
    roles |= dict.fromkeys(experiment.stimuli, "stimulus")
    connectors = tuple(dict.fromkeys(arrow.target for arrow in arrows if arrow.target not in roles))
    return Diagram(roles, experiment.inhibitors, connectors, arrows)


def _format_percentage(fraction: float) -> str:
    """Format a fraction between 0 and 1 without rounding it to 0% or 100%; 0 and 1 give no label."""
    return f"{min(max(fraction, 0.01), 0.99):.0%}" if 0 < fraction < 1 else ""


def format_dot(diagram: Diagram) -> str:
    lines = [
        'node [shape=box, style="rounded,filled", fontname=Helvetica]',
        "edge [fontname=Helvetica, fontsize=10]",
    ]
    for name, role in diagram.roles.items():
        border = f', color="{INHIBITED_BORDER}", penwidth=2' if name in diagram.inhibited else ""
        lines.append(f'{_quote_name(name)} [fillcolor="{ROLE_COLOURS[role]}"{border}]')
    lines += [
        f'{name} [shape=point, width=0.12, fillcolor="{ACTIVATION_COLOUR}"]' for name in diagram.connectors
    ]
    for arrow in diagram.arrows:
        head = "tee" if arrow.negated else "normal" if arrow.target in diagram.roles else "none"
        label = f', label=" {arrow.label}"' if arrow.label else ""
        style = ", style=dashed" if arrow.late else ""
        lines.append(
            f"{_quote_name(arrow.source)} -> {_quote_name(arrow.target)} "
            f'[color="{arrow.colour}", penwidth={arrow.width:.2f}, arrowhead={head}{label}{style}]'
        )
    return "digraph model {\n" + "".join(f"  {line};\n" for line in lines) + "}\n"


def _quote_name(name: str) -> str:
    return '"' + name.replace("\\", "\\\\").replace("&", "&amp;").replace('"', "&quot;") + '"'
